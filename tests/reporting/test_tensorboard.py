import io

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch import nn

import torch_erm as erm
from tests.helpers import close, teacher_sample
from torch_erm import losses, penalties, solvers


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def curve(folder, tag):
    return [event.value for event in events(folder).Scalars(tag)]


def test_train_and_test_share_tags(fit, signs, tmp_path):
    x, y = signs
    options = {"metrics": [losses.zero_one], "penalty": penalties.L2(0.25), "log_dir": tmp_path}
    result = fit(erm.Affine(4), losses.logistic, (x[:60], y[:60]), test=(x[60:], y[60:]), **options)
    assert result.log_dir == tmp_path
    assert {file.parent for file in tmp_path.rglob("*tfevents*")} == {
        tmp_path / "train",
        tmp_path / "test",
    }
    for run, tag, column in [
        ("train", "risk/logistic", "train_risk"),
        ("test", "risk/logistic", "test_risk"),
        ("train", "risk/zero_one", "train_zero_one"),
        ("test", "risk/zero_one", "test_zero_one"),
        ("test", "gap/logistic", "gap"),
        ("train", "solver/objective", "objective"),
        ("train", "solver/residual", "residual"),
    ]:
        close(curve(tmp_path / run, tag), result.history[column], 1e-6)
    content = events(tmp_path / "train").PluginTagToContent("hparams")[
        metadata.SESSION_START_INFO_TAG
    ]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (settings["solver"].string_value, settings["strength"].number_value) == ("Newton", 0.25)


def test_curves_follow_the_winning_restart(fit, tmp_path):
    data = teacher_sample(0, noise=0.1)[:2]
    result = fit(erm.ReLUNet(3, 4, 1), losses.squared, data, test=data, log_dir=tmp_path)
    train = curve(tmp_path / "train", "risk/squared")
    close(train, curve(tmp_path / "test", "risk/squared"), 1e-4)
    close(train[-1], result.train_risk, 1e-6)
    assert np.diff(train).max() < 1e-6


def test_a_used_folder_is_left_alone(fit, line, tmp_path):
    def log(path):
        return fit(erm.Affine(4), losses.squared, line, log_dir=path).log_dir

    files = sorted(log(tmp_path / "a").rglob("*"))
    assert [log(tmp_path / "a").name for _ in range(2)] == ["a-2", "a-3"]
    assert sorted((tmp_path / "a").rglob("*")) == files
    assert log(tmp_path) == tmp_path / "run-1"


def test_bad_input_makes_no_folder(fit, line, tmp_path):
    with pytest.raises(ValueError, match="rows"):
        fit(erm.Affine(4), losses.squared, (line[0], line[1][1:]), log_dir=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize(
    ("loss", "outputs"), [(losses.squared, 1), (losses.hinge, 1), (losses.cross_entropy, 3)]
)
def test_low_dimensional_fits_are_drawn(fit, tmp_path, dimensions, loss, outputs):
    x = torch.randn(50, dimensions)
    y = torch.bucketize(x[:, 0].clone(), torch.tensor([0.0, 0.8][: 1 + (outputs > 1)]))
    model = erm.Affine(dimensions, outputs)
    fit(model, loss, (x, y), test=(x + 0.1, y), penalty=penalties.L2(0.01), log_dir=tmp_path)
    encoded = events(tmp_path / "train").Images("fit")[0].encoded_image_string
    pixels = np.array(Image.open(io.BytesIO(encoded))).astype(int)
    assert (pixels[..., 2] - pixels[..., 0] > 100).sum() > 200
    if dimensions == 2:
        left, right = pixels[30:255, 60].mean(0), pixels[30:255, 380].mean(0)
        assert left[2] - left[0] > right[2] - right[0] + 10


def test_an_interruption_leaves_readable_logs(fit, line, tmp_path):
    calls = []

    def squared(prediction, target):
        calls.append(None)
        if len(calls) == 50:
            raise KeyboardInterrupt
        return (prediction - target) ** 2

    with pytest.raises(KeyboardInterrupt):
        fit(nn.Linear(4, 1), squared, line, solver=solvers.FirstOrder(), log_dir=tmp_path)
    risks = curve(tmp_path / "train", "risk/squared")
    assert len(risks) > 10
    assert risks[-1] < risks[0]


def test_a_sweep_is_logged_against_its_axis(fit, line, tmp_path):
    results = {d: fit(erm.Polynomial(4, d), losses.squared, line, test=line) for d in (2, 0)}
    folder = erm.log_sweep(tmp_path, results, axis="degree")
    found = events(folder / "test").Scalars("risk_by_degree/squared")
    assert [event.step for event in found] == [0, 2]
    close([event.value for event in found], [results[0].test_risk, results[2].test_risk], 1e-6)
