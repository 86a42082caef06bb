import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_erm as erm
from tests.helpers import close
from torch_erm import Status, losses


def test_a_function_sees_flat_predictions_and_targets(fit, line):
    x, y = line
    expected = fit(erm.Affine(4), losses.squared, line)
    for target in (y, y[:, None]):
        result = fit(erm.Affine(4), lambda p, t: (p - t) ** 2, (x, target))
        close(result.model.weight, expected.model.weight, 1e-7)
        assert result.status is Status.STATIONARY


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.MSELoss(reduction="sum"), functional.mse_loss])
def test_mean_squared_error_gets_the_direct_solver(fit, line, loss):
    result = fit(erm.Affine(4), loss, line)
    assert result.solver == "LeastSquares"
    close(result.train_risk, (result.predict(line[0]).cpu() - line[1]).square().mean())


@pytest.mark.parametrize(
    ("criterion", "outputs", "targets"),
    [
        (nn.SmoothL1Loss(beta=0.5), 1, lambda y: y),
        (functional.smooth_l1_loss, 1, lambda y: y),
        (nn.BCEWithLogitsLoss(), 1, lambda y: (y > 3).double()),
        (nn.BCEWithLogitsLoss(), 1, lambda y: (y - 3).sigmoid()),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)), 1, lambda y: (y > 3).double()),
        (nn.CrossEntropyLoss(label_smoothing=0.1), 3, lambda y: y.round().long() % 3),
        (nn.CrossEntropyLoss(), 3, lambda y: torch.stack([y, 0 * y, -y], 1).softmax(1)),
    ],
)
def test_a_criterion_is_minimised_as_torch_computes_it(fit, line, criterion, outputs, targets):
    model, (x, y) = nn.Linear(4, outputs), line
    result = fit(model, criterion, (x, targets(y)))
    value = criterion(model(x).squeeze(1), targets(y))
    close(result.train_risk, value, 1e-7)
    assert torch.autograd.grad(value, model.weight)[0].abs().max() < 1e-6
    assert getattr(criterion, "reduction", "mean") == "mean"


def test_several_outputs_may_describe_one_target(fit, line):
    def gaussian(prediction, target):
        mean, log_sigma = prediction.unbind(1)
        return log_sigma + ((target - mean) / log_sigma.exp()) ** 2 / 2

    x, y = line
    model = erm.Affine(1, 2)
    fit(model, gaussian, (torch.zeros_like(x[:, :1]), y))
    close(model.bias, [y.mean(), y.std(correction=0).log()], 1e-6)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda p, t: ((p - t) ** 2).mean(), ValueError, "one value per example"),
        (lambda p, t: (p[:, None] - t) ** 2, ValueError, "broadcast"),
        (lambda p, t: (p > t).double(), ValueError, "not differentiable"),
        (losses.huber, TypeError, r"pass huber\(...\)"),
        (nn.MSELoss, TypeError, r"pass MSELoss\(...\)"),
        ("squared", TypeError, "losses.squared"),
    ],
)
def test_a_faulty_loss_is_named(fit, line, loss, error, message):
    with pytest.raises(error, match=message):
        fit(erm.Affine(4), loss, line)
