"""`torch-erm predict`."""

import csv
import io
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

import torch_erm as erm
from torch_erm.cli import saved
from torch_erm.cli.examples import read
from torch_erm.cli.files import MODEL_FILE, check_outputs, write_text
from torch_erm.cli.models import predicted
from torch_erm.cli.recipe import Recipe
from torch_erm.cli.tables.numbers import is_number
from torch_erm.cli.terminal import as_json, complain

_FORMULA = re.compile(r"\s*[-+=@＋－＝＠]|[\t\r]")
_BLOCK_ROWS = 10_000


def run(arguments: Namespace) -> Iterable[str]:
    path = arguments.saved / MODEL_FILE if arguments.saved.is_dir() else arguments.saved
    check_outputs([arguments.output], [path, arguments.table])
    result, recipe = saved.load(path, arguments.model)
    if arguments.probabilities and recipe.target.loss not in ("logistic", "cross_entropy"):
        raise ValueError(
            f"--probabilities needs the logistic or cross_entropy loss, not {recipe.target.loss}"
        )
    arguments.date_format = arguments.date_format or recipe.date_format
    table = read(arguments.table, arguments, recipe.names, [*recipe.text_names, *arguments.keep])
    kept = [(name, table.spelled(name)) for name in table.find_all(arguments.keep)]
    x = recipe.matrix(table, np.arange(len(table.rows)))
    predictions = _predictions(result, recipe, x)
    chances = _probabilities(result, recipe, x) if arguments.probabilities else {}
    for note in table.notes:
        complain("note", note)
    if arguments.json:
        content = {"predictions": predictions, "probabilities": chances, "kept": dict(kept)}
        pieces: Iterable[str] = as_json({name: part for name, part in content.items() if part})
    else:
        named = [(f"p({label})", values) for label, values in chances.items()]
        pieces = _csv([*kept, ("prediction", predictions), *named])
    if arguments.output is None:
        return pieces
    write_text(arguments.output, pieces)
    return []


def _predictions(result: erm.Result, recipe: Recipe, x: Any) -> list[Any]:
    found, target = predicted(result, recipe, x), recipe.target
    if target.labels is not None:
        return [target.labels[index] for index in found.tolist()]
    if target.kind == "date":
        return (found * 86_400).astype(np.int64).astype("datetime64[s]").astype(str).tolist()
    return found.tolist()


def _probabilities(result: erm.Result, recipe: Recipe, x: Any) -> dict[str, list[float]]:
    scores = result.scores(x)
    if scores.dim() == 1:
        scores = torch.column_stack([torch.zeros_like(scores), scores])
    labels = map(str, recipe.target.labels or ())
    return dict(zip(labels, scores.softmax(1).T.tolist(), strict=True))


def _csv(columns: list[tuple[str, list[Any]]]) -> Iterator[str]:
    yield _lines([[_inert(name) for name, _ in columns]])
    for start in range(0, len(columns[0][1]), _BLOCK_ROWS):
        block = (map(_inert, values[start : start + _BLOCK_ROWS]) for _, values in columns)
        yield _lines(zip(*block, strict=True))


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    # With CRLF as its terminator, the writer quotes cells that hold either character.
    text = io.StringIO(newline=None)
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not is_number(cell):
        return f"'{cell}"
    return cell
