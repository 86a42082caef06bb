import numpy as np
import pytest
import torch
from torch import nn

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import Each, losses, penalties, solvers

RIDGE = {"penalty": penalties.L2(0.05)}


def standardised():
    return nn.Sequential(erm.Standardize(4), erm.Affine(4))


def noisy_net():
    return nn.Sequential(
        nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(0.2), nn.Linear(5, 1)
    )


CASES = {
    "least squares": (lambda: erm.Affine(4), losses.squared, {}),
    "lasso": (lambda: erm.Affine(4), losses.squared, {"penalty": penalties.L1(0.05)}),
    "leave-one-out": (lambda: erm.Affine(4), losses.logistic, RIDGE | {"folds": "loo"}),
    "Standardize": (standardised, losses.logistic, RIDGE),
    "Polynomial": (lambda: erm.Polynomial(4, 2), losses.squared, RIDGE),
    "d > n": (lambda: erm.Polynomial(4, 5), losses.squared, {}),
    "fixed features, d > n": (
        lambda: nn.Sequential(erm.PolynomialFeatures(4, 5), nn.Linear(125, 1)),
        losses.squared,
        {},
    ),
    "nested": (standardised, losses.squared, {"penalty": penalties.L2(Each([0.1, 1])), "inner": 2}),
    "ReLUNet": (lambda: erm.ReLUNet(4, 3, 1), losses.squared, {"max_steps": 3, "restarts": 2}),
    "BatchNorm": (
        noisy_net,
        losses.squared,
        {"solver": solvers.FirstOrder(torch.optim.SGD, lr=0.05, epochs=3)},
    ),
}


@pytest.mark.parametrize("scale", [30, 1e12])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::torch_erm.ConvergenceWarning")
def test_a_fits_test_rows_do_not_change_its_parameters(case, scale, cross_validate, signs):
    (x, y), (make, loss, keywords) = signs, CASES[case]
    model, keywords = make().double(), {"folds": np.arange(120) % 3} | keywords
    before = cross_validate(model, loss, signs, **keywords)
    rows = before.splits[0][1]
    x[rows], y[rows] = scale * (x[rows] + 1), -y[rows]
    after = cross_validate(model, loss, (x, y), **keywords)
    assert before.params
    assert after.test_risk[0] != before.test_risk[0]
    for name, values in before.params.items():
        close(after.params[name][0], values[0], 1e-6, 1e-6)


def test_a_pilot_fit_leaves_nothing_in_a_column_that_only_test_rows_use(cross_validate, signs):
    x, y = signs
    x[2:, 3], x[:2, 3], y[:2] = 0, torch.tensor([1.0, 5.0]), torch.tensor([-1.0, 1.0])
    study = cross_validate(erm.Affine(4), losses.logistic, (x, y), np.arange(120) // 2)
    weights = study.params["weight"][:, 0, 3]
    assert abs(weights[0]) < 1e-9 < weights[1:].abs().min()


def test_a_net_that_memorised_random_labels_is_at_chance(cross_validate, learning_curve):
    rows = torch.randn(200, 20), torch.randint(2, (200,))
    net = nn.Sequential(nn.Linear(20, 40), nn.ReLU(), nn.Linear(40, 1))
    adam = solvers.FirstOrder(torch.optim.Adam, lr=0.03, epochs=60)
    keywords = {"solver": adam, "metrics": [losses.zero_one]}
    assert erm.fit(net, losses.logistic, rows, **keywords).train_metrics["zero_one"] == 0
    trained = weights_of(net)
    for study in (
        cross_validate(net, losses.logistic, rows, 4, **keywords),
        learning_curve(net, losses.logistic, rows, [100], 2, 100, **keywords),
    ):
        assert study.train_metrics["zero_one"].max() < 0.02
        assert 0.4 < study.test_metrics["zero_one"].mean() < 0.6
    assert torch.equal(weights_of(net), trained)


def test_each_fold_has_its_own_statistics_and_is_measured_in_eval_mode(cross_validate, line):
    (x, y), model = line, noisy_net().double()
    study = cross_validate(model, losses.squared, line, 2, max_steps=4)
    assert not torch.equal(*study.params["1.running_mean"])
    for fold in range(2):
        params = {name: values[fold].cpu() for name, values in study.params.items()}
        errors = (torch.func.functional_call(model.eval(), params, x)[:, 0] - y) ** 2
        risks = [errors[rows].mean().item() for rows in study.splits[fold]]
        close([study.train_risk[fold].item(), study.test_risk[fold].item()], risks)
