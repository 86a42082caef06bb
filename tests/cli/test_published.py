"""Public tables, as they are distributed, against the answers in the books."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers import close

TABLES = Path(__file__).resolve().parents[3] / "shared/data/tables"

pytestmark = pytest.mark.skipif(not TABLES.is_dir(), reason=f"{TABLES} is absent")


def test_prostate(cli):
    """The Elements of Statistical Learning, Table 3.3."""
    found = cli.json("fit --target lpsa --split train", TABLES / "prostate.data")
    close([found["train_risk"], found["test_risk"]], [0.439200, 0.521274], 0, 1e-6)


def test_heart_disease(cli):
    """Table 4.2 of the same book."""
    found = cli.json(
        "fit --drop adiposity typea --target chd --test-size 0", TABLES / "SAheart.data"
    )
    book = [-4.12960, 0.00576, 0.07953, 0.18478, -0.03454, 0.00061, 0.04254, 0.93919]
    close(list(found["coefficients"].values()), book, 0, 1e-5)


def test_vowels(cli):
    """Table 4.1 of the same book."""
    found = cli.json("fit --target y", TABLES / "vowel.train", "--test", TABLES / "vowel.test")
    rates = [found[f"{part}_metrics"]["zero_one"] for part in ("train", "test")]
    close(rates, [118 / 528, 237 / 462])


def test_curve_fitting(cli):
    """Pattern Recognition and Machine Learning, Table 1.1."""
    table = TABLES / "curvefitting.txt"
    assert "--transpose" in cli.refusal("fit --target 2", table)
    cli("fit --target 2 --transpose --model poly:3 --test-size 0 --save m", table)
    found = cli.json("predict --transpose m", table)["predictions"]
    close(np.polyfit(np.loadtxt(table)[0], found, 3), [17.37, -25.43, 7.99, 0.31], 0, 0.005)


@pytest.mark.parametrize(
    ("name", "target", "rows", "columns", "loss"),
    [
        ("spambase.data", "last", 4601, 57, "logistic"),
        ("winequality-red.csv", "quality", 1599, 11, "squared"),
        ("penguins.csv", "species", 344, 7, "cross_entropy"),
    ],
)
def test_the_others_load_whole(cli, name, target, rows, columns, loss):
    found = cli.json("fit --l2 0.01 --no-log --target", target, TABLES / name)
    assert found["train_rows"] + found["test_rows"] == rows
    assert (len(found["used"]), found["loss"], found["status"]) == (columns, loss, "OPTIMAL")
