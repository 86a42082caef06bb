"""A fitted model in a file, together with its recipe."""

from pathlib import Path

import torch_erm as erm
from torch_erm.cli.models import build_model
from torch_erm.cli.names import quoted
from torch_erm.cli.recipe import Recipe
from torch_erm.cli.specs import LossSpec, ModelSpec
from torch_erm.data.archive import read_archive
from torch_erm.training.saving import result_file


def save(path: Path, result: erm.Result, spec: ModelSpec, recipe: Recipe) -> None:
    result.save(path, extra={"model": spec.text, "recipe": recipe.to_json()})


def load(path: Path, given: ModelSpec | None) -> tuple[erm.Result, Recipe]:
    """Only a class that the user names again is imported, never one that the file names."""
    content = read_archive(path, result_file.KIND, result_file.VERSION).content
    try:
        spec = ModelSpec.parse(content["extra"]["model"])
        recipe = Recipe.from_json(content["extra"]["recipe"])
        LossSpec.parse(recipe.target.loss)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} has no recipe for a table; predict needs a file that torch-erm fit saved"
        ) from error
    if given is None and spec.family == "own":
        raise ValueError(
            f"{path} holds weights for {quoted(spec.text)}. If you trust that code, name it again "
            "with --model"
        )
    # Weights of the right shapes may belong to another class. A class may have moved, though.
    if given is not None and _class_of(given) != _class_of(spec):
        raise ValueError(f"{path} holds the model {quoted(spec.text)}, not {quoted(given.text)}")
    return result_file.load(path, model=build_model(given or spec, recipe)), recipe


def _class_of(spec: ModelSpec) -> tuple[str, str]:
    return spec.family, spec.text.rpartition(":")[2]
