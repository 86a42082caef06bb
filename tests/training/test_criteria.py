"""Torch's own criteria, used as people use them."""

import pytest
import torch
from torch import nn
from torch.distributions import Distribution, Normal

import torch_erm as erm
from tests.helpers import close
from torch_erm import Status, losses, penalties


@pytest.mark.parametrize("ignored", [False, True])
def test_a_label_at_each_position(fit, ignored):
    x, y = torch.randn(30, 2, 5).double(), torch.randint(3, (30, 5))
    if ignored:
        y[:, -1] = -100
    model = nn.Conv1d(2, 3, 1).double()
    metrics = [] if ignored else [losses.zero_one]
    result = fit(model, nn.CrossEntropyLoss(), (x, y), metrics=metrics)
    scores = model(x)
    assert result.converged
    close(result.train_risk, nn.functional.cross_entropy(scores, y, reduction="sum") / 30)
    if metrics:
        close(result.train_metrics["zero_one"], int((scores.argmax(1) != y).sum()) / 30)


def test_log_softmax_with_nll_equals_cross_entropy(fit, line):
    x, y = line[0], torch.randint(3, (120,))
    model = nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1)).double()
    expected = fit(erm.Affine(4, 3), losses.cross_entropy, (x, y)).objective
    close(fit(model, nn.NLLLoss(), (x, y)).objective, expected, 1e-8)


def test_multi_margin_loss_is_minimised(fit, line):
    x, y, criterion = line[0], line[0][:, :3].argmax(1), nn.MultiMarginLoss()
    model = erm.Affine(4, 3)
    result = fit(model, criterion, (x, y), penalty=penalties.L2(0.1), max_steps=100)
    close(result.train_risk, criterion(model(x), y))
    assert result.objective < 0.5 * criterion(torch.zeros(120, 3), y)


def test_a_likelihood_from_torch_distributions(fit, line):
    def likelihood(outputs, y):
        return -Normal(outputs[:, 0], outputs[:, 1].exp()).log_prob(y)

    x, y = line
    checked = Distribution._validate_args
    result = fit(erm.Affine(1, 2), likelihood, (0 * x[:, 0], 100 * y))
    assert result.status is Status.STATIONARY
    mean, log_spread = result.model.bias
    close([mean.item(), log_spread.exp().item()], [100 * y.mean(), 100 * y.std(False)], 1e-4)
    assert Distribution._validate_args == checked
