"""One checkpoint for each of the several calls of `fit_many` that a study makes."""

import itertools
import os
from pathlib import Path
from typing import Any


class Checkpoints:
    """Numbered files in a folder. The same study asks for them in the same order."""

    def __init__(self, folder: Any) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {folder!r}")
        self.folder, self.numbers = Path(folder).expanduser(), itertools.count(1)
        if self.folder.is_file():
            raise ValueError(f"a study's checkpoint is a folder, but {self.folder} is a file")

    def next_path(self) -> Path:
        return self.folder / f"fits-{next(self.numbers)}"
