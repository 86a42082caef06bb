import copy

import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import Status, losses, penalties, solvers


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adam, {}),
        (torch.optim.Adafactor, {}),
        (torch.optim.LBFGS, {"max_iter": 2}),
    ],
)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_steps_equal_a_plain_loop(fit, line, optimizer, options, activation):
    x, y = line
    model = nn.Sequential(nn.Linear(4, 5), activation(), nn.Linear(5, 1)).double()
    twin = copy.deepcopy(model)
    plain = optimizer(twin.parameters(), lr=0.01, **options)

    def closure():
        plain.zero_grad()
        penalty = 0.05 * (twin[0].weight.square().sum() + twin[2].weight.square().sum())
        objective = (twin(x)[:, 0] - y).square().mean() + penalty
        objective.backward()
        return objective

    for _ in range(15):
        plain.step(closure)
    solver = solvers.FirstOrder(optimizer, lr=0.01, epochs=15, **options)
    result = fit(model, losses.squared, line, solver=solver, penalty=penalties.L2(0.1))
    close(weights_of(model), weights_of(twin), 1e-7)
    assert (result.status, result.steps) == (Status.BUDGET, 15)


def test_weighted_minibatches_approach_the_optimum(fit, line):
    weights = torch.rand(120) ** 4
    best = fit(erm.Affine(4), losses.squared, line, weights=weights)
    solver = solvers.FirstOrder(torch.optim.SGD, lr=0.01, epochs=300, batch_size=50)
    result = fit(erm.Affine(4), losses.squared, line, weights=weights, solver=solver)
    close(result.train_risk, best.train_risk, 1e-2)
    # The last batch is short, and the risk is still a mean over examples.
    close(
        result.train_risk, erm.empirical_risk(result.model, losses.squared, line, weights=weights)
    )


def test_convergence_ends_the_run(fit, line):
    result = fit(
        erm.Affine(4), losses.squared, line, solver=solvers.FirstOrder(torch.optim.SGD, 0.2)
    )
    assert result.status is Status.OPTIMAL
    assert result.steps < 200


@pytest.mark.parametrize("restarts", [1, 3])
def test_dropout_and_batch_norm_give_a_true_gap(fit, line, restarts):
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 1))
    solver = solvers.FirstOrder(epochs=20, batch_size=17)
    result = fit(model, losses.squared, line, test=line, solver=solver, restarts=restarts)
    close(result.history["gap"], [0] * len(result.history["gap"]), atol=1e-5)
    assert model.training
    assert model[1].num_batches_tracked == 20 * 7
    close(result.train_risk, (model.eval()(line[0].float())[:, 0] - line[1]).square().mean(), 1e-5)
    assert result.train_risk < 2


def test_a_stochastic_module_gets_minibatches_by_default(fit, line):
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1))
    assert fit(model, losses.squared, line, max_steps=2).solver == "FirstOrder(Adam)"


@pytest.mark.parametrize("epochs", [30, 1000])
def test_divergence_raises_and_keeps_the_best_weights(fit, line, epochs):
    model = erm.Affine(4).double()
    before = erm.empirical_risk(model, losses.squared, line)
    with pytest.raises(erm.DivergenceError, match="learning rate"):
        fit(model, losses.squared, line, solver=solvers.FirstOrder(torch.optim.SGD, 5, epochs))
    assert erm.empirical_risk(model, losses.squared, line) <= before


def test_running_out_of_steps_warns_only_if_unasked(fit, line):
    slow = solvers.FirstOrder(torch.optim.SGD, lr=1e-6)
    assert (
        fit(erm.Affine(4), losses.squared, line, solver=slow, max_steps=3).status is Status.BUDGET
    )
    with pytest.warns(erm.ConvergenceWarning, match="max_steps"):
        assert not fit(erm.Affine(4), losses.squared, line, solver=slow).converged
