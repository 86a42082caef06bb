import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_erm as erm
from tests.helpers import close, teacher_sample, weights_of
from torch_erm import losses, penalties, solvers


def test_risk_penalty_and_objective_are_apart(fit, line):
    x, y = line
    model = erm.Affine(4)
    result = fit(
        model, losses.squared, (x[:80], y[:80]), test=(x[80:], y[80:]), penalty=penalties.L2(0.5)
    )
    errors = (model(x)[:, 0] - y).square().detach()
    close([result.train_risk, result.test_risk], [errors[:80].mean(), errors[80:].mean()])
    close(result.objective, errors[:80].mean() + 0.25 * model.weight.square().sum())
    assert result.gap == result.test_risk - result.train_risk
    for word in ("OPTIMAL", "LeastSquares", "gap", "penalty", f"{result.train_risk:.6g}"):
        assert word in repr(result)


@given(
    st.sampled_from([losses.squared, losses.logistic, losses.hinge]),
    st.sampled_from([1e-200, 1.0, 1e200]),
    st.integers(0, 99),
)
def test_integer_weights_repeat_rows(fit, signs, loss, scale, seed):
    x, y = signs
    counts = torch.randint(4, (120,), generator=torch.Generator().manual_seed(seed))
    model, penalty = nn.Sequential(erm.Standardize(4), erm.Polynomial(4, 2)), penalties.L2(0.05)
    repeated = tuple(part.repeat_interleave(counts, 0) for part in (x, y))
    expected = fit(model, loss, repeated, penalty=penalty)
    weights = counts.double() * scale
    found = fit(
        model, loss, signs, weights=weights, test=signs, test_weights=weights, penalty=penalty
    )
    close([found.objective, found.test_risk], [expected.objective, expected.train_risk], 1e-6)


def test_a_result_is_a_snapshot(fit, line):
    x, y = line
    model = nn.Sequential(
        nn.Linear(4, 4).requires_grad_(False), erm.Standardize(4), nn.Linear(4, 1)
    )
    frozen, head = model[0].weight.clone(), model[2].weight
    first = fit(model, losses.squared, line)
    before = first.predict(x)
    close(model(x)[:, 0], before)
    fit(model, losses.squared, (2 * x, -y), init="fresh")
    close(first.predict(x), before, 0, 0)
    close(model[0].weight, frozen, 0, 0)
    assert model[2].weight is head


@pytest.mark.parametrize(
    ("build", "data_dtype", "expected"),
    [
        (lambda: erm.Affine(4), torch.float32, torch.float32),
        (lambda: erm.Affine(4), torch.float64, torch.float64),
        (lambda: nn.Linear(4, 1).double(), torch.float32, torch.float64),
        (lambda: nn.Linear(4, 1), torch.int32, torch.float64),
        (lambda: erm.ReLUNet(4, 2, 1), torch.float64, torch.float32),
        (lambda: erm.ReLUNet(4, 2, 1), torch.int32, torch.float32),
    ],
)
def test_precision(fit, line, build, data_dtype, expected):
    model, (x, y) = build(), (part.to(data_dtype) for part in line)
    assert fit(model, losses.squared, (x, y)).predict(x).dtype == expected
    assert {p.dtype for p in model.parameters()} == {expected}


@pytest.mark.parametrize("solver", [None, solvers.FirstOrder(epochs=3, batch_size=32)], ids=repr)
def test_seeds(fit, solver):
    data, nets = teacher_sample(0, noise=0.1, rows=64)[:2], [erm.ReLUNet(3, 4, 1) for _ in range(3)]
    state = torch.get_rng_state()
    for net, seed in zip(nets, [1, 1, 2], strict=True):
        fit(net, losses.squared, data, solver=solver, seed=seed, init="fresh")
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(weights_of(nets[0]), weights_of(nets[1]))
    assert not torch.equal(weights_of(nets[0]), weights_of(nets[2]))


def test_a_fresh_start_leaves_frozen_parameters(fit, line):
    model = nn.Linear(4, 1).double()
    bias = model.bias.requires_grad_(False).clone()
    fit(model, losses.squared, line, init="fresh")
    close(model.bias, bias, 0, 0)
    close(model.weight[0], np.linalg.lstsq(line[0], line[1] - bias)[0], 1e-7)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fit_works_where_gradients_are_off(fit, line, context):
    model = nn.Sequential(nn.Linear(4, 1), nn.Softplus())
    with context():
        assert fit(model, losses.squared, line).converged


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("solver", [solvers.LBFGS(), solvers.FirstOrder(lr=0.05)], ids=repr)
@pytest.mark.parametrize("restarts", [1, 3])
def test_an_interruption_keeps_the_best_weights(fit, line, error, solver, restarts):
    model, calls = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), []
    before = erm.empirical_risk(model, losses.squared, line)

    def interrupted(prediction, target):
        calls.append(None)
        if len(calls) > 60:
            raise error
        return (prediction - target) ** 2

    with pytest.raises(error):
        fit(model, interrupted, line, solver=solver, restarts=restarts)
    assert erm.empirical_risk(model, losses.squared, line) < before / 2


def test_an_unreachable_tolerance_is_not_claimed(fit, signs):
    with pytest.warns(erm.ConvergenceWarning, match="no further"):
        assert fit(erm.Affine(4), losses.logistic, signs, tol=1e-40).status is erm.Status.STALLED


def test_progress_bar(fit, signs, capsys):
    fit(erm.Affine(4), losses.logistic, signs)
    assert capsys.readouterr() == ("", "")
    fit(erm.Affine(4), losses.logistic, signs, progress=True)
    assert "Newton [" in capsys.readouterr().err


def test_empirical_risk_is_differentiable_and_changes_nothing(line):
    x, y = (part[:6] for part in line)
    model = nn.Sequential(
        nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1)
    ).double()
    state = copy.deepcopy(model.state_dict())
    inputs = [t.requires_grad_() for t in (x.clone(), y.clone(), torch.rand(6).double())]
    risk = lambda x, y, w: erm.empirical_risk(model, losses.squared, (x, y), weights=w)  # noqa: E731
    assert torch.autograd.gradcheck(risk, inputs)
    assert model.training
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize("label", [1, -1, 0, True])
def test_empirical_risk_of_a_batch_with_one_class(line, label):
    model, x = erm.Affine(4).double(), line[0]
    signs = torch.full((120,), 1 if label > 0 else -1)
    for loss in (losses.hinge, losses.zero_one):
        close(erm.empirical_risk(model, loss, (x, [label] * 120)), loss(model(x), signs).mean())
