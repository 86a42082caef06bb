"""Each refusal is one line, with nothing on standard output and no file written."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pytest

import torch_erm as erm
from torch_erm.cli.files import write_text

NOISE = np.random.default_rng(0).bytes(3000)
FILES = {
    "empty.csv": (b"", "it is empty"),
    "blank.csv": (b"\n \n\n", "it is empty"),
    "header.csv": (b"x,y\n", "no rows of data"),
    "long.csv": (b"x,y\n1,2\n3,4,5\n6,7\n", "row 3 has 3 cells, but the header has 2"),
    "short.csv": (b"x,y\n1,2\n3\n6,7\n", "row 3 has 1 cell"),
    "word.csv": (b"x,y\n1,2\n3,4\nfive,6\n7,9\n", "row 4, column 'x' has 'five'"),
    "target.csv": (b"x,y\n1,2\n3,4\n5,six\n7,9\n", "row 4, column 'y' has 'six'"),
    "twice.csv": (b"x,x,y\n1,2,3\n4,5,6\n", "2 columns are named 'x'"),
    "constant.csv": (b"x,y\n1,2\n3,2\n", "only one value"),
    "latin.csv": ("x,y\nZürich,1\n".encode("cp1252"), "--encoding"),
    "noise.csv": (NOISE, "binary"),
    "zeros.csv": (bytes(3000), "binary"),
    "noise.parquet": (NOISE, "not a readable Parquet"),
    "noise.xlsx": (NOISE, "not a readable xlsx"),
    "cut.csv.gz": (gzip.compress(b"x,y\n1,2\n" * 99)[:-12], "Truncated"),
    "bad.svm": (b"1 1:2 2:3\n0 1:x\n", "not a valid LIBSVM"),
    "wide.csv": (b"y" + b",x" * 10_000 + b"\n1" + b",1" * 10_000, "the limit is 10,000"),
    "categories.csv": (
        b"x,y\n" + "".join(f"c{i % 1500},{i}\n" for i in range(4500)).encode(),
        "categories; the limit is 1,000",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_bad_files(cli, name):
    content, reason = FILES[name]
    Path(name).write_bytes(content)
    message = cli.refusal(f"fit {name} --target y --save m --report r.html --json")
    assert name in message
    assert reason in message


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("fit absent.csv --target price", "no such file"),
        ("fit houses.csv", "pass --target"),
        ("fit houses.csv --target prize", "did you mean 'price'?"),
        ("curve houses.csv --target price --drop twon", "did you mean 'town'?"),
        ("fit houses.csv --target price --features price", "is the target"),
        ("fit houses.csv --target price --loss sqared", "did you mean 'squared'?"),
        ("fit houses.csv --target town --loss hinge", "separates two"),
        ("fit houses.csv --target price --model forest", "write affine"),
        ("fit houses.csv --target price --model absent:Net", "No module named 'absent'"),
        ("fit houses.csv --target price --model poly:99", "too many"),
        ("fit houses.csv --target price --model relu:99999,99999", "the limit"),
        ("fit houses.csv --target price --test-size 20", "below 1"),
        ("fit houses.csv --target price --split town", "must be train or test"),
        ("fit houses.csv --target price --weights area", "row 5, column 'area'"),
        ("fit houses.csv --target price --report houses.csv", "also reads or writes"),
        ("fit houses.csv --target price --save houses.csv/m", "not a writable folder"),
        ("fit houses.csv --target price --test-size 0 --report r.html", "needs test rows"),
        ("compare houses.csv --target price --folds 99", "--folds 99"),
        ("predict absent houses.csv -o out.csv", "absent"),
        ("predict houses.csv houses.csv -o out.csv", "not a torch_erm result"),
    ],
)
def test_bad_options(cli, houses, line, reason):
    assert reason in cli.refusal(line)


def test_a_failed_prediction_keeps_the_earlier_output(cli, houses):
    cli("fit houses.csv --target price --save m")
    cli("predict m houses.csv -o out.csv")
    houses.rename(columns={"rooms": "room"}).to_csv("houses.csv", index=False)
    assert "did you mean 'room'?" in cli.refusal("predict m houses.csv -o out.csv")


def test_a_model_from_python_has_no_recipe(cli, houses, line):
    erm.fit(erm.Affine(4), erm.losses.squared, line).save("m")
    assert "no recipe" in cli.refusal("predict m houses.csv")


def test_a_missing_extra_is_named(cli, houses, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "torch_erm[plots]" in cli.refusal("fit houses.csv --target price --report r.html")


def test_an_interrupted_file_never_appears(tmp_path):
    def pieces():
        yield "half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_text(tmp_path / "out.csv", pieces())
    assert not list(tmp_path.iterdir())


def test_a_name_steers_neither_the_folder_nor_the_terminal(cli, houses):
    name = "../../up\x1b[2J"
    houses.rename(columns={"price": name}).to_csv("houses.csv", index=False)
    assert "../../up\\x1b[2J" in cli("fit houses.csv --target", name)
    assert list(Path("runs").iterdir()) == [Path("runs/houses-up-2J-affine")]
