"""Schedulers, clipping, accumulation, precision, callbacks, time and early stopping."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import Each, Status, losses, solvers


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()


SCHEDULERS = {
    "epoch": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5),
    "update": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(
        optimizer, patience=0, threshold=0.5
    ),
}


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_steps_equal_a_plain_loop(fit, line, optimizer, schedule):
    x, y = line
    batches, model = list(zip(x.split(35), y.split(35), strict=True)), net()
    twin = copy.deepcopy(model)
    own = optimizer(twin.parameters(), lr=0.05)
    scheduler = SCHEDULERS[schedule](own)
    for _ in range(6):
        for rows in (slice(70), slice(70, None)):
            own.zero_grad()
            (twin(x[rows])[:, 0] - y[rows]).square().mean().backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 2.0)
            own.step()
            if schedule == "update":
                scheduler.step()
        if schedule != "update":
            risk = (twin(x)[:, 0] - y).square().mean().item()
            scheduler.step(*[risk] * (schedule == "plateau"))
    solver = solvers.FirstOrder(
        optimizer, 0.05, 6, scheduler=SCHEDULERS[schedule], clip=2.0, accumulate=2
    )
    fit(model, losses.squared, batches, solver=solver)
    close(weights_of(model), weights_of(twin), 1e-8)


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_each_fit_is_clipped_and_scheduled_alone(fit, fit_many, line, schedule):
    model, rates = net(), [0.01, 0.2]

    def solver(lr):
        return solvers.FirstOrder(
            torch.optim.SGD, lr, 6, 60, scheduler=SCHEDULERS[schedule], clip=1
        )

    fits = fit_many(model, losses.squared, line, solver=solver(Each(rates)))
    close(fits.train_risk[1], fit(model, losses.squared, line, solver=solver(0.2)).train_risk)


def test_accumulating_equals_a_larger_batch(fit, line):
    small, large = net(), net()
    large.load_state_dict(small.state_dict())
    fit(
        small,
        losses.squared,
        line,
        solver=solvers.FirstOrder(epochs=3, batch_size=11, accumulate=4),
    )
    loader = DataLoader(TensorDataset(*line), batch_size=44, shuffle=True)
    fit(large, losses.squared, loader, solver=solvers.FirstOrder(epochs=3))
    close(weights_of(small), weights_of(large))


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_mixed_precision_trains_narrow_and_measures_wide(fit, line, precision):
    model, seen = erm.ReLUNet(4, 8, 1), set()
    model.layers[0].register_forward_hook(lambda *call: seen.add(call[2].dtype))
    solver = solvers.FirstOrder(lr=0.05, epochs=20, batch_size=30, precision=precision, clip=5)
    result = fit(model, losses.squared, line, solver=solver)
    assert precision in seen
    assert result.train_risk < 1.3
    close(result.train_risk, erm.empirical_risk(model, losses.squared, line), 1e-5)


@pytest.fixture
def overfitting():
    x = torch.randn(240, 4).double()
    y = x[:, 0] + torch.randn(240)
    return (x[:30], y[:30]), (x[30:], y[30:])


@pytest.mark.parametrize("patience", [5, 1000])
@pytest.mark.parametrize("solver", [solvers.FirstOrder(lr=0.03, epochs=150), None])
def test_early_stopping_returns_the_best_weights(fit, overfitting, solver, patience):
    (train, validation), model, seen = overfitting, net(), []

    def watch(moment):
        seen.append(erm.empirical_risk(moment.model, losses.squared, validation).item())
        close(moment.validation_risk, seen[-1])

    options = {"solver": solver, "patience": patience, "max_steps": 150, "callbacks": [watch]}
    result = fit(model, losses.squared, train, validation=validation, **options)
    assert result.status is Status.EARLY_STOPPED
    close(erm.empirical_risk(model, losses.squared, validation), min(seen))
    close(result.history["validation_risk"][-1], min(seen))
    close(result.train_risk, erm.empirical_risk(model, losses.squared, train))
    assert patience > 150 or len(seen) == seen.index(min(seen)) + patience + 1


def test_each_of_many_fits_stops_on_its_own(fit, fit_many, overfitting):
    train, validation = overfitting
    options = {"validation": validation, "solver": solvers.FirstOrder(lr=0.03), "patience": 4}
    fits = fit_many(net(), losses.squared, train, seed=Each(range(3)), **options)
    for seed in range(3):
        alone = fit(net(), losses.squared, train, seed=seed, init="fresh", **options)
        close(fits.train_risk[seed], alone.train_risk)
        assert fits.steps[seed] == alone.steps


def test_a_callback_ends_the_fit(fit, line):
    solver = solvers.FirstOrder(epochs=100)
    result = fit(net(), losses.squared, line, solver=solver, callbacks=[lambda m: m.step == 37])
    assert (result.status, result.steps) == (Status.EARLY_STOPPED, 37)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_time_budget_ends_the_fit_quietly(fit, fit_many, line, batch_size):
    options = {"solver": solvers.FirstOrder(epochs=10**9, batch_size=batch_size), "tol": 0}
    model = net()
    result = fit(model, losses.squared, line, max_seconds=0.1, **options)
    assert result.status is Status.BUDGET
    close(result.train_risk, erm.empirical_risk(model, losses.squared, line))
    fits = fit_many(model, losses.squared, line, seed=Each([0, 1]), max_seconds=0.1, **options)
    assert fits.status == [Status.BUDGET] * 2


def test_a_gradient_that_is_not_finite_names_its_batch(fit, line):
    calls, model = [], net()

    def fragile(prediction, target):
        calls.extend([0] * (len(target) == 20))
        return (prediction - target) ** 2 * (torch.nan if len(calls) == 6 * 2 + 5 else 1)

    before = erm.empirical_risk(model, losses.squared, line)
    with pytest.raises(erm.DivergenceError, match=r"epoch 3 .* batch 4"):
        fit(model, fragile, line, solver=solvers.FirstOrder(batch_size=20))
    assert erm.empirical_risk(model, losses.squared, line) < before


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0},
        {"accumulate": 0},
        {"precision": "half"},
        {"scheduler": 3},
        {"scheduler_interval": 1},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        solvers.FirstOrder(**options)
