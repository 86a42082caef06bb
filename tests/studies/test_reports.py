import pytest
import torch
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_erm as erm
from tests.helpers import close
from torch_erm import Each, Status, data, losses, penalties, solvers

LINE = data.LinearGaussian([1.0])
ROWS = LINE.sample(30, torch.Generator().manual_seed(0))
GIVEN = erm.Affine(1, bias=False), losses.squared
GRID, BALL = penalties.L2(Each([0.0, 0.1, 1.0])), penalties.L2Ball(3)
STUDIES = {
    "n": lambda **k: erm.learning_curve(*GIVEN, LINE, [20, 10], 3, **k),
    "fold": lambda **k: erm.cross_validate(*GIVEN, ROWS, 3, **k),
    "setting": lambda **k: erm.cross_validate(*GIVEN, ROWS, 3, penalty=GRID, **k),
    "fold nested": lambda **k: erm.cross_validate(*GIVEN, ROWS, 3, penalty=GRID, inner=2, **k),
    "model": lambda **k: erm.compare({r"$\bad$": GIVEN[0], "b": GIVEN[0]}, GIVEN[1], ROWS, 3, **k),
    "repeat parts": lambda **k: erm.bias_variance(*GIVEN, LINE, 10, 3, **k),
    "repeat excess": lambda **k: erm.excess_risk(*GIVEN, LINE, 10, 3, reference_size=99, **k),
    "repeat deviation": lambda **k: erm.uniform_deviation(
        *GIVEN, LINE, 10, 3, constraint=BALL, starts=1, **k
    ),
}


def scalars(folder, tag):
    return [(e.step, e.value) for e in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.parametrize("name", STUDIES)
def test_frame_log_and_plot_show_the_same_risks(name, tmp_path, device):
    study, axis = STUDIES[name](log_dir=tmp_path, device=device), name.split()[0]
    frame = study.to_frame()
    close(frame.test_risk, study.test_risk.flatten())
    close(frame.gap, frame.test_risk - frame.train_risk)
    means = frame.groupby(axis, sort=axis == "n")[["train_risk", "test_risk"]].mean()
    for part in ("train", "test"):
        logged = scalars(study.log_dir / part, f"risk_by_{axis}/squared")
        close([value for _, value in logged], means[f"{part}_risk"], 1e-6)
    ax = study.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    assert ax.has_data()
    assert ax.get_title() in repr(study)


@pytest.mark.parametrize("name", [name for name in STUDIES if "deviation" not in name])
def test_diverged_fits_are_counted_and_shown(name):
    with pytest.warns(erm.ConvergenceWarning, match="fits ended DIVERGED") as caught:
        study = STUDIES[name](solver=solvers.FirstOrder(torch.optim.SGD, lr=1e30, epochs=20))
    assert len(caught) == 1
    assert not study.converged.any()
    assert set(study.to_frame().status) == {"DIVERGED"}
    assert f"{study.unconverged} DIVERGED" in repr(study)
    assert "did not converge" in study.plot(Figure().subplots()).get_title()


def test_separable_subsets_are_counted_and_not_dropped(learning_curve, tmp_path):
    source = data.GaussianClasses([0.5, 0.0, 0.0])
    with pytest.warns(erm.ConvergenceWarning, match="5 of the study's 10 fits ended NO_MINIMISER"):
        curve = learning_curve(
            erm.Affine(3), losses.logistic, source, [4, 100], 5, log_dir=tmp_path
        )
    assert curve.status == [[Status.NO_MINIMISER] * 5, [Status.OPTIMAL] * 5]
    close(curve.estimates[0].value, curve.test_risk[0].mean())
    assert "unconverged" in repr(curve)
    assert scalars(tmp_path / "train", "unconverged_by_n") == [(4, 5), (100, 0)]
    ax = curve.plot(Figure().subplots())
    assert [len(line.get_xdata()) for line in ax.lines if line.get_marker() == "x"] == [5]
    with pytest.raises(ValueError, match="one of metrics="):
        curve.plot(ax, metric="zero_one")


def test_a_budget_that_was_asked_for_is_shown_without_a_warning(signs):
    study = erm.cross_validate(erm.Affine(4), losses.logistic, signs, 3, max_steps=1)
    assert study.status_counts == {Status.BUDGET: 3}
    assert "3 BUDGET; all count in the means" in repr(study)
