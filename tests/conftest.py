import functools

import pytest
import torch

import torch_erm as erm


@pytest.fixture
def fit(device):
    """`erm.fit` on the device under test. The user's module stays on the CPU."""
    return functools.partial(erm.fit, device=device)


@pytest.fixture
def line():
    """A noisy linear regression in float64."""
    x = torch.randn(120, 4, dtype=torch.float64)
    return x, x @ torch.tensor([1.0, -2.0, 0.5, 0.0]).double() + 3 + torch.randn(120).double()


@pytest.fixture
def signs(line):
    """Two overlapping classes, labelled -1 and +1."""
    x, y = line
    return x, (y - 3).sign()


@pytest.fixture
def fit_many(device):
    return functools.partial(erm.fit_many, device=device)
