"""Finding mislabelled training rows from one fit."""

import torch

import torch_erm as erm
from torch_erm import data, losses, penalties

torch.manual_seed(0)
source = data.GaussianClasses([1.0, 1.0, 0.5, 0.5, 0.0, 0.0])
(x, y), validation, test = source.sample(300), source.sample(300), source.sample(5000)
flipped = torch.randperm(len(y))[:30]
y[flipped] *= -1


def fit(name, weights=None):
    return erm.fit(
        erm.Affine(6),
        losses.logistic,
        (x, y),
        weights=weights,
        test=test,
        penalty=penalties.L2(1e-3),
        log_dir=f"runs/mislabelled/{name}",
    )


result = fit("all_rows")
# The rows are judged on validation data, so that the test risk stays a fair estimate.
influence = erm.influence(result, validation, check=True)
print("influence", influence.check)
suspects = {
    "lowest influence": influence.argsort()[:30],
    "highest self-influence": erm.self_influence(result).topk(30).indices,
    "highest leave-one-out loss": erm.leave_one_out(result).topk(30).indices,
}
for name, rows in suspects.items():
    print(f"{int(torch.isin(rows, flipped).sum())} of the 30 rows of {name} were flipped")

cleaned = fit("cleaned", torch.ones(len(y)).index_fill(0, suspects["lowest influence"], 0))
print(f"test risk {result.test_risk:.4f} with all rows, {cleaned.test_risk:.4f} without those")
