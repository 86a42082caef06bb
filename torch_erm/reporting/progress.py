"""A one-line progress bar on standard error."""

import sys
import time
from typing import Self

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.2
_WIDTH = 12


class ProgressBar:
    """Unless `forced`, it appears only when a fit is slow and a person is watching."""

    def __init__(self, forced: bool) -> None:
        self.began = time.monotonic()
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.next_time = self.began + (0 if forced else _DELAY_SECONDS if watched else float("inf"))
        self.length = 0

    def due(self) -> bool:
        return time.monotonic() >= self.next_time

    def show(self, solver: str, step: int, budget: int, objective: float, residual: float) -> None:
        now, filled = time.monotonic(), _WIDTH * step // budget
        self.next_time = now + _REFRESH_SECONDS
        line = (
            f"{solver} [{'#' * filled:.<{_WIDTH}}] {step}/{budget} {now - self.began:.0f}s "
            f"obj {objective:.4g} res {residual:.0e}"
        )
        print(f"\r{line:<{self.length}}", end="", file=sys.stderr, flush=True)
        self.length = len(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.length:
            print(f"\r{'':<{self.length}}\r", end="", file=sys.stderr, flush=True)
