"""The least-norm fit's risk peaks where it can just interpolate, then falls again."""

from matplotlib.figure import Figure

import torch_erm as erm
from torch_erm import data, losses, penalties

N, D = 40, 10
WIDTHS = [2, 5, 10, 20, 30, 36, 44, 50, 70, 100, 200, 400]
source = data.LinearGaussian([D**-0.5] * D, noise=0.3)
models = {width: erm.RandomFourierMachine(D, width, gamma=0.04, bias=False) for width in WIDTHS}

axes = Figure(figsize=(10, 3.8), layout="constrained").subplots(1, 2, sharey=True)
choices = {"least norm": None, "ridge": penalties.L2(1e-3)}
for ax, (name, penalty) in zip(axes, choices.items(), strict=True):
    study = erm.compare(
        models,
        losses.squared,
        source,
        n=N,
        penalty=penalty,
        axis="features",
        log_dir=f"runs/double_descent/{name.replace(' ', '_')}",
    )
    study.plot(ax).set(title=f"{name}, {N} rows", yscale="log", ylim=(0.02, 50))
    ax.axvline(N, color="0.5", linestyle=":")
    print(name, study, sep="\n")
axes[0].figure.savefig(study.log_dir.parent / "double_descent.png", dpi=80)
print(f"The picture is in {study.log_dir.parent}.")
