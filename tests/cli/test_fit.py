import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.linear_model import Lasso, LinearRegression, PoissonRegressor, Ridge
from sklearn.preprocessing import StandardScaler

from tests.helpers import close
from torch_erm.cli import saved
from torch_erm.cli.arguments import build_parser
from torch_erm.cli.examples import load_examples

ROOT = Path(__file__).resolve().parents[2]
FIT = "fit houses.csv --target price --split part"


def encoded(frame, train):
    """Indicators and numbers, with the means of the `train` rows in empty cells."""
    towns = pd.get_dummies(frame.town).astype(float).mask(frame.town.isna())
    x = pd.concat([frame[["area", "rooms"]], towns], axis=1)
    return x.fillna(x[train].mean()).to_numpy()


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torch_erm", "fit", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--target" in done.stdout
    assert "torch_erm.cli" in imported
    assert not imported & {"torch", "numpy", "pyarrow"}


@pytest.mark.parametrize(
    ("options", "peer"),
    [("", LinearRegression()), ("--l2 0.2", Ridge(0.1 * 45)), ("--l1 4", Lasso(2, tol=1e-12))],
)
def test_risks_agree_with_scikit_learn(cli, houses, device, options, peer):
    train = (houses.part == "train").to_numpy()
    x = encoded(houses, train)
    x, y = StandardScaler().fit(x[train]).transform(x), houses.price.to_numpy()
    errors = (peer.fit(x[train], y[train]).predict(x) - y) ** 2
    found = cli.json(f"{FIT} {options} --device {device}")
    risks = [errors[train].mean(), errors[~train].mean()]
    close(
        [found["train_risk"], found["test_risk"], found["gap"]], [*risks, np.diff(risks)[0]], 1e-5
    )
    assert found["status"] == "OPTIMAL"
    assert found["gap_interval"]["low"] < found["gap"] < found["gap_interval"]["high"]
    weights = np.array(list(found["coefficients"].values()))
    close(weights[0] + encoded(houses, train) @ weights[1:], peer.predict(x), 1e-5)


def test_weights_are_repeated_rows(cli, houses):
    options = "--target price --test-size 0 --features area town --no-log"
    houses.loc[houses.index.repeat(houses.rooms)].to_csv("repeated.csv", index=False)
    weighted = cli.json(f"fit houses.csv --weights rooms {options}")
    close(weighted["train_risk"], cli.json(f"fit repeated.csv {options}")["train_risk"])


def test_poisson_predictions_are_rates(cli, houses):
    cli("fit houses.csv --target rooms --features price --loss poisson --test-size 0 --save m")
    x = houses[["price"]] / 100
    peer = PoissonRegressor(alpha=0, tol=1e-10).fit(x, houses.rooms)
    close(cli.json("predict m houses.csv")["predictions"], peer.predict(x), 1e-5)


def test_it_says_what_it_used_and_logs(cli, houses):
    houses.assign(name=[f"house {i}" for i in houses.id], floors=1).to_csv("houses.csv")
    lines = [" ".join(line.split()) for line in cli(FIT).splitlines()]
    assert {
        "houses.csv: 45 training and 15 test rows",
        "used area (number; 3 empty cells set to the training mean)",
        "left out column1 (an unnamed index)",
        "left out id (an identifier)",
        "left out name (an identifier or free text: 60 values in 60 rows)",
        "left out floors (constant in the training rows)",
    } <= set(lines)
    assert any(line.startswith("gap") and "95% interval" in line for line in lines)
    assert list(Path("runs/houses-price-affine/test").glob("*tfevents*"))


def test_the_split_is_seeded(cli, houses):
    fit = "fit houses.csv --target price --no-log --seed"
    first, again, other = (cli.json(fit, seed) for seed in (1, 1, 2))
    assert first == again
    assert first["test_risk"] != other["test_risk"]
    assert (first["train_rows"], first["test_rows"]) == (48, 12)


@pytest.mark.parametrize("split", ["--split part", "--seed 3"])
def test_test_rows_reach_neither_recipe_nor_weights(cli, houses, split):
    fit = f"fit houses.csv --target price --features area town --l2 0.1 --no-log {split} --save"
    cli(fit, "before")
    test_prices = held_out_targets(fit)
    held = houses.price.isin(test_prices)
    houses.loc[held, ["area", "town", "price"]] = [1e6, "Rome", -1.0]
    houses.to_csv("houses.csv", index=False)
    notes = cli.json(fit, "after")["notes"]
    assert f"no training row has in {held.sum()} rows" in notes[0]
    assert saved.load(Path("before"), None)[1] == saved.load(Path("after"), None)[1]
    np.testing.assert_equal(load_file("before"), load_file("after"))


def held_out_targets(line):
    arguments = build_parser().parse_args([*line.split(), "unused"])
    return load_examples(arguments).test.y


def test_a_second_table_is_matched_by_name(cli, houses):
    houses[:45].to_csv("train.csv", index=False)
    houses.iloc[45:, ::-1].to_parquet("test.parquet")
    found = cli.json("fit train.csv --target price --test test.parquet")
    close(found["test_risk"], cli.json(FIT)["test_risk"])


def test_each_fold_imputes_from_its_own_rows(cli, houses):
    errors, y = [], houses.price.to_numpy()
    for row in houses.index:
        train = houses.index != row
        x = encoded(houses, train)
        errors.append(LinearRegression().fit(x[train], y[train]).predict(x[[row]])[0] - y[row])
    found = cli.json(
        "compare houses.csv --target price --drop part --folds 60 --model poly:0 affine"
    )
    close(found["test_risk"][1], np.mean(np.square(errors)), 1e-7)
    assert found["best"] == "affine"
    assert found["above_best"][0]["low"] > 0


def test_curve(cli, houses):
    found = cli.json("curve houses.csv --target price --drop part --sizes 8,40 --repeats 20")
    assert found["sizes"] == [8, 40]
    assert found["status"] == ["OPTIMAL"] * 2
    assert found["gap"][0] > found["gap"][1]
    close(found["gap"], np.subtract(found["test_risk"], found["train_risk"]))


@pytest.mark.parametrize(
    ("values", "options", "loss", "classes"),
    [
        (["no", "yes", "Yes "], "", "logistic", ["no", "yes"]),
        ([-1, 1], "", "logistic", [-1, 1]),
        ([1, 2, 3], "", "cross_entropy", [1, 2, 3]),
        ([1, 2, 3], "--loss absolute", "absolute", None),
        ([3, 5, 8], "", "squared", None),
        ([3, 5, 8], "--loss cross-entropy", "cross_entropy", [3, 5, 8]),
    ],
)
def test_the_loss_follows_the_target(cli, houses, values, options, loss, classes):
    houses.assign(y=np.resize(values, 60)).to_csv("a.csv", index=False)
    found = cli.json(f"fit a.csv --target y --features area --no-log {options}")
    assert (found["loss"], found["classes"]) == (loss, classes)


@pytest.mark.parametrize("model", ["poly:2", "relu:2"])
def test_richer_models_fit_what_a_line_cannot(cli, model):
    x = np.linspace(-1, 1, 30)
    y = x**2 if model == "poly:2" else abs(x)
    pd.DataFrame({"x": x, "y": y}).to_csv("a.csv", index=False)
    assert cli.json("fit a.csv --target y --no-log --model", model)["test_risk"] < 1e-8


@pytest.mark.filterwarnings("default::torch_erm.ConvergenceWarning")
def test_a_warning_is_one_line_beside_the_json(cli):
    Path("a.csv").write_text("x,y\n" + "".join(f"{x},{x > 9}\n" for x in range(20)))
    assert cli.json("fit a.csv --target y")["status"] == "NO_MINIMISER"
    (warning,) = cli.errors.splitlines()
    assert "--l2" in warning
