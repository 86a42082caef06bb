"""Train risk falls with a polynomial's degree. Test risk turns back up, as variance takes over."""

from matplotlib.figure import Figure

import torch_erm as erm
from torch_erm import data, losses

N, source = 30, data.NoisyCurve(noise=0.3)
models = {degree: erm.Polynomial(1, degree) for degree in range(11)}

study = erm.compare(
    models, losses.squared, source, n=N, repeats=200, axis="degree", log_dir="runs/overfitting"
)
parts = [erm.bias_variance(model, losses.squared, source, n=N) for model in models.values()]

left, right = Figure(figsize=(10, 3.8), layout="constrained").subplots(1, 2)
study.plot(left)
right.plot(list(models), [part.squared_bias for part in parts], "o-", c="C2", label="squared bias")
right.plot(list(models), [part.variance for part in parts], "o-", c="C4", label="variance")
right.axhline(parts[0].noise, color="0.5", linestyle=":", label="noise")
right.set(title="The parts of test risk", xlabel="degree", ylim=(-0.02, 0.6))
right.legend()
right.figure.savefig(study.log_dir / "overfitting.png", dpi=80)
print(study, f"The picture is in {study.log_dir}.", sep="\n")
