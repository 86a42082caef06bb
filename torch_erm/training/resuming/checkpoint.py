"""When to save, and what."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_erm.data.archive import (
    Archive,
    PathLike,
    read_archive,
    remove_partial_writes,
    write_archive,
)
from torch_erm.problem.team import Team
from torch_erm.training.resuming.codec import Frozen, decode
from torch_erm.training.resuming.identity import differences

_KIND, _VERSION = "checkpoint", 1
_SECONDS = 3.0
_MOST_SHARE_OF_TIME = 0.02


class Checkpoint:
    """Parts of a fit register here by name, and get back what an earlier run stored for them."""

    def __init__(
        self, path: PathLike, identity: dict[str, Any], team: Team, device: torch.device
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {path!r}")
        self.path, self.identity, self.team = Path(path).expanduser(), identity, team
        self.device, self.parts = device, dict[str, Callable[[], Any]]()
        self.next_time, self.closed = time.monotonic() + _SECONDS, False
        found = team.from_leader(self._read() if team.leads else None)
        if isinstance(found, Exception):
            raise found
        self.tensors = found.tensors if found else {}
        self.stored: dict[str, Any] = found.content["parts"] if found else {}
        self.resumed = found is not None

    def _read(self) -> Archive | Exception | None:
        """An error is returned, so that every worker can raise it."""
        try:
            found = read_archive(self.path, _KIND, _VERSION)
            if other := differences(found.content["identity"], self.identity):
                raise ValueError(
                    f"the checkpoint {self.path} was made by a call that differs in: {other}. "
                    "Repeat that call, or delete the file or name another to start anew."
                )
        except FileNotFoundError:
            found = None
        except (OSError, ValueError) as error:
            return error
        remove_partial_writes(self.path)
        return found

    def recall(self, name: str, template: Any = None) -> Any:
        """What was stored, once; afterwards, or if there is nothing, `template`."""
        if name not in self.stored:
            return template
        value = decode(self.stored.pop(name), template, self.tensors, self.device)
        if not self.stored:
            self.tensors = {}
        return value

    def track(self, name: str, value: Callable[[], Any]) -> None:
        self.parts[name] = value

    def forget(self, *names: str) -> None:
        for name in names:
            self.parts.pop(name, None)

    def constant(self, name: str, value: Any) -> Any:
        """`value` as the first run had it."""
        value = self.recall(name, value)
        self.track(name, lambda: value)
        return value

    def save_if_due(self) -> None:
        if time.monotonic() >= self.next_time:
            self.save()

    def save(self) -> None:
        # While parts are still to be recalled, the file is ahead of this run.
        if self.closed or self.stored or not self.team.leads:
            return
        began, frozen = time.monotonic(), Frozen()
        values = {name: value() for name, value in self.parts.items()}
        parts = {name: frozen.encode(own) for name, own in values.items() if own is not None}
        content = {"identity": self.identity, "parts": parts}
        write_archive(self.path, _KIND, _VERSION, frozen.tensors, content)
        now = time.monotonic()
        self.next_time = now + max(_SECONDS, (now - began) / _MOST_SHARE_OF_TIME)

    def close(self, save: bool = True) -> None:
        """Save for the last time. What follows is not part of the run that a later call resumes."""
        if save:
            self.save()
        self.closed = True
