import sys

import pytest

import torch_erm as erm
from torch_erm.data.archive import ArchiveError, read_archive, write_archive


@pytest.fixture
def changed(tmp_path, line):
    """Loads a valid container whose content has these entries replaced."""
    path = tmp_path / "result.safetensors"
    erm.fit(erm.Affine(4), erm.losses.squared, line).save(path)
    tensors, content, _ = read_archive(path, "result", 1)

    def load_with(version=1, model=None, **entries):
        write_archive(path, "result", version, tensors, content | entries)
        return erm.load(path, model)

    return load_with


def layer(name, **arguments):
    return {"class": name, "arguments": arguments}


def test_a_newer_version_asks_for_an_upgrade(changed):
    with pytest.raises(ArchiveError, match=r"version 2, newer.*upgrade"):
        changed(version=2)


def test_unknown_entries_are_ignored(changed):
    assert changed(added_later=1).converged


def test_a_named_class_is_never_imported(changed):
    with pytest.raises(ArchiveError, match=r"this\.s, which this release does not know"):
        changed(architecture=layer("this.s"))
    assert "this" not in sys.modules
    assert changed(architecture=layer("this.s"), model=erm.Affine(4)).converged


FEATURES = layer("erm.PolynomialFeatures", in_features=10, degree=7)
SIZES = {"in_features": 10**6, "out_features": 10**6, "bias": True}


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        (layer("erm.Affine", **SIZES), "shape"),
        (layer("nn.Linear", **SIZES), "shape"),
        (layer("nn.Linear", **SIZES, device="cpu"), "does not take"),
        (layer("nn.Linear", **SIZES | {"bias": "yes"}), "must be a number"),
        (layer("erm.Polynomial", **SIZES, degree=1), "far larger"),
        (layer("erm.ReLUNet", widths=[1] * 10_000, bias=True), "far larger"),
        (layer("erm.RBFMachine", **SIZES, centre_count=10**6, width=10**6, gamma=1), "lacks"),
        (layer("erm.RandomFourierMachine", **SIZES, width=10**6, gamma=1), "lacks"),
        ({"class": "nn.Sequential", "layers": [[str(i), FEATURES] for i in range(9)]}, "larger"),
    ],
)
def test_a_small_file_cannot_ask_for_a_huge_module(changed, architecture, reason):
    with pytest.raises(ArchiveError, match=reason):
        changed(architecture=architecture)


@pytest.mark.parametrize(
    "entries",
    [
        {"status": "FINE"},
        {"history": []},
        {"history": [{"step": 1}]},
        {"loss_name": "absent"},
        {"weights": None},
        {"inputs": 3},
        {"labels": {"classes": ["a" * 10**4] + [""] * 10**4, "dtype": "str", "signed": False}},
        {"call": {"loss": {"name": "huber", "arguments": {"delta": -1}}, "given": []}},
    ],
)
def test_invalid_content_names_the_file(changed, entries):
    with pytest.raises(ArchiveError, match=r"result\.safetensors is not a valid result file"):
        changed(**entries)
