"""Datasets, loaders, streams and memory-mapped arrays."""

import copy
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import Each, Status, losses, penalties, solvers
from torch_erm.data import streams, survey


@pytest.fixture
def in_passes(monkeypatch):
    """Nothing counts as small enough to hold, and the excerpt is a small part of the rows."""
    monkeypatch.setattr(streams, "MEMORY_BYTES", 0)
    monkeypatch.setattr(streams, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(survey, "_EXCERPT_ROWS", 40)


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Examples(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def chunks(x, y, size=50):
    return [(x[a : a + size], y[a : a + size]) for a in range(0, len(y), size)]


SOURCES = {
    "tensors": lambda x, y: Subset(TensorDataset(x, y), range(len(y))),
    "dataset": Rows,
    "loader": lambda x, y: DataLoader(Rows(x, y), 32, shuffle=True, drop_last=True),
    "examples": Examples,
    "loader of examples": lambda x, y: DataLoader(Examples(x, y), 50),
    "list": chunks,
    "two batches": lambda x, y: chunks(x, y, 70),
    "function": lambda x, y: lambda: iter(chunks(x.numpy(), y.numpy())),
    "frames": lambda x, y: chunks(pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
}


@pytest.mark.parametrize("passes", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_fit_of_the_arrays(fit, signs, source, passes, request):
    expected = fit(erm.Affine(4), losses.logistic, signs, metrics=[losses.zero_one])
    if passes:
        request.getfixturevalue("in_passes")
    data = SOURCES[source](*signs)
    result = fit(erm.Affine(4), losses.logistic, data, test=data, metrics=[losses.zero_one])
    assert result.status is Status.OPTIMAL
    close(weights_of(result.model), weights_of(expected.model), 1e-7)
    close([*result.test_metrics.values()], [*expected.train_metrics.values()])
    assert result.test_interval.low < result.test_risk


def awkward(rows=400):
    """Badly scaled, dependent and sorted, with a feature that only the last rows have."""
    x = torch.randn(rows, 5).double()
    y = (x[:, 0] + x[:, 1] + torch.randn(rows)).sort()
    x = x[y.indices] * torch.tensor([1e-4, 1e3, 1, 1, 1]) + torch.tensor([0, 1e7, 0, 0, 0])
    x[:, 3], x[:, 4] = x[:, 2], torch.arange(rows) >= rows - 2
    return x, y.values


CASES = {
    "least squares": (lambda: erm.Affine(5), losses.squared, {}),
    "ridge": (lambda: erm.Affine(5), losses.squared, {"penalty": penalties.L2(0.1)}),
    "no bias": (lambda: erm.Affine(5, bias=False), losses.squared, {}),
    "lasso": (lambda: erm.Affine(5), losses.squared, {"penalty": penalties.L1(0.01)}),
    "huber": (lambda: erm.Affine(5), losses.huber(), {}),
    "absolute": (lambda: erm.Affine(5), losses.absolute, {}),
    "polynomial": (lambda: erm.Polynomial(5, 2), losses.squared, {"penalty": penalties.L2(0.1)}),
    "standardised": (
        lambda: nn.Sequential(erm.Standardize(5), nn.Linear(5, 1)),
        losses.squared,
        {"penalty": penalties.L2(0.1)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_stream_reaches_the_optimum_of_memory(fit, case, request):
    (make, loss, options), (x, y) = CASES[case], awkward()
    expected = fit(make(), loss, (x, y), **options)
    request.getfixturevalue("in_passes")
    result = fit(make(), loss, chunks(x, y, 133), **options)
    assert result.converged
    close(result.objective, expected.objective, 1e-6 if loss.kinked else 1e-8)
    assert result.rank == expected.rank


@pytest.mark.usefixtures("in_passes")
def test_a_class_that_comes_last_is_coded(fit):
    x, y = torch.randn(300, 2), np.array(["a"] * 150 + ["c"] * 149 + ["b"])
    options = {"penalty": penalties.L2(0.1)}
    result = fit(erm.Affine(2, 3), losses.cross_entropy, chunks(x, y), **options)
    assert result.classes == ["a", "b", "c"]
    close(
        result.objective,
        fit(erm.Affine(2, 3), losses.cross_entropy, (x, y), **options).objective,
        1e-6,
    )


@pytest.mark.usefixtures("in_passes")
def test_a_stream_with_no_minimiser_says_so(fit):
    x = torch.randn(300, 2).double()
    y = x[:, 0] + torch.randn(300) > 0
    x[:, 1] = y & (torch.arange(300) > 280)
    with pytest.warns(erm.ConvergenceWarning, match="no minimiser"):
        fit(erm.Affine(2), losses.logistic, chunks(x, y))


@pytest.mark.parametrize("mode", ["r", "c"])
def test_memory_mapped_arrays_with_weights(fit, tmp_path, mode, request):
    x, y = awkward(600)
    np.save(tmp_path / "x.npy", x.numpy())
    mapped, weights = np.load(tmp_path / "x.npy", mmap_mode=mode), torch.rand(600)
    if mode == "c":
        mapped[0, 0] = x[0, 0] = 1e-3
    expected = fit(erm.Affine(5), losses.squared, (x, y), weights=weights)
    request.getfixturevalue("in_passes")
    result = fit(erm.Affine(5), losses.squared, (mapped, y), weights=weights)
    close(result.train_risk, expected.train_risk)
    assert mapped[0, 0] == x[0, 0]


class Augmented(Rows):
    def __getitem__(self, row):
        noise = random.random() + np.random.rand() + torch.rand(()) - 1.5
        return self.x[row] + 0.01 * noise, self.y[row]


def test_augmented_rows_are_drawn_again_from_the_seed(fit, line):
    model, data = erm.ReLUNet(4, 8, 1).double(), DataLoader(Augmented(*line), 20, shuffle=True)
    before = random.getstate(), np.random.get_state()[1].tolist()
    solver = solvers.FirstOrder(lr=0.05, epochs=10)
    risks = [
        fit(copy.deepcopy(model), losses.squared, data, solver=solver).train_risk for _ in "ab"
    ]
    assert risks[0] == risks[1] < 1.5
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_padded_batches_of_different_lengths(fit):
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(4, 1)

        def forward(self, tokens, mask):
            return (self.table(tokens)[..., 0] * mask).sum(1)

    batches = []
    for length in (3, 6, 4):
        tokens, mask = torch.randint(4, (30, length)), torch.rand(30, length) < 0.8
        batches.append(({"tokens": tokens, "mask": mask}, (tokens * mask).sum(1).double()))
    close(fit(Mean(), losses.squared, batches).model.table.weight[:, 0], [0, 1, 2, 3], 0, 1e-5)
    solver = solvers.FirstOrder(lr=0.3, epochs=100, accumulate=3)
    assert fit(Mean(), losses.squared, batches, solver=solver).train_risk < 1e-2


def test_other_functions_read_a_dataset_into_memory(fit_many, line):
    fits = fit_many(erm.Affine(4), losses.squared, Rows(*line), penalty=penalties.L2(Each([0, 1])))
    close(erm.empirical_risk(fits[1].model, losses.squared, chunks(*line)), fits.train_risk[1])


def test_a_one_shot_iterator_is_refused_unread(fit, line):
    batches = iter(chunks(*line))
    with pytest.raises(TypeError, match="one-shot iterator"):
        fit(erm.Affine(4), losses.squared, batches)
    assert len(list(batches)) == 3


@pytest.mark.usefixtures("in_passes")
def test_a_stream_that_runs_dry_is_refused(fit, line):
    batches = iter(chunks(*line))
    with pytest.raises(ValueError, match="120 rows in its first pass, and 0"):
        fit(erm.Affine(4), losses.squared, lambda: batches)


def test_nan_in_a_late_batch_is_named_and_keeps_good_weights(fit, line):
    passes, model = [], erm.ReLUNet(4, 8, 1).double()

    def stream():
        passes.append(0)
        for number, (x, y) in enumerate(chunks(*line)):
            yield x + (torch.nan if len(passes) > 8 and number == 2 else 0), y

    before = erm.empirical_risk(model, losses.squared, line)
    with pytest.raises(ValueError, match="x of batch 2 of data has NaN in row 0"):
        fit(model, losses.squared, stream, solver=solvers.FirstOrder(epochs=20))
    assert erm.empirical_risk(model, losses.squared, line) < before
