import copy
import functools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torch_erm as erm
from tests.helpers import close, teacher_sample
from torch_erm import Each, Status, losses, penalties, solvers


class Branching(nn.Linear):
    """vmap cannot run this."""

    def forward(self, x):
        return super().forward(x).tanh() * (3 if self.bias.item() < 99 else 1)


def smooth_net():
    return nn.Sequential(erm.Standardize(3), nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))


def adam(**options):
    return lambda lr: solvers.FirstOrder(torch.optim.AdamW, lr, epochs=12, **options)


CASES = {
    "ridge": (lambda: erm.Affine(3), losses.squared, penalties.L2, None, None),
    "polynomial": (lambda: erm.Polynomial(3, 2), losses.logistic, penalties.L2, None, None),
    "wide": (lambda: erm.Polynomial(3, 5), losses.squared, penalties.L2, None, None),
    "svm": (lambda: erm.Affine(3), losses.hinge, penalties.L2, None, None),
    "lasso": (lambda: erm.Affine(3), losses.squared, penalties.L1, None, None),
    "sparse polynomial": (lambda: erm.Polynomial(3, 2), losses.squared, penalties.L1, None, None),
    "ball": (lambda: erm.Affine(3), losses.absolute, penalties.L2, penalties.L1Ball, None),
    "softmax": (lambda: erm.Affine(3, 2), losses.cross_entropy, penalties.L2, None, None),
    "formula": (
        lambda: nn.Sequential(erm.Standardize(3), nn.Linear(3, 1), nn.Softplus()),
        losses.squared,
        penalties.L2,
        None,
        None,
    ),
    "relu": (lambda: erm.ReLUNet(3, 4, 1), losses.squared, penalties.L2, None, adam()),
    "minibatch": (smooth_net, losses.logistic, penalties.L1, penalties.L2Ball, adam(batch_size=8)),
    "looped": (lambda: Branching(3, 1), losses.squared, penalties.L2, None, adam()),
    "adafactor": (
        smooth_net,
        losses.squared,
        penalties.L2,
        None,
        lambda lr: solvers.FirstOrder(torch.optim.Adafactor, lr, 5),
    ),
    "sgd": (
        lambda: erm.Affine(3),
        losses.hinge,
        penalties.L2,
        penalties.L2Ball,
        lambda lr: solvers.ProjectedSGD(lr, 2, 4),
    ),
    "vertices": (
        lambda: erm.Affine(3),
        losses.logistic,
        penalties.L2,
        penalties.L1Ball,
        lambda _: solvers.FrankWolfe(9),
    ),
}
ARGUMENTS = ["x", "y", "weights", "strength", "radius", "lr", "seed", "test"]


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=12)
@given(varying=st.sets(st.sampled_from(ARGUMENTS)), memory=st.sampled_from([1e9, 1e5]))
def test_each_member_equals_the_same_fit_alone(fit, fit_many, case, varying, memory):
    torch.manual_seed(len(varying))
    build, loss, penalty, constraint, solver = CASES[case]
    model, y = build().double(), torch.randn(3, 30).double()
    y = y + 2 if loss.target is losses.Target.REAL else y > 0
    values = {
        "x": torch.randn(3, 30, 3).double() + 1,
        "y": y,
        "weights": torch.rand(3, 30) * (torch.rand(3, 30) > 0.2),
        "strength": [0.02, 0.2, 0.05],
        "radius": [0.3, 1.0, 0.1],
        "lr": [0.01, 0.1, 0.03],
        "seed": [5, 6, 7],
        "test": torch.randn(3, 30, 3).double(),
    }

    def call(function, module, v, **more):
        return function(
            module,
            loss,
            (v["x"], v["y"]),
            test=(v["test"], y[0]),
            weights=v["weights"],
            penalty=penalty(v["strength"]),
            constraint=constraint and constraint(v["radius"]),
            solver=solver and solver(v["lr"]),
            seed=v["seed"],
            init="fresh" if "seed" in varying else "current",
            **more,
        )

    state = copy.deepcopy(model.state_dict())
    given_values = {name: Each(v) if name in varying else v[0] for name, v in values.items()}
    fits = call(fit_many, model, given_values, memory=memory)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for b, member in enumerate(fits):
        own = {name: v[b * (name in varying)] for name, v in values.items()}
        alone = call(fit, copy.deepcopy(model), own)
        close(fits.objective[b], alone.objective, 1e-8)
        close(
            [fits.train_risk[b].item(), member.test_risk], [alone.train_risk, alone.test_risk], 1e-4
        )
        close(member.predict(own["x"]), alone.predict(own["x"]), 1e-4, 1e-4)
        params = {name: value[b].cpu() for name, value in fits.params.items()}
        scores = torch.func.functional_call(model, params, (own["x"],))
        close(scores, alone.model.cpu()(own["x"]), 1e-4, 1e-4)
        assert member.status is alone.status


def test_fits_may_have_different_numbers_of_rows(fit, fit_many, signs):
    x, labels = (
        pd.DataFrame(signs[0].numpy(), columns=list("abcd")),
        np.where(signs[1] > 0, "u", "v"),
    )
    sizes, model = [120, 15, 60], nn.Sequential(erm.Standardize(4), erm.Affine(4))
    data = Each([x[:n] for n in sizes]), Each([labels[:n] for n in sizes])
    options = {"penalty": penalties.L2(0.1), "metrics": [losses.zero_one], "test": (x, labels)}
    fits = fit_many(model, losses.logistic, data, **options)
    for n, member in zip(sizes, fits, strict=True):
        alone = fit(model, losses.logistic, (x[:n], labels[:n]), **options)
        assert member.test_metrics == pytest.approx(alone.test_metrics)
        assert member.train_metrics == pytest.approx(alone.train_metrics)
        assert (member.predict(x) == alone.predict(x)).all()
    assert "3 OPTIMAL" in repr(fits)


def test_each_fit_has_its_own_rank(fit_many, line):
    weights = (torch.arange(120) < torch.tensor([[2], [120], [4]])).double()
    fits = fit_many(erm.Affine(4), losses.squared, line, weights=Each(weights))
    assert [member.rank for member in fits] == [2, 5, 4]
    x, y = (part[:4].numpy() for part in line)
    close(fits.params["weight"][2, 0], np.linalg.pinv(x - x.mean(0), rtol=1e-9) @ y)


def test_restarts_are_shared_out_among_fits(fit_many):
    xs, ys, _ = zip(*(teacher_sample(seed) for seed in range(6)), strict=True)
    fits = fit_many(erm.ReLUNet(3, 4, 1, bias=False), losses.squared, (Each(xs), Each(ys)))
    assert fits.train_risk.max() < 1e-6
    assert fits.converged.all()


def test_one_diverging_fit_spoils_no_other(fit, fit_many, line):
    def sgd(lr):
        return solvers.FirstOrder(torch.optim.SGD, lr, epochs=400, momentum=0.5)

    model = erm.Affine(4)
    with pytest.warns(erm.ConvergenceWarning, match=r"1 of 3 fits \(1\) ended DIVERGED"):
        fits = fit_many(model, losses.squared, line, solver=sgd(Each([0.1, 50, 1e-4])))
    assert fits.status == [Status.OPTIMAL, Status.DIVERGED, Status.BUDGET]
    assert fits.steps[0] < 100
    assert fits.params["weight"].isfinite().all()
    close(fits.train_risk[2], fit(model, losses.squared, line, solver=sgd(1e-4)).train_risk)


def test_each_fit_has_its_own_status(fit_many, signs):
    x, y = signs
    with pytest.warns(erm.ConvergenceWarning, match=r"\(1\) ended NO_MINIMISER"):
        fits = fit_many(erm.Affine(4), losses.logistic, (x, Each([y, x[:, 0].sign()])))
    assert fits.converged.tolist() == [True, False]


def test_dropout_masks_and_buffers_are_each_fits_own(fit_many, line):
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Dropout(), nn.Linear(4, 1)).double()
    xs, solver = torch.stack([line[0], line[0], line[0] + 5]), solvers.FirstOrder(epochs=5)
    fits = fit_many(model, losses.squared, (Each(xs), line[1]), solver=solver)
    close(fits.params["0.running_mean"], xs.mean(1))
    assert fits.params["0.num_batches_tracked"].tolist() == [5] * 3
    assert not torch.equal(*fits.params["2.weight"][:2])
    close(fits.train_risk[2], erm.empirical_risk(fits[2].model, losses.squared, (xs[2], line[1])))


def test_seeds_start_afresh(fit, fit_many, line):
    net, solver = erm.ReLUNet(4, 3, 1), solvers.FirstOrder(epochs=2)
    before = fit_many(net, losses.squared, line, seed=Each(range(3)), solver=solver)
    fit(net, losses.squared, line, restarts=1)
    after = fit_many(net, losses.squared, line, seed=Each(range(3)), solver=solver)
    close(after.train_risk, before.train_risk, 0, 0)
    assert len(after.train_risk.unique()) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled_steps_are_one_graph_and_give_the_same_answer(fit_many, monkeypatch):
    # A break in the graph would make a compiled step slower than an eager one.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, fullgraph=True))
    data = Each(torch.randn(4, 32, 3)), Each(torch.randn(4, 32))
    net, solver = erm.ReLUNet(3, 4, 1), solvers.FirstOrder(epochs=10)
    eager, compiled = (
        fit_many(net, losses.squared, data, solver=solver, compile=c) for c in (None, True)
    )
    close(compiled.train_risk, eager.train_risk, 1e-5)


def test_wide_fits_after_the_threads_were_set(fit, fit_many):
    """That call makes MKL's batched LU fail on matrices of this size."""
    torch.set_num_threads(torch.get_num_threads())
    model, data = erm.Affine(600), (torch.randn(200, 600), torch.randn(200))
    both = fit_many(model, losses.squared, data, penalty=penalties.L2(Each([1.0, 0.1])))
    alone = fit(model, losses.squared, data, penalty=penalties.L2(0.1))
    close(both.objective[1], alone.objective, 1e-6)


def test_slightly_wide_fits_of_which_one_is_ill_conditioned(fit_many):
    x, y = 1e3 * torch.randn(20, 25, dtype=torch.float64), torch.randn(20) > 0
    penalty = penalties.L2(Each([1e5, 1e-6]))
    # Columns of zeros change no objective, and make the design plainly wide.
    slightly, plainly = (
        fit_many(erm.Affine(own.shape[1]).double(), losses.logistic, (own, y), penalty=penalty)
        for own in (x, torch.nn.functional.pad(x, (0, 50)))
    )
    close(slightly.objective, plainly.objective, 1e-6, 0)


X, Y = torch.zeros(3, 10, 4), torch.zeros(3, 10)
BAD = {
    "x has 3, y has 2": {"data": (Each(X), Each(Y[:2]))},
    "y has 3.*the penalty's strength has 2": {"penalty": penalties.L2(Each([1, 2]))},
    "y has 3.*lr has 1": {"solver": solvers.FirstOrder(lr=Each([0.1]))},
    "x of fit 2 has NaN in row 7, column 1": {
        "data": (Each(X.index_put(tuple(torch.tensor([2, 7, 1])), torch.tensor(torch.nan))), Y[0])
    },
    "y of fit 1 has 9 rows, but x has 10": {"data": (X[0], Each([Y[0], Y[0, 1:]]))},
    "weights of fit 0 are all zero": {"weights": Each(Y)},
    "is a constraint; pass it as constraint=": {"penalty": penalties.L2Ball(1)},
    "Newton needs a problem with no constraint.*ProximalGradient": {
        "solver": solvers.Newton(),
        "penalty": penalties.L1(1),
    },
    "FrankWolfe needs a bounded": {"solver": solvers.FrankWolfe(), "constraint": penalties.Box(0)},
    "Box has bounds for 2 coefficients, but there are 4": {"constraint": penalties.Box([0, 0])},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(fit_many, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_many(erm.Affine(4), losses.squared, **{"data": (Each(X), Each(Y))} | BAD[message])


def test_fit_points_to_fit_many(fit):
    with pytest.raises(TypeError, match="use fit_many"):
        fit(erm.Affine(4), losses.squared, (X[0], Each(Y)))
