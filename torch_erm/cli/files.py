"""Where output goes. A file appears whole or not at all."""

import os
import re
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

MODEL_FILE = "model.safetensors"


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, what cannot be written or would replace a file in use."""
    taken = [path.resolve() for path in inputs if path is not None]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"cannot write {path}: this command also reads or writes that file")
        if path.exists() and not path.is_file():
            raise ValueError(f"cannot write {path}: it is not a regular file")
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write {path}: {folder} is not a writable folder")
        taken.append(path.resolve())


def write_text(path: Path, pieces: Iterable[str]) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".torch_erm-", path.parent) as folder:
        partial = Path(folder, "output")
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.writelines(pieces)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)


def run_folder(arguments: Namespace, *parts: str) -> Path | None:
    """The folder for the logs. Its name holds only letters and digits of the user's text."""
    if arguments.no_log or arguments.log_dir is not None:
        return arguments.log_dir
    words = (re.sub(r"[^A-Za-z0-9_]+", "-", part)[:40] for part in (arguments.table.stem, *parts))
    return Path("runs", "-".join(filter(None, (word.strip("-") for word in words))))
