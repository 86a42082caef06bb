import itertools

import torch
from torch import nn


class OpaqueLinear(nn.Module):
    """Linear, in a way that the search for structure does not see."""

    def __init__(self, width, bias=False):
        super().__init__()
        self.slopes = nn.Parameter(torch.randn(width))
        self.bias = nn.Parameter(torch.zeros(())) if bias else 0

    def forward(self, x):
        return x @ self.slopes + self.bias


class Step(nn.Module):
    """Thresholds, with no gradient."""

    def __init__(self):
        super().__init__()
        self.place = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return (x >= self.place).float()


def all_signs(n):
    return torch.tensor(list(itertools.product([-1.0, 1.0], repeat=n)), dtype=torch.float64)


def as_set(labels):
    return set(map(tuple, labels.tolist()))


def assert_realised(model, found, x):
    assert len(as_set(found.labels)) == len(found)
    for number in range(0, len(found), len(found) // 64 + 1):
        params = {name: value[number].cpu() for name, value in found.params.items()}
        scores = torch.func.functional_call(model, params, (x,)).flatten()
        assert torch.equal(scores > 0, found.labels[number].cpu() > 0)


def boxes(x):
    """Every labelling by a closed axis-parallel box, by brute force."""
    found = set()
    for signs in all_signs(len(x)):
        chosen = x[signs > 0]
        inside = signs > 0
        if len(chosen):
            inside = ((chosen.amin(0) <= x) & (x <= chosen.amax(0))).all(1)
        found.add(tuple((2 * inside - 1).tolist()))
    return found


def half_lines(x, both_ways):
    sides = [column >= cut for column in x.T for cut in [*column, torch.inf]]
    sides += [~side for side in sides] * both_ways
    return {tuple((2 * side - 1).tolist()) for side in sides}
