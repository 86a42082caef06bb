"""Three φ-losses and a ReLU net on a curved boundary, each with its 0-1 risk beside it."""

import torch

import torch_erm as erm
from torch_erm import losses, penalties

torch.manual_seed(0)


def sample(n):
    x = torch.randn(n, 2)
    inside = x.norm(dim=1) + 0.2 * torch.randn(n) < 1.2
    return x, ["inside" if flag else "outside" for flag in inside]


train, test = sample(200), sample(2000)
for model, loss in [
    (erm.Polynomial(2, degree=2), losses.hinge),
    (erm.Polynomial(2, degree=2), losses.exponential),
    (erm.ReLUNet(2, 6, 1), losses.logistic),
]:
    result = erm.fit(
        model,
        loss,
        train,
        test=test,
        penalty=penalties.L2(1e-3),
        metrics=[losses.zero_one],
        log_dir=f"runs/surrogates/{loss.name}",
    )
    print(result, "\n  the origin is", result.predict([[0.0, 0.0]])[0])
