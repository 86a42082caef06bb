"""The commands and their options."""

import argparse
import codecs
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from torch_erm.cli.specs import LOSSES, MODELS, LossSpec, ModelSpec
from torch_erm.cli.terminal import complain

T = TypeVar("T")

_TABLE = "CSV, TSV, whitespace-separated text, Parquet, xlsx or LIBSVM"
_DELIMITERS = {"tab": "\t", r"\t": "\t", "space": " "}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message} (see {self.prog} --help)")
        raise SystemExit(2)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="torch-erm",
        description="Empirical risk minimisation on a table.",
        epilog="example: torch-erm fit houses.csv --target price --report report.html",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add in [
        ("fit", "fit one model, and measure its risk on held-out rows", _fit),
        ("predict", "apply a saved model to a table", _predict),
        ("compare", "cross-validate several models on the same splits", _compare),
        ("curve", "train and test risk against the number of training rows", _curve),
    ]:
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add(command)
        _reading(command)
        command.add_argument("--json", action="store_true", help="print one JSON object only")
        command.add_argument("--traceback", action="store_true", help="show where errors arise")
    return parser


def _fit(command: argparse.ArgumentParser) -> None:
    _problem(command)
    _one_model(command)
    command.add_argument(
        "--save", type=Path, metavar="FILE", help="for the model (default: in the run's folder)"
    )
    command.add_argument("--report", type=Path, metavar="FILE", help="write one HTML page")
    held_out = command.add_argument_group("test rows").add_mutually_exclusive_group()
    held_out.add_argument(
        "--test-size",
        type=_bounded(float, 0, 1),
        default=0.2,
        metavar="SHARE",
        help="the share of rows to hold out at random (default: 0.2; 0 for none)",
    )
    held_out.add_argument("--test", type=Path, metavar="TABLE", help="a second table")
    held_out.add_argument(
        "--split", metavar="COLUMN", help="a column of train and test, 1 and 0, or true and false"
    )


def _predict(command: argparse.ArgumentParser) -> None:
    command.add_argument("saved", type=Path, help="the file that fit saved, or its run's folder")
    command.add_argument("table", type=Path, help=_TABLE)
    command.add_argument(
        "--model", type=_checked(ModelSpec.parse), help="your package.module:Class, as given to fit"
    )
    command.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="a CSV file (default: standard output)"
    )
    command.add_argument("--probabilities", action="store_true", help="add a column per class")
    _columns(command, "--keep", "columns to copy to the output")


def _compare(command: argparse.ArgumentParser) -> None:
    _problem(command)
    command.add_argument(
        "--model",
        "--models",
        dest="models",
        type=_checked(ModelSpec.parse),
        nargs="+",
        action="extend",
        metavar="MODEL",
        help=f"two or more of {', '.join(MODELS)} (default: affine poly:2 relu:4)",
    )
    command.add_argument("--folds", type=_bounded(int, 2), help="(default: 10)")


def _curve(command: argparse.ArgumentParser) -> None:
    _problem(command)
    _one_model(command)
    command.add_argument(
        "--sizes", type=_checked(_sizes), nargs="+", metavar="N", help="numbers of training rows"
    )
    command.add_argument(
        "--repeats", type=_bounded(int, 1), default=10, help="splits per size (default: 10)"
    )
    command.add_argument(
        "--test-size",
        type=_bounded(float, 0, 1),
        default=0.2,
        metavar="SHARE",
        help="the share of rows that each split holds out (default: 0.2)",
    )


def _one_model(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--model",
        type=_checked(ModelSpec.parse),
        default="affine",
        help=f"{', '.join(MODELS)} (default: affine)",
    )


def _problem(command: argparse.ArgumentParser) -> None:
    command.add_argument("table", type=Path, help=_TABLE)
    command.add_argument("--target", metavar="COLUMN", help="the column to predict: name or number")
    command.add_argument(
        "--loss",
        type=_checked(LossSpec.parse),
        help=f"{', '.join(LOSSES)}; huber:DELTA, pinball:QUANTILE (default: follows the target)",
    )
    columns = command.add_argument_group("columns")
    _columns(columns, "--features", "use only these")
    _columns(columns, "--drop", "leave these out")
    _columns(columns, "--text", "read these as categories, whatever they hold")
    columns.add_argument("--weights", metavar="COLUMN", help="one weight per row")
    columns.add_argument("--match-case", action="store_true", help="keep 'a' and 'A' apart")
    training = command.add_argument_group("training")
    for name, meaning in [("--l2", "ridge"), ("--l1", "lasso")]:
        training.add_argument(
            name,
            type=_bounded(float, 0),
            default=0.0,
            metavar="STRENGTH",
            help=f"a {meaning} penalty, on standardised columns",
        )
    training.add_argument("--seed", type=_bounded(int, 0, 2**63), default=0, help="(default: 0)")
    training.add_argument("--restarts", type=_bounded(int, 1), help="the number of starts")
    training.add_argument("--max-steps", type=_bounded(int, 1), help="the budget of iterations")
    training.add_argument("--tol", type=_bounded(float, 0), help="the residual at which to stop")
    training.add_argument("--device", help="such as cuda (default: cpu)")
    logs = training.add_mutually_exclusive_group()
    logs.add_argument(
        "--log-dir", type=Path, metavar="FOLDER", help="for TensorBoard (default: under runs/)"
    )
    logs.add_argument("--no-log", action="store_true", help="make no folder for the run")


def _reading(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("reading", "needed only where a message asks for them")
    group.add_argument("--delimiter", type=_checked(_delimiter), help="a character, tab or space")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="a point or a comma")
    group.add_argument(
        "--encoding", type=_checked(_encoding), default="utf-8", help="(default: utf-8)"
    )
    group.add_argument(
        "--skip", type=_bounded(int, 0), metavar="ROWS", help="how many lie above the table"
    )
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether it begins with names"
    )
    group.add_argument("--sheet", help="a worksheet's name (default: the first that fits)")
    group.add_argument("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    group.add_argument("--transpose", action="store_true", help="each line is a column")


def _columns(group: Any, option: str, meaning: str) -> None:
    group.add_argument(
        option, nargs="+", action="extend", default=[], metavar="COLUMN", help=meaning
    )


def _checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse shows the reason for a refusal only if it comes as its own kind of error."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except (ValueError, LookupError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked


def _bounded(kind: Callable[[str], float], low: int, high: float = math.inf) -> Any:
    def parse(text: str) -> float:
        if not low <= (value := kind(text)) < high:
            limit = f" and below {high}" if high < math.inf else ""
            raise ValueError(f"must be at least {low}{limit}, not {text}")
        return value

    return _checked(parse)


def _sizes(text: str) -> list[int]:
    return [_bounded(int, 1)(size) for size in text.split(",")]


def _delimiter(text: str) -> str:
    text = _DELIMITERS.get(text, text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise ValueError("must be one ASCII character, tab or space")
    return text


def _encoding(text: str) -> str:
    name = codecs.lookup(text).name
    io.TextIOWrapper(io.BytesIO(), name)  # Refuses codecs that give no text, such as hex.
    return "utf-8-sig" if name == "utf-8" else name
