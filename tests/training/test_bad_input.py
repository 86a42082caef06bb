"""Bad input raises before training, names its cause, and leaves the module as it was."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torch_erm as erm
from torch_erm import losses, penalties, solvers

X = np.random.default_rng(0).normal(size=(20, 3))
Y = np.arange(20) % 2


def spoiled(values, index, value):
    values = values.astype(object if isinstance(value, str | None) else float)
    values[index] = value
    return values


def frame(values):
    return pd.DataFrame(values, columns=["age", "height", "mass"])


CASES = {
    "x has NaN in row 4, column 2": {"data": (spoiled(X, (4, 2), np.nan), Y)},
    r"x has NaN in row 4, column 1 \('height'\)": {"data": (frame(spoiled(X, (4, 1), np.nan)), Y)},
    r"'tall' in row 2, column 1 \('height'\)": {"data": (frame(spoiled(X, (2, 1), "tall")), Y)},
    "x has a masked value in row 0": {"data": (np.ma.masked_array(X, X[0, 0] == X), Y)},
    "y has an infinite value in row 7": {"data": (X, spoiled(Y, 7, np.inf))},
    "y has a missing or odd label, None, in row 3": {"data": (X, spoiled(Y, 3, None))},
    "test x has an infinite value in row 0, column 0": {"test": (spoiled(X, (0, 0), np.inf), Y)},
    "x has no rows": {"data": (X[:0], Y[:0])},
    "test x has no rows": {"test": (X[:0], Y[:0])},
    "y has 19 rows, but x has 20": {"data": (X, Y[1:])},
    "x has rows of unequal length": {"data": ([[1, 2, 3], [1, 2]], [0, 1])},
    r"data must be a pair \(x, y\)": {"data": X},
    "in_features=3, but its input has 2": {"data": (X[:, :2], Y)},
    r"test x has rows of shape \(2,\)": {"test": (X[:, :2], Y)},
    "y has only one class": {"data": (X, 0 * Y)},
    "y has 3 classes.*cross_entropy": {"data": (X, np.arange(20) % 3)},
    "test y has the label 5.0 in row 6, unseen in training": {"test": (X, spoiled(Y, 6, 5))},
    "test y has the label '0' in row 0": {"test": (X, Y.astype(str))},
    "cross_entropy needs one score per class": {"loss": losses.cross_entropy},
    r"do not match targets of shape \(n, 3\)": {"loss": losses.squared, "data": (X, X)},
    "poisson loss needs counts.*y has -1 in row 1": {"loss": losses.poisson, "data": (X, -Y)},
    "surrogate.*logistic": {"loss": losses.zero_one},
    "weights has a negative value, -1, in row 1": {"weights": -Y},
    "weights are all zero": {"weights": 0 * Y},
    "weights has 2 rows": {"weights": [1, 2]},
    "weights has NaN in row 0": {"weights": spoiled(Y, 0, np.nan)},
    "test_weights needs test=": {"test_weights": Y},
    "classes must list each label once": {"classes": [0, 0]},
    "penalty must be": {"penalty": 0.1},
    "on= names 'wieght'": {"penalty": penalties.L2(1, on="wieght")},
    "metrics must be a list": {"metrics": losses.zero_one},
    "solver must be": {"solver": "adam"},
    "LeastSquares needs losses.squared.*Newton": {"solver": solvers.LeastSquares()},
    "Newton needs a smooth loss.*InteriorPoint": {"solver": solvers.Newton(), "loss": losses.hinge},
    "unexpected keyword argument 'momentun'": {"solver": solvers.FirstOrder(momentun=0.9)},
    "restarts must be at least 1": {"restarts": 0},
    "max_steps must be an integer": {"max_steps": 1.5},
    "tol must not be negative": {"tol": -1},
    "init must be": {"init": "random"},
    "device='cuda:99' is not available": {"device": "cuda:99"},
    "log_dir=.* cannot be written to": {"log_dir": __file__},
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input(fit, message):
    model = nn.Sequential(erm.Standardize(3), erm.Affine(3))
    state = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, **{"loss": losses.logistic, "data": (X, Y)} | CASES[message])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


class Scale(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(value))

    def forward(self, x):
        return self.factor.sqrt() * x[:, 0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (erm.Affine, {}, "pass an instance"),
        (nn.ReLU(), {}, "no trainable parameters"),
        (nn.LazyLinear(1), {}, "lazy"),
        (Scale(1.0), {"init": "fresh"}, r"cannot redraw \['factor'\].*init="),
        (Scale(torch.nan), {}, "parameter 'factor' has NaN"),
        (nn.Sequential(nn.Dropout(), nn.Linear(3, 1)), {"solver": solvers.LBFGS()}, "dropout"),
        (erm.ReLUNet(3, 2, 1), {"solver": solvers.Newton()}, "linear in its parameters"),
    ],
)
def test_bad_models(fit, model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, losses.squared, (X, Y), **options)


def test_values_beyond_the_modules_dtype(fit):
    with pytest.raises(ValueError, match=r"float32.*infinite value in row 9, column 1"):
        fit(erm.ReLUNet(3, 2, 1), losses.squared, (spoiled(X, (9, 1), 1e60), Y))


def test_a_start_outside_the_models_domain(fit):
    with pytest.raises(erm.DivergenceError, match="starting weights"):
        fit(Scale(-1.0), losses.squared, (X, Y))


def test_a_negative_strength():
    with pytest.raises(ValueError, match="strength of L2 must not be negative"):
        penalties.L2(-1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"restarts": 10**9}, "at most 100,000"),
        ({"seed": 2**64}, r"below 2\*\*63"),
        ({"patience": None}, "patience must be an integer"),
        ({"penalty": erm.Each([penalties.L2(1.0)])}, "put it inside"),
    ],
)
def test_settings_out_of_range(fit_many, line, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_many(erm.Affine(4), losses.squared, line, **keywords)
