"""Modules, losses and data as they occur in practice."""

import copy
import functools

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import torch_erm as erm
from tests.helpers import close, weights_of
from tests.problem.test_structure import Wrapped
from torch_erm import Status, losses, penalties, solvers


def tanh_net(width=4, outputs=1):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, outputs))


def reused():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(4, 1))


@pytest.mark.parametrize(
    "build",
    [
        reused,
        lambda: Wrapped(lambda x, net: checkpoint(net, x, use_reentrant=False), tanh_net()),
        lambda: prune.l1_unstructured(nn.Linear(4, 1), "weight", 1),
        lambda: Wrapped(lambda x, rnn: rnn(x[..., None])[0][:, -1], nn.GRU(1, 1, batch_first=True)),
    ],
)
def test_training_equals_a_plain_loop(fit, fit_many, line, build):
    x, y = (part.float() for part in line)
    model, solver = build(), solvers.FirstOrder(torch.optim.SGD, 0.05, epochs=10)
    fits = fit_many(model, losses.squared, (x, erm.Each([y, y])), solver=solver)
    start, plain = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(10):
        plain.zero_grad()
        (model(x)[:, 0] - y).square().mean().backward()
        plain.step()
    expected = weights_of(model)
    model.load_state_dict(start)
    close(weights_of(fit(model, losses.squared, (x, y), solver=solver).model), expected, 1e-4, 1e-6)
    close(weights_of(fits[1].model), expected, 1e-4, 1e-6)


def test_large_targets_do_not_pass_for_stationary(fit, line):
    result = fit(tanh_net(600), losses.squared, (line[0], 1e4 * line[1] + 1e5), max_steps=30)
    assert result.train_risk < (1e4 * line[1]).var() / 2


@pytest.mark.parametrize("seed", range(4))
def test_a_dropped_restart_never_wins(fit, signs, seed):
    options = {"penalty": penalties.L2(0.01), "seed": seed, "restarts": 8, "max_steps": 300}
    result = fit(erm.ReLUNet(4, 2, 1), losses.hinge, signs, **options)
    assert result.status in (Status.STATIONARY, Status.BUDGET)


def test_a_loss_without_a_lower_bound_leaves_finite_weights(fit, line):
    model = erm.Affine(4)
    with pytest.raises(erm.DivergenceError, match="bounded below"):
        fit(model, lambda p, y: -p * y, tuple(part.float() for part in line))
    assert model.weight.isfinite().all()


def test_a_module_that_works_in_place_leaves_the_data_alone(fit, line):
    x, y = line
    before, model = x.clone(), Wrapped(lambda x, head: head(x.div_(2)), nn.Linear(4, 1)).double()
    result = fit(model, losses.squared, line, test=line)
    close(erm.empirical_risk(model, losses.squared, line), result.train_risk)
    close(result.predict(x), fit(erm.Affine(4), losses.squared, (before, y)).predict(before))
    assert torch.equal(x, before)


def test_hooks_and_fixed_dtypes_are_respected(fit, line):
    expected, hooked = fit(erm.Affine(4), losses.squared, line).train_risk, nn.Linear(4, 1)
    hooked.register_forward_pre_hook(lambda _, args: 2 * args[0])
    for model in (hooked, Wrapped(lambda x, head: head(x.float()), nn.Linear(4, 1))):
        close(fit(model, losses.squared, line).train_risk, expected, 1e-6)


def test_unfreezing_and_refitting_changes_no_earlier_result(fit, line):
    model = tanh_net().double()
    model[0].requires_grad_(False)
    first = fit(model, losses.squared, line)
    fit(model.requires_grad_(), losses.squared, line, max_steps=5)
    close(erm.empirical_risk(first.model, losses.squared, line), first.train_risk)


def test_a_frozen_backbone_in_eval_mode_keeps_its_statistics(fit, line):
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 1)).eval()
    assert fit(model, losses.squared, line).solver == "LeastSquares"
    assert not model[0].running_mean.any()


def test_binary_criteria_and_their_metrics_see_zero_and_one(fit, signs):
    x, labels = signs[0], ["b" if sign > 0 else "a" for sign in signs[1]]

    def brier(prediction, target):
        return (prediction.sigmoid() - target) ** 2

    for criterion in (nn.BCEWithLogitsLoss(), nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0))):
        model = erm.Affine(4)
        result = fit(model, criterion, (x, labels), metrics=[brier, losses.zero_one])
        close(result.train_metrics["brier"], brier(model(x)[:, 0], (signs[1] + 1) / 2).mean())
        close(result.train_metrics["zero_one"], (result.predict(x) != labels).mean())


def test_probabilities_on_separable_classes_have_no_minimiser(fit, line):
    x, model = line[0], nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    with pytest.warns(erm.ConvergenceWarning, match="no minimiser"):
        fit(model, nn.BCELoss(), (x, x[:, 0] > 0))


def test_a_loss_with_float32_tensors_of_its_own(fit, signs):
    x, y, weight = signs[0], (signs[1] > 0).long(), torch.tensor([1.0, 3.0])
    loss = functools.partial(nn.functional.cross_entropy, weight=weight)
    found = fit(erm.Affine(4, 2), loss, (x, y), tol=1e-3)
    expected = fit(erm.Affine(4, 2), losses.cross_entropy, (x, y), weights=weight[y])
    close(found.model.weight.diff(dim=0), expected.model.weight.diff(dim=0), 0, 1e-2)


def test_target_columns_are_matched_by_name(fit, line):
    y = pd.DataFrame({"a": line[1], "b": -line[1]})
    result = fit(erm.Affine(4, 2), losses.squared, (line[0], y), test=(line[0], y[["b", "a"]]))
    close(result.gap, 0)


def test_autocast_and_inference_tensors_change_nothing(fit, line):
    x, y = (part.float() for part in line)
    expected = fit(erm.Affine(4), losses.squared, (x, y)).train_risk
    with torch.inference_mode():
        x = x.clone()
    with torch.autocast("cpu"):
        close(fit(erm.Affine(4), losses.squared, (x, y)).train_risk, expected)


def test_all_zero_targets(fit, line):
    assert fit(erm.ReLUNet(4, 2, 1), losses.squared, (line[0], 0 * line[1])).train_risk < 1e-12


def test_standardize_held_in_eval_mode_keeps_its_statistics(fit, line):
    x, y = line
    model = nn.Sequential(erm.Standardize(4), erm.Affine(4))
    fit(model, losses.squared, (x, y))
    model.train()[0].eval()
    fit(model, losses.squared, (x + 5, y))
    close(model[0].mean, x.mean(0), 1e-6)


def test_an_index_outside_an_embedding_is_named(fit):
    x = torch.arange(200) % 5
    x[150] = 7
    with pytest.raises(ValueError, match="indices run from 0 to 7"):
        fit(nn.Embedding(5, 1), losses.squared, (x, torch.randn(200)))
