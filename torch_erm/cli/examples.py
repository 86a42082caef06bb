"""From the files and options of a command to training rows, test rows and their recipe."""

import dataclasses
import importlib
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_erm.cli.cores import on_all_cores
from torch_erm.cli.features import Decision, decide
from torch_erm.cli.names import listed, quoted
from torch_erm.cli.recipe import Recipe
from torch_erm.cli.splits import marked_split, random_split
from torch_erm.cli.tables import Reading, Table, read_table
from torch_erm.cli.tables.arrow import pa
from torch_erm.cli.tables.reading import MOST_CELLS, MOST_COLUMNS
from torch_erm.cli.target import Target, choose_target
from torch_erm.cli.terminal import counted

_LARGE_FILE_BYTES = 2**25


@dataclass(frozen=True)
class Part:
    x: NDArray[np.float64]
    y: NDArray[Any]
    weights: NDArray[np.float64] | None
    rows: NDArray[np.int64]
    """Each row's number in its file."""

    @property
    def pair(self) -> tuple[Any, Any]:
        return self.x, self.y

    def at_most(self, count: int, seed: int) -> "Part":
        """A random sample of the rows, if there are more."""
        if len(self.y) <= count:
            return self
        some = np.random.default_rng(seed).choice(len(self.y), count, replace=False)
        weights = None if self.weights is None else self.weights[some]
        return Part(self.x[some], self.y[some], weights, self.rows[some])


@dataclass(frozen=True)
class Examples:
    recipe: Recipe
    train: Part
    """For a study, which makes its own splits, all rows."""
    test: Part | None
    source: str
    target_remark: str
    used: dict[str, str]
    left_out: dict[str, str]
    notes: list[str]


def read(path: Path, arguments: Namespace, expected: Any, text: Any) -> Table:
    names = (field.name for field in dataclasses.fields(Reading))
    options = {name: getattr(arguments, name) for name in names if name not in ("expected", "text")}
    reading = Reading(**options, expected=tuple(filter(None, expected)), text=tuple(text))
    if not path.is_file() or path.stat().st_size < _LARGE_FILE_BYTES:
        return read_table(path, reading)
    # Arrow parses outside the interpreter, which can import torch meanwhile.
    with ThreadPoolExecutor(1) as pool:
        table = pool.submit(read_table, path, reading)
        importlib.import_module("torch_erm.api")
        return table.result()


def load_examples(arguments: Namespace) -> Examples:
    examples = _examples(arguments)
    pa.default_memory_pool().release_unused()
    return examples


def _examples(arguments: Namespace) -> Examples:
    split = getattr(arguments, "split", None)
    table = read(arguments.table, arguments, [arguments.target], arguments.text)
    _check_orientation(table, arguments.transpose)
    text, name = table.find_all(arguments.text), _target_name(table, arguments.target)
    target, remark = choose_target(table, name, arguments.loss, name in text, arguments.match_case)
    y, rows = _labelled(table, target)
    roles = dict.fromkeys(table.find_all(arguments.drop), "named in --drop")
    weights = arguments.weights and table.find(arguments.weights)
    if weights:
        roles[weights] = "the weights"
    train, test = rows, rows[:0]
    if split is not None:
        roles[table.find(split)] = "marks the test rows"
        train, test = marked_split(table, table.find(split), rows)
    elif arguments.command == "fit" and arguments.test is None and arguments.test_size:
        classes = None if target.labels is None else y[rows]
        train, test = random_split(rows, classes, arguments.test_size, arguments.seed)
    if name in roles:
        raise ValueError(f"{quoted(name)} is the target, so it cannot also be {roles[name]}")
    decisions = _select(table, train, name, text, roles, arguments)
    features = [own.feature for own in decisions.values() if own.feature]
    features.sort(key=lambda feature: feature.kind == "text")
    encodes = any(own.needs_encoding for own in decisions.values())
    scales = bool(arguments.l1 or arguments.l2)
    recipe = Recipe(target, features, encodes, scales, arguments.date_format)
    _check_width(recipe, len(rows))

    held_out = _part(table, recipe, y, test, weights) if len(test) else None
    notes = table.notes
    if getattr(arguments, "test", None) is not None:
        other = read(arguments.test, arguments, recipe.names, recipe.text_names)
        held_out = _part(other, recipe, *_labelled(other, target), weights)
        notes += [f"{other.source}: {note}" for note in other.notes]
    training = _part(table, recipe, y, train, weights)
    used = {name: own.remark for name, own in decisions.items() if own.feature}
    left_out = {name: own.remark for name, own in decisions.items() if not own.feature}
    return Examples(recipe, training, held_out, table.source, remark, used, left_out, notes)


def _check_orientation(table: Table, transposed: bool) -> None:
    rows, columns = len(table.rows), len(table.names)
    if not transposed and not any(table.headings) and rows <= 3 and columns > 2 * rows:
        raise ValueError(
            f"{table.source}: it has only {counted(rows, 'row')} of {columns:,} values. If each "
            "line holds one column, pass --transpose"
        )


def _target_name(table: Table, given: str | None) -> str:
    if given is not None:
        return table.find(given)
    if table.sparse:
        return table.names[0]
    raise ValueError(f"pass --target with the column to predict; there are {listed(table.names)}")


def _labelled(table: Table, target: Target) -> tuple[NDArray[Any], NDArray[np.intp]]:
    y, rows = target.read(table)
    if not len(rows):
        raise ValueError(f"{table.source}: the target {quoted(target.name)} is empty")
    if lacking := len(y) - len(rows):
        table.notes.append(f"left out {counted(lacking, 'row')} with no target")
    return y, rows


def _select(
    table: Table,
    train: NDArray[np.intp],
    target: str,
    text: list[str],
    roles: dict[str, str],
    arguments: Namespace,
) -> dict[str, Decision]:
    wanted = set(table.find_all(arguments.features))
    if target in wanted:
        raise ValueError(f"{quoted(target)} is the target, so it cannot also be in --features")

    def decision(name: str) -> Decision:
        if name in roles or (wanted and name not in wanted):
            return Decision(roles.get(name, "not in --features"))
        return decide(table, name, train, name in text, name in wanted, arguments.match_case)

    names = [name for name in table.names if name != target]
    decisions = dict(zip(names, on_all_cores(decision, names), strict=True))
    if not any(own.feature for own in decisions.values()):
        reasons = [f"{quoted(name)} is {own.remark}" for name, own in decisions.items()][:3]
        hint = "; ".join(reasons) or "check --delimiter"
        raise ValueError(f"{table.source}: no column is left to predict from ({hint})")
    return decisions


def _check_width(recipe: Recipe, rows: int) -> None:
    width = len(recipe.inputs)
    if width > MOST_COLUMNS or width * rows > MOST_CELLS:
        widest = max(recipe.features, key=lambda feature: len(feature.categories))
        raise ValueError(
            f"the encoded table would have {rows:,} rows of {width:,} columns; the limits are "
            f"{MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells. Use --drop on columns with many "
            f"categories, such as {quoted(widest.name)}"
        )


def _part(
    table: Table, recipe: Recipe, y: NDArray[Any], rows: NDArray[np.intp], weights: str | None
) -> Part:
    shares = table.numbers(weights)[rows] if weights else None
    if weights and shares is not None and not (shares >= 0).all():
        where = table.place(weights, rows[(shares >= 0).argmin()])
        raise ValueError(f"{where} is empty or negative, so it is no weight")
    return Part(recipe.matrix(table, rows), y[rows], shares, table.rows[rows])
