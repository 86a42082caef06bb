import csv
import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import close

FIT = "fit houses.csv --target price --split part"
OWN = """
from torch import nn
print("imported")

class Net(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 2), nn.Tanh(), nn.Linear(2, outputs))

class Twin(Net):
    pass

class Broken(Net):
    def forward(self, x):
        return self.absent(x)
"""


@pytest.fixture
def own(cli):
    Path("own_models.py").write_text(OWN)
    yield
    sys.modules.pop("own_models", None)


def test_columns_are_matched_by_name(cli, houses):
    fitted = cli.json(FIT)
    new = houses[45:][["town", "id", "rooms", "area"]].rename(columns=str.upper)
    new.to_csv("new.csv", sep=";", decimal=",", index=False)
    assert cli("predict", fitted["log_dir"], "new.csv", "-o", "out.csv", "--keep", "id") == ""
    found = pd.read_csv("out.csv")
    assert found.ID.tolist() == new.ID.tolist()
    close(np.mean((found.prediction - houses.price[45:].to_numpy()) ** 2), fitted["test_risk"])


@pytest.mark.parametrize("features", ["rooms", "rooms,area,town"])
def test_empty_and_unseen_cells_take_the_training_means(cli, houses, features):
    cli(FIT, "--features", features, "--save", "m")
    Path("new.csv").write_text("id,area,rooms,town\n1,,,Rome\n")
    # A least-squares fit passes through the means.
    close(cli.json("predict m new.csv")["predictions"], [houses.price[:45].mean()])
    assert ("no training row has" in cli.errors) == ("town" in features)


@pytest.mark.parametrize("target", ["town", "part"])
def test_labels_and_probabilities(cli, houses, target):
    houses.dropna().to_csv("a.csv", index=False)
    fitted = cli.json(f"fit a.csv --target {target} --l2 0.1 --test-size 0 --save m")
    found = pd.read_csv(io.StringIO(cli(f"predict m a.csv --probabilities --keep {target}")))
    chances = [row[f"p({row[target]})"] for _, row in found.iterrows()]
    close(-np.log(chances).mean(), fitted["train_risk"])
    close((found.prediction != found[target]).mean(), fitted["train_metrics"]["zero_one"])


def test_a_spreadsheet_runs_nothing_from_the_output(cli):
    labels, notes = ["=1+1", "@SUM(A1)"], ["-2+3", "+A1", "\t=A1", "a\r=A1", "-2.5", 'a,"=b']
    frame = pd.DataFrame({"x": range(12), "=note": notes * 2, "y": labels * 6})
    frame.to_parquet("a.parquet")
    cli("fit a.parquet --target y --features x --save m")
    heading, *rows = csv.reader(io.StringIO(cli("predict m a.parquet --keep =note"), newline=""))
    assert heading == ["'=note", "prediction"]
    assert [row[0] for row in rows[:6]] == ["'-2+3", "'+A1", "'\t=A1", "a\n=A1", "-2.5", 'a,"=b']
    assert {row[1] for row in rows} == {"'=1+1", "'@SUM(A1)"}
    assert set(cli.json("predict m a.parquet")["predictions"]) == set(labels)


def test_own_code_is_imported_only_if_named_again(cli, houses, own):
    fit = "fit houses.csv --target rooms --loss squared --test-size 0 --max-steps 5 --save m"
    fitted = cli.json(fit, "--model", "own_models:Net")
    assert cli.errors == "imported\n"
    del sys.modules["own_models"]
    assert "name it again with --model" in cli.refusal("predict m houses.csv")
    assert "not 'own_models:Twin'" in cli.refusal("predict m houses.csv --model own_models:Twin")
    assert "own_models" not in sys.modules
    found = cli.json("predict m houses.csv --model own_models:Net")["predictions"]
    close(np.mean((found - houses.rooms) ** 2), fitted["train_risk"], 1e-5)


def test_a_fault_in_own_code_is_one_line_unless_asked_for(cli, houses, own):
    cli(FIT, "--model", "own_models:Net", "--max-steps", 1)
    assert "AttributeError" in cli.refusal(FIT, "--model", "own_models:Broken")
    with pytest.raises(AttributeError, match="absent"):
        cli(FIT, "--model", "own_models:Broken", "--traceback")


def test_a_stored_recipe_of_version_1(cli, tmp_path):
    """It was fitted to price = 1 + 2 area + 10 (town is b), with as many rows of each town."""
    stored = Path(__file__).parents[1] / "training/saving/files/command-line-v1.safetensors"
    (tmp_path / "new.csv").write_text("town,area\na,10\nb,0\n,1\n")
    assert cli.json("predict", stored, "new.csv")["predictions"] == pytest.approx([21, 11, 8])
