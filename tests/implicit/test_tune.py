import functools

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_erm as erm
from tests.helpers import close, weights_of
from torch_erm import Each, losses, penalties
from torch_erm.implicit.criteria import LeftOut
from torch_erm.training.options import Options
from torch_erm.training.task import prepare

GRID = Each(torch.logspace(-5, 2, 100))


@pytest.fixture
def tune(device):
    return functools.partial(erm.tune, device=device)


@pytest.fixture
def parts():
    """Training and validation rows, of whose 12 features the first 3 matter."""
    x = torch.randn(240, 12, dtype=torch.float64)
    y = x[:, :3].sum(1) + torch.randn(240)
    return (x[:40], y[:40]), (x[40:], y[40:])


@pytest.mark.parametrize(
    ("loss", "kind", "start"),
    [
        (losses.squared, penalties.L2, 1e-7),
        (losses.logistic, penalties.L2, 1e3),
        (losses.squared, penalties.L1, 1e3),
    ],
)
def test_one_strength_matches_a_grid_in_a_fifth_of_the_fits(tune, parts, loss, kind, start):
    train, validation = parts if loss is losses.squared else [(x, y > 0) for x, y in parts]
    model = erm.Affine(12)
    before = weights_of(model)
    tuned = tune(model, loss, train, validation=validation, penalty=kind(start))
    grid = erm.fit_many(model, loss, train, test=validation, penalty=kind(GRID))
    risk = erm.empirical_risk(tuned.model, loss, validation)
    assert risk <= grid.test_risk.min()
    assert len(tuned.path["criterion"]) < 20
    close(tuned.path["criterion"].min(), risk, rtol=1e-6)
    assert tuned.test_risk is None
    assert torch.equal(weights_of(model), before)


def test_folds_are_those_of_cross_validate(tune, parts):
    model = torch.nn.Sequential(erm.Standardize(12), erm.Affine(12))
    data, options = (parts[0][0], parts[0][1] > 0), {"folds": 3, "weights": torch.rand(40) + 0.5}
    tuned = tune(model, losses.logistic, data, penalty=penalties.L2(1.0), steps=5, **options)
    study = erm.cross_validate(model, losses.logistic, data, penalty=tuned.call.penalty, **options)
    close(tuned.path["criterion"].min(), study.estimate.value, rtol=1e-6)


def test_leave_one_out_risk_matches_a_grid(tune, parts):
    model = erm.Affine(12)
    tuned = tune(model, losses.squared, parts[0], folds="loo", penalty=penalties.L2(1.0))
    near = penalties.L2(Each(tuned.strength * torch.tensor([0.1, 0.9, 1.1, 10])))
    others = erm.fit_many(model, losses.squared, parts[0], penalty=near)
    assert erm.leave_one_out(tuned).mean() < min(erm.leave_one_out(own).mean() for own in others)


@pytest.mark.parametrize("rows", [40, 8])
def test_the_leave_one_out_gradient_is_exact_for_ridge(parts, rows):
    model, strengths = erm.Affine(12), (torch.rand(12).double() + 0.1).requires_grad_()
    data = parts[0][0][:rows], parts[0][1][:rows]
    options = Options(data, weights=torch.rand(rows) + 0.5, penalty=penalties.L2(1.0))
    with torch.no_grad():
        task = prepare(model, losses.squared, options, torch.device("cpu"))
    criterion = LeftOut(model, task, options)
    assert torch.autograd.gradcheck(
        lambda s: criterion(penalties.L2(s), True), strengths, fast_mode=True
    )


def test_a_strength_per_feature_finds_the_useful_ones(tune, parts, tmp_path):
    options = {"validation": parts[1], "steps": 20}
    shared = tune(erm.Affine(12), losses.squared, parts[0], penalty=penalties.L2(1.0), **options)
    start = penalties.L2([0.0] + [1.0] * 11)
    tuned = tune(
        erm.Affine(12), losses.squared, parts[0], penalty=start, log_dir=tmp_path, **options
    )
    assert tuned.path["criterion"].min() < 0.95 * shared.path["criterion"].min()
    assert tuned.strength[0] == 0
    assert tuned.strength[3:].median() > 3 * tuned.strength[:3].max()
    events = EventAccumulator(str(tuned.log_dir / "train")).Reload()
    logged = [event.value for event in events.Scalars("tune/validation_criterion")]
    close(logged, tuned.path["criterion"], rtol=1e-6)
    tuned.save(tmp_path / "tuned.erm")
    loaded = erm.load(tmp_path / "tuned.erm")
    close(erm.leave_one_out(loaded, data=parts[0]), erm.leave_one_out(tuned))


def test_test_rows_change_nothing(tune, parts):
    run = functools.partial(tune, erm.Affine(12), losses.squared, parts[0], folds=2, steps=6)
    plain, tested = (run(penalty=penalties.ElasticNet(0.1, 0.1), test=t) for t in (None, parts[1]))
    assert torch.equal(plain.path["strength"], tested.path["strength"])
    close(tested.test_risk, erm.empirical_risk(plain.model, losses.squared, parts[1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": penalties.L2(0.0)}, "not zero"),
        ({"penalty": None}, "needs L2, L1"),
        ({"penalty": penalties.L2(GRID)}, "is an Each"),
        ({"validation": ([1], [1]), "folds": 3}, "not both"),
        ({"folds": 41}, "needs that many rows"),
        ({"step": 3}, "unexpected keyword"),
    ],
)
def test_bad_input(tune, parts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune(erm.Affine(12), losses.squared, parts[0], **{"penalty": penalties.L2(1.0)} | options)
