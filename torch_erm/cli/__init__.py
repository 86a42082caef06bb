"""The command line: tables in, risks and reports out. Parsing its arguments needs no torch."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from torch_erm.cli.arguments import build_parser
from torch_erm.cli.terminal import complain, in_options
from torch_erm.status import DivergenceError

_BAD_INPUT = (ValueError, TypeError, OSError, ImportError, DivergenceError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments, output = build_parser().parse_args(argv), sys.stdout
    if argv is None:
        # Tracing torch's many objects, as it loads and again at exit, takes a third of a short run.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(errors="backslashreplace")
    try:
        command = importlib.import_module(f"torch_erm.cli.commands.{arguments.command}")
        # Whatever a user's own module prints must not mix with JSON or CSV.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain("warning", in_options(str(message)))
            pieces = command.run(arguments)
        output.writelines(pieces)
        output.flush()
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
    except Exception as error:
        if arguments.traceback:
            raise
        complain("error", _reason(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _reason(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, _BAD_INPUT):
        return in_options(str(error))
    return f"{type(error).__name__}: {error} (--traceback shows where)"
