"""Files that earlier releases wrote. Add to them, but never rewrite one."""

from pathlib import Path

import pytest

from torch_erm import Status, losses
from torch_erm.training.saving import load
from torch_erm.training.saving.result_file import VERSION

FILES = Path(__file__).with_name("files")
ROWS = [[1.0, 2.0], [-1.0, 0.5]]


def test_every_version_has_a_file():
    assert all(list(FILES.glob(f"v{version}-*")) for version in range(1, VERSION + 1))


def test_version_1_classifier():
    result = load(FILES / "v1-classifier.safetensors")
    assert result.scores(ROWS).tolist() == pytest.approx([-6.950125585151005, 1.2877852182158682])
    assert result.predict(ROWS).tolist() == ["cat", "dög"]
    assert (result.status, result.extra) == (Status.OPTIMAL, {"note": [1, None]})
    assert (result.call.loss, repr(result.call.penalty)) == (losses.logistic, "L2(0.01)")
    assert result.history["step"] == list(range(7))
    assert result.train_risk == 0.24252379970476945
    assert result.test_interval.high == 0.7250858976233022


def test_version_1_network():
    result = load(FILES / "v1-network.safetensors")
    assert result.predict(ROWS).tolist() == pytest.approx([-0.16192691199374, -0.16265290657476])
    assert result.model[7].weight is result.model[8].weight
    assert not result.model[0].weight.requires_grad
    assert result.call.loss.delta == 0.5
