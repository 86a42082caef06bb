"""Train and test risk meet as n grows. For least squares, the gap is known exactly."""

from matplotlib.figure import Figure

import torch_erm as erm
from torch_erm import data, losses

D, SIZES = 10, [20, 30, 50, 100, 200, 500, 1000]
source, model = data.LinearGaussian([1.0] * D, noise=1.0), erm.Affine(D, bias=False)

study = erm.learning_curve(model, losses.squared, source, SIZES, 200, log_dir="runs/shrinking_gap")

left, right = Figure(figsize=(10, 3.8), layout="constrained").subplots(1, 2)
study.plot(left)
right.loglog(SIZES, study.gap.mean(1), "o", label="simulated")
right.loglog(SIZES, [D / (n - D - 1) + D / n for n in SIZES], label="d / (n - d - 1) + d / n")
right.set(title=f"The mean gap, d = {D}", xlabel="training rows, n")
right.legend()
right.figure.savefig(study.log_dir / "shrinking_gap.png", dpi=80)
print(study, f"The picture is in {study.log_dir}.", sep="\n")
