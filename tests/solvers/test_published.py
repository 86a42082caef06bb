"""Certified and textbook results, with default settings."""

import numpy as np
import pytest
from torch import nn

import torch_erm as erm
from tests import reference
from tests.helpers import array, close
from torch_erm import Status, losses


@pytest.mark.parametrize(("name", "degree"), reference.NIST_LINEAR.items())
def test_nist_linear(fit, name, degree):
    x, y, header = reference.nist("nist", name)
    if degree:
        result = fit(erm.Polynomial(1, degree), losses.squared, (x, y))
        found = array(result.model.coefficients())[::-1]
    else:
        result = fit(erm.Affine(x.shape[1], bias=name == "Longley"), losses.squared, (x, y))
        found = np.concatenate([array(p).ravel() for p in result.model.parameters()][::-1])
    assert result.status is Status.OPTIMAL
    assert reference.correct_digits(found, header[:, 0]) >= 7.5


@pytest.mark.parametrize("name", ["Pontius", "Wampler1", "Wampler4", "Wampler5"])
def test_nist_linear_on_raw_powers(fit, name):
    (x, y, header), degree = reference.nist("nist", name), reference.NIST_LINEAR[name]
    model = nn.Sequential(erm.PolynomialFeatures(1, degree), nn.Linear(degree, 1))
    fit(model, losses.squared, (x, y))
    found = [model[1].bias.item(), *model[1].weight[0].tolist()]
    assert reference.correct_digits(found, header[:, 0]) >= 7.5


@pytest.mark.parametrize("name", reference.NIST_FORMULAS)
@pytest.mark.parametrize("start", [0, 1])
def test_nist_nonlinear(fit, name, start):
    x, y, header = reference.nist("nist_nonlinear", name)
    model = reference.Formula(reference.NIST_FORMULAS[name], header[:, start])
    assert fit(model, losses.squared, (x, y)).status is Status.STATIONARY
    assert reference.correct_digits(array(model.b), header[:, 2]) >= 6


def test_prostate(fit):
    table = reference.table("prostate.data", sep="\t", index_col=0)
    train, test = (
        (part.iloc[:, :8], part.lpsa) for part in (table[table.train == v] for v in (1, 0))
    )
    result = fit(erm.Affine(8), losses.squared, train, test=test)
    close([result.train_risk, result.test_risk], [0.439200, 0.521274], 0, 5e-7)


def test_south_african_heart(fit):
    table = reference.table("SAheart.data")
    table["famhist"] = table.famhist == "Present"
    x = table[["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]]
    model = fit(erm.Affine(7), losses.logistic, (x, table.chd)).model
    close(model.bias, [-4.12960], 0, 5e-6)
    close(
        model.weight[0], [0.00576, 0.07953, 0.18478, 0.93919, -0.03454, 0.00061, 0.04254], 0, 5e-6
    )


def test_vowel(fit):
    train, test = (reference.table(f"vowel.{part}") for part in ("train", "test"))
    result = fit(
        erm.Affine(10, 11),
        losses.cross_entropy,
        (train.iloc[:, 2:], train.y),
        test=(test.iloc[:, 2:], test.y),
        metrics=[losses.zero_one],
    )
    close(result.train_risk, 0.641096, 0, 5e-7)
    close(
        [result.train_metrics["zero_one"], result.test_metrics["zero_one"]], [118 / 528, 237 / 462]
    )
    assert (array(result.predict(test.iloc[:, 2:])) != test.y).sum() == 237


def test_curve_fitting(fit):
    x, t = np.loadtxt(reference.path("tables/curvefitting.txt"))
    model = fit(erm.Polynomial(1, 3), losses.squared, (x, t)).model
    close(model.coefficients(), [17.37, -25.43, 7.99, 0.31], 0, 5e-3)
