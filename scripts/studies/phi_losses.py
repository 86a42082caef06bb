"""Minimising any calibrated φ-loss drives the 0-1 risk down to the Bayes risk."""

import torch
from matplotlib.figure import Figure

import torch_erm as erm
from torch_erm import data, losses, penalties

SIZES = [20, 40, 80, 160, 320, 640, 1280]
source, margins = data.GaussianClasses([0.4] * 5), torch.linspace(-2, 2.5, 451)

left, right = Figure(figsize=(10, 3.8), layout="constrained").subplots(1, 2)
for loss in (losses.hinge, losses.squared_hinge, losses.logistic, losses.exponential):
    study = erm.learning_curve(
        erm.Affine(5),
        loss,
        source,
        SIZES,
        repeats=50,
        penalty=penalties.L2(1e-2),
        metrics=[losses.zero_one],
        log_dir=f"runs/phi_losses/{loss.name}",
    )
    risks = study.test_metrics["zero_one"].mean(1)
    left.plot(margins, loss(margins, torch.ones_like(margins)), label=loss.name)
    right.semilogx(SIZES, risks, "o-", markersize=3)
    print(f"{loss.name:<14} 0-1 risk {risks[0]:.4f} at n = {SIZES[0]}, and last {risks[-1]:.4f}")

left.plot(margins, margins <= 0, "k", label="zero_one")
left.set(title="The losses", xlabel="margin, y h(x)", ylim=(-0.1, 4))
left.legend()
right.axhline(source.bayes_risk(), color="k", linestyle=":", label="Bayes risk")
right.set(title="True 0-1 risk of their minimisers", xlabel="training rows, n")
right.legend()
right.figure.savefig(study.log_dir.parent / "phi_losses.png", dpi=80)
print(f"The picture is in {study.log_dir.parent}.")
