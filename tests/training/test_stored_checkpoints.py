"""Checkpoints that a release wrote half-way through a fit. The files are never rewritten."""

import shutil
from pathlib import Path

import pytest
import torch

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import losses, solvers

FILES = Path(__file__).parent / "saving" / "files"
X = (torch.arange(60, dtype=torch.float64).view(30, 2) * 7 % 11 - 5) / 4
Y = X[:, 0] + torch.arange(30) % 3 > 1
SOLVERS = {"newton": None, "adam": solvers.FirstOrder(torch.optim.Adam, 0.1, 6)}


def call(name, start, **options):
    init = {"weight": torch.full((1, 2), start), "bias": torch.zeros(1)}
    return erm.fit(
        erm.Affine(2), losses.logistic, (X, Y), solver=SOLVERS[name], init=init, **options
    )


@pytest.mark.parametrize("name", SOLVERS)
def test_version_1(name, tmp_path):
    path = shutil.copy(FILES / f"checkpoint-v1-{name}.safetensors", tmp_path)
    found, expected = call(name, -3.0, checkpoint=path), call(name, 0.25)
    close(weights_of(found.model), weights_of(expected.model), 1e-6)
    # The curve begins at the stored start, and not at this call's.
    close(found.history["train_risk"][0], expected.history["train_risk"][0])
