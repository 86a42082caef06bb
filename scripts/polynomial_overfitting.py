"""Train risk falls with the degree while test risk turns back up. A penalty tames it."""

import torch

import torch_erm as erm
from torch_erm import data, losses, penalties

generator = torch.Generator().manual_seed(0)
source = data.NoisyCurve(noise=0.3)
train, test = source.sample(20, generator), source.sample(5000, generator)

for name, penalty in [("plain", None), ("ridge", penalties.L2(1e-5))]:
    results = {
        degree: erm.fit(
            erm.Polynomial(1, degree), losses.squared, train, test=test, penalty=penalty
        )
        for degree in range(13)
    }
    erm.log_sweep(f"runs/overfitting/{name}", results, axis="degree")
    print(f"{name}\n  degree  train risk   test risk")
    for degree, result in results.items():
        print(f"  {degree:>6}{result.train_risk:>12.4f}{result.test_risk:>12.4g}")
print(f"No predictor has a true risk below {source.noise**2:.2f}.")
