"""A run's event files: sub-runs `train` and `test`, whose shared tags overlay their curves."""

import itertools
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from torch_erm.checks import whole_number
from torch_erm.reporting.record import Record
from torch_erm.status import Status

_FLUSH_SECONDS = 2


def claim_directory(wanted: str | os.PathLike[str]) -> Path:
    """An unused folder for one run, reserved by making its `train` folder.

    If `wanted` holds a run, the new one goes beside it, as `name-2`. If it holds anything else,
    the new one goes inside it, as `run-1`.
    """
    if not isinstance(wanted, str | os.PathLike):
        raise TypeError(f"log_dir must be a path, not {wanted!r}")
    base = Path(wanted).expanduser()
    try:
        base.mkdir(parents=True, exist_ok=True)
        held = [entry.name for entry in base.iterdir() if not entry.name.startswith(".")]
        if held and not any((base / "train").glob("*tfevents*")) and held != ["train"]:
            candidates = (base / f"run-{number}" for number in itertools.count(1))
        else:
            named = base if base.name not in ("", "..") else base.resolve()
            candidates = (
                named.with_name(f"{named.name}-{number}") if number > 1 else base
                for number in itertools.count(1)
            )
        return next(filter(_reserve, candidates))
    except OSError as error:
        raise ValueError(f"log_dir={str(wanted)!r} cannot be written to: {error}") from error


def _reserve(directory: Path) -> bool:
    if directory.exists() and not directory.is_dir():
        return False
    if directory.exists() and any(not e.name.startswith(".") for e in directory.iterdir()):
        return False
    try:
        # Only one of several processes can make this folder.
        (directory / "train").mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def _reclaim(wanted: str | os.PathLike[str], used: Path, token: str) -> Path | None:
    """Clear the folder of an interrupted run, if it belongs to `wanted` and to that run alone."""
    base = Path(wanted).expanduser()
    files = list(used.glob("*/*tfevents*"))
    if not files or not all(file.name.endswith(token) for file in files):
        return None
    if used.parent == base.resolve():
        directory = base / used.name
    elif used.parent == base.resolve().parent and re.fullmatch(
        rf"{re.escape(base.resolve().name)}(-\d+)?", used.name
    ):
        directory = base if used == base.resolve() else used
    else:
        return None
    for file in files:
        file.unlink()
    return directory


class RunLog:
    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        has_test: bool,
        has_validation: bool = False,
        earlier: tuple[str, str] | None = None,
    ) -> None:
        """`earlier` is the `mark` of a run that this one continues, and logs again from step 0."""
        # TensorBoard is imported late, so that fits without logs do not wait for it.
        from torch.utils.tensorboard import SummaryWriter

        reclaimed = earlier and _reclaim(log_dir, Path(earlier[0]), earlier[1])
        self.directory = reclaimed or claim_directory(log_dir)
        token = earlier[1] if earlier else f".{uuid.uuid4().hex[:12]}"
        self.mark = str(self.directory.resolve()), token
        self.writers = {
            name: SummaryWriter(
                str(self.directory / name),
                max_queue=1000,
                flush_secs=_FLUSH_SECONDS,
                filename_suffix=token,
            )
            for name in ["train"] + ["test"] * has_test + ["validation"] * has_validation
        }

    def describe(self, hyperparameters: Mapping[str, Any]) -> None:
        """Put the settings in `train` itself; `add_hparams` would open a stray run for them."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        summary = hparams_pb(hyperparameters, trial_id=str(self.directory))
        self.writers["train"]._get_file_writer().add_summary(summary)

    def write_risks(
        self,
        step: int,
        train: Mapping[str, float],
        test: Mapping[str, float] | None,
        group: str = "",
    ) -> None:
        for name, risk in train.items():
            self.writers["train"].add_scalar(f"risk{group}/{name}", risk, step)
            if test:
                self.writers["test"].add_scalar(f"risk{group}/{name}", test[name], step)
                self.writers["test"].add_scalar(f"gap{group}/{name}", test[name] - risk, step)

    def write(self, record: Record) -> None:
        self.write_risks(record.step, record.train, record.test)
        if record.validation is not None:
            tag = f"risk/{next(iter(record.train))}"
            self.writers["validation"].add_scalar(tag, record.validation, record.step)
        self.writers["train"].add_scalar("solver/objective", record.objective, record.step)
        self.writers["train"].add_scalar("solver/residual", record.residual, record.step)

    def conclude(
        self, last: Record, loss: str, status: Status, picture: NDArray[np.uint8] | None
    ) -> None:
        train = self.writers["train"]
        train.add_text("status", str(status), last.step)
        if last.test is not None:
            # The hyperparameter table shows only scalars of the sub-run that holds the settings.
            train.add_scalar("summary/test_risk", last.test[loss], last.step)
            train.add_scalar("summary/gap", last.test[loss] - last.train[loss], last.step)
        if picture is not None:
            train.add_image("fit", picture, last.step, dataformats="HWC")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for writer in self.writers.values():
            writer.close()


class _HasRisks(Protocol):
    @property
    def train_metrics(self) -> dict[str, float]: ...
    @property
    def test_metrics(self) -> dict[str, float]: ...


def log_sweep(log_dir: str | os.PathLike[str], results: Mapping[int, _HasRisks], axis: str) -> Path:
    """Log the final risks of several fits against a whole number, such as the degree.

    The tags are `risk_by_<axis>/<loss>` and `gap_by_<axis>/<loss>`. Returns the run's folder.
    """
    steps = sorted(whole_number(f"each {axis}", key, minimum=0) for key in results)
    with RunLog(log_dir, any(result.test_metrics for result in results.values())) as log:
        for step in steps:
            result = results[step]
            log.write_risks(step, result.train_metrics, result.test_metrics, f"_by_{axis}")
    return log.directory
