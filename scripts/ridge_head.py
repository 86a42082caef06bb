"""A ridge head as a layer: learn features on which a few rows suffice to fit any sine wave."""

import torch
from torch import nn
from torch.func import functional_call
from torch.utils.tensorboard import SummaryWriter

import torch_erm as erm
from torch_erm import Each, losses, penalties
from torch_erm.reporting.tensorboard import claim_directory

torch.manual_seed(0)
features = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 8))
head, log_strength = erm.Affine(8), torch.tensor(-3.0, requires_grad=True)


def waves(tasks):
    """Each task has 6 rows to fit on, and 30 to be judged on."""
    x = 6 * torch.rand(tasks, 36, 1) - 3
    return x, (0.5 + torch.rand(tasks, 1, 1)) * (x + 6.28 * torch.rand(tasks, 1, 1)).sin()


def risk_after_fitting(x, y):
    z, ridge = features(x), penalties.L2(log_strength.exp())
    heads = erm.argmin(head, losses.squared, (Each(z[:, :6]), Each(y[:, :6])), penalty=ridge)
    predictions = torch.vmap(lambda own, rows: functional_call(head, own, rows))(heads, z[:, 6:])
    return (predictions - y[:, 6:]).square().mean()


unseen = waves(20)
print(f"risk on unseen tasks: {risk_after_fitting(*unseen).item():.4f} with random features")
optimizer = torch.optim.Adam([*features.parameters(), log_strength], lr=0.03)
with SummaryWriter(claim_directory("runs/ridge_head") / "train") as writer:
    for step in range(50):
        optimizer.zero_grad()
        risk = risk_after_fitting(*waves(3))
        risk.backward()
        optimizer.step()
        writer.add_scalar("risk/squared", risk.item(), step)
print(f"risk on unseen tasks: {risk_after_fitting(*unseen).item():.4f} with learned features")
