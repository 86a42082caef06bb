"""The same rows in other containers give the same study."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_erm as erm
from tests.helpers import close
from tests.studies.helpers import Own
from torch_erm import losses, solvers

STUDIES = {
    "curve": lambda model, rows, **k: erm.learning_curve(
        model, losses.squared, rows, [20, 60], 2, **k
    ),
    "folds": lambda model, rows, **k: erm.cross_validate(model, losses.squared, rows, 7, **k),
    "compare": lambda model, rows, **k: erm.compare({1: model}, losses.squared, rows, **k),
    "parts": lambda model, rows, **k: erm.bias_variance(model, losses.squared, rows, 20, 3, **k),
}


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, left, right):
        return self.linear(torch.cat([left, right], 1))


def frame(x):
    return pd.DataFrame(x.numpy(), range(len(x), 0, -1), list("abcd")[: x.shape[1]])


CONTAINERS = {
    "frames": lambda x, y: (frame(x), frame(y[:, None])["a"]),
    "column": lambda x, y: (x.tolist(), y[:, None].numpy()),
    "sparse": lambda x, y: (sparse.coo_array(x.numpy()), y),
    "tuple": lambda x, y: (x.split(2, 1), y),
    "dict": lambda x, y: ({"right": frame(x[:, 2:]), "left": x[:, :2]}, y),
    "Dataset": lambda x, y: TensorDataset(x, y),
    "loader": lambda x, y: DataLoader(list(zip(x, y, strict=True)), 50, shuffle=True),
    "batches": lambda x, y: list(zip(x.split(50), y.split(50), strict=True)),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("study", STUDIES)
def test_containers(study, container, line, device):
    model = Halves() if container in ("tuple", "dict") else nn.Linear(4, 1)
    found = STUDIES[study](model.double(), CONTAINERS[container](*line), device=device)
    close(found.test_risk, STUDIES[study](erm.Affine(4), line).test_risk, 1e-4)


@pytest.mark.parametrize("container", CONTAINERS)
def test_population_risk_of_containers(container, line):
    model = Halves() if container in ("tuple", "dict") else nn.Linear(4, 1)
    risk = erm.population_risk(model, losses.squared, CONTAINERS[container](*line))
    errors = getattr(model, "linear", model)(line[0].float())[:, 0] - line[1]
    close(risk.value, errors.square().mean(), 1e-5)


def reversed_columns(table):
    return table[table.columns[::-1]]


def test_test_frames_are_matched_by_name(line):
    x, y = line
    x, y = {"left": frame(x[:, :2]), "right": x[:, 2:]}, frame(torch.stack([y, -y], 1))
    other = x | {"left": reversed_columns(x["left"])}, reversed_columns(y)
    model = Halves()
    model.linear = nn.Linear(4, 2)
    close(*(STUDIES["curve"](model, (x, y), test=test).test_risk for test in ((x, y), other)))


def test_a_distributions_frames_are_matched_by_name():
    source = Own(lambda x, y: (frame(x), y.numpy()))
    x, y = source.sample(30, None)
    tests = (x, y), (reversed_columns(x), y)
    close(*(STUDIES["curve"](erm.Affine(3), source, test=test).test_risk for test in tests))


def test_validation_frames_are_matched_by_name_and_stop_without_a_warning(line):
    x, y = frame(line[0]), line[1]
    adam = solvers.FirstOrder(torch.optim.Adam, lr=0.5, epochs=40)
    models = {
        name: (erm.Affine(4), {"validation": (own[100:], y[100:])})
        for name, own in (("same", x), ("reversed", reversed_columns(x)))
    }
    study = erm.compare(models, losses.squared, (x[:100], y[:100]), 2, solver=adam, patience=3)
    assert erm.Status.EARLY_STOPPED in study.status_counts
    close(*study.test_risk)


def test_a_distribution_may_give_text_labels_and_ignore_its_generator():
    class Careless:
        def sample(self, n, generator):
            x = torch.randn(n, 1)
            return x.numpy(), np.where(x[:, 0] + torch.randn(n) > 0, "up", "down")

    one, again = (
        erm.learning_curve(erm.Affine(1), losses.logistic, Careless(), [80], 3, 500).test_risk
        for _ in range(2)
    )
    close(one, again)
    assert len(one.unique()) == 3
    assert one.max() < 0.6


def test_a_checkpoint_serves_all_the_fits_of_a_study(line, tmp_path):
    first = STUDIES["curve"](erm.Affine(4), line, checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    close(STUDIES["curve"](erm.Affine(4), line, checkpoint=tmp_path).test_risk, first.test_risk)
    with pytest.raises(ValueError, match="made by a call that differs"):
        STUDIES["curve"](erm.Affine(4), line, checkpoint=tmp_path, seed=1)
