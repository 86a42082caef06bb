import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_erm as erm
from tests.helpers import close, teacher_sample, weights_of
from torch_erm import Status, losses, penalties, solvers
from torch_erm.solvers.hull import shortest_combination


def test_noise_free_teachers_are_recovered(fit):
    nets = (erm.ReLUNet(3, 4, 1, bias=False) for _ in range(30))
    risks = [
        fit(net, losses.squared, teacher_sample(s)[:2]).train_risk for s, net in enumerate(nets)
    ]
    assert sum(risk < 1e-6 for risk in risks) >= 29


@pytest.mark.parametrize("seed", range(30))
def test_noisy_teachers_are_matched_at_a_stationary_point(fit, seed):
    x, y, teacher_risk = teacher_sample(seed, noise=0.1)
    result = fit(erm.ReLUNet(3, 4, 1, bias=False), losses.squared, (x, y))
    assert result.status is Status.STATIONARY
    assert result.train_risk <= teacher_risk


@pytest.mark.parametrize("solver", [None, solvers.LBFGS(), solvers.LevenbergMarquardt()], ids=repr)
@pytest.mark.parametrize("strength", [0, 1e-3])
def test_no_local_search_improves_a_stationary_point(fit, solver, strength):
    x, y, _ = teacher_sample(1, noise=0.3, rows=200)
    net = erm.ReLUNet(3, 3, 1).double()
    result = fit(net, losses.squared, (x, y), solver=solver, penalty=penalties.L2(strength))
    assert result.status is Status.STATIONARY
    optimizer, seen = torch.optim.Adam(net.parameters(), lr=1e-6), []
    for _ in range(200):
        optimizer.zero_grad()
        penalty = strength / 2 * sum(layer.weight.square().sum() for layer in net.layers)
        objective = (net(x)[:, 0] - y).square().mean() + penalty
        objective.backward()
        optimizer.step()
        seen.append(objective.item())
    close(seen[0], result.objective)
    assert min(seen) > result.objective * (1 - 1e-6)


def test_unscaled_data_need_no_tuning(fit):
    years = torch.linspace(1990, 2025, 100, dtype=torch.float64)
    y = 1e6 + 1e4 * (years - 2000).abs()
    assert fit(erm.ReLUNet(1, 3, 1).double(), losses.squared, (years, y)).train_risk < 1e-6


def test_a_net_that_separates_its_classes_has_no_minimiser(fit):
    x = torch.randn(60, 2)
    with pytest.warns(erm.ConvergenceWarning, match="no minimiser"):
        result = fit(erm.ReLUNet(2, 8, 1), losses.logistic, (x, x.prod(1) > 0))
    assert torch.equal(result.predict(x).cpu(), x.prod(1) > 0)


def test_restarts_never_lose_the_current_weights(fit):
    data, net = teacher_sample(2, noise=0.1)[:2], erm.ReLUNet(3, 4, 1)
    first = fit(net, losses.squared, data)
    assert first.restarts > 1
    assert fit(net, losses.squared, data, restarts=2).objective <= first.objective * (1 + 1e-6)


def test_only_a_relu_net_without_a_solver_gets_restarts_unasked(fit):
    data = teacher_sample(3, noise=0.1, rows=100)[:2]
    plain = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1))
    assert fit(plain, losses.squared, data).restarts == 1
    assert fit(erm.ReLUNet(3, 2, 1), losses.squared, data, solver=solvers.LBFGS()).restarts == 1


def test_test_data_never_choose_the_winner(fit):
    data, found = teacher_sample(4, noise=0.5, rows=40)[:2], []
    for test in (None, teacher_sample(5)[:2]):
        net = erm.ReLUNet(3, 3, 1)
        result = fit(net, losses.squared, data, test=test, init="fresh")
        found.append(weights_of(net))
    assert torch.equal(*found)
    history = result.history
    assert history["step"] == sorted(set(history["step"]))
    assert np.diff(history["objective"]).max() < 1e-6
    assert (history["train_risk"][-1], history["test_risk"][-1]) == (
        result.train_risk,
        result.test_risk,
    )


@given(st.integers(2, 12), st.integers(1, 6), st.floats(0, 2))
def test_shortest_combination_matches_nonnegative_least_squares(count, size, offset):
    vectors = torch.randn(count + 1, size, dtype=torch.float64) + offset
    allowed = torch.arange(count + 1) < count
    system = np.vstack([vectors[:count].T, np.ones(count)])
    weights = scipy.optimize.nnls(system, np.eye(size + 1)[-1])[0]
    expected = weights / weights.sum() @ vectors[:count].numpy()
    close(shortest_combination(vectors[None], allowed[None])[0], expected, 0, 1e-6)


class Wave(nn.Module):
    def __init__(self, *weights):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weights))
        self.register_buffer("turn", torch.tensor([1j, 1 + 1j]))

    def forward(self, x):
        return (x * self.weight.tanh() * self.turn).sum(1).abs()


def test_a_complex_buffer_keeps_its_imaginary_part_in_float64(fit):
    x = torch.randn(200, 2)
    result = fit(Wave(0.5, 0.5), losses.squared, (x, Wave(0.3, 1.0)(x).detach()))
    close(result.model.weight, [0.3, 1.0], 1e-5)
