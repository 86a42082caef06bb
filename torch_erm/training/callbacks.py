"""A user's own functions, called at each step of a fit."""

import functools
from collections.abc import Callable, Iterable

from torch import nn

from torch_erm.reporting.record import Record
from torch_erm.training.driver import Progress
from torch_erm.training.recorder import Recorder


class Moment:
    """Where a fit stands; with restarts, its best start. It is valid until the callback returns."""

    def __init__(self, recorder: Recorder, progress: Progress) -> None:
        self._recorder, self._progress = recorder, progress
        self._index = int(progress.state.at.objective.nan_to_num(float("inf")).argmin())
        self.step = int(progress.spent[self._index]) + progress.step
        """0 at the start. For a minibatch method, the number of epochs done."""

    @functools.cached_property
    def _record(self) -> Record:
        return self._recorder.record(self._progress, self._index)

    @property
    def model(self) -> nn.Module:
        """A module in eval mode with the present weights. Changing them does not steer the fit."""
        self._recorder.show(self._progress, self._index)
        return self._recorder.task.predictor.module

    @property
    def train_risk(self) -> float:
        return next(iter(self._record.train.values()))

    @property
    def test_risk(self) -> float | None:
        return None if self._record.test is None else next(iter(self._record.test.values()))

    @property
    def validation_risk(self) -> float | None:
        return self._record.validation

    @property
    def objective(self) -> float:
        return self._record.objective


Callback = Callable[[Moment], bool | None]


def checked_callbacks(callbacks: Iterable[Callback] | None) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else []
    if callbacks is not None and (callable(callbacks) or not all(map(callable, listed))):
        raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")
    return listed


class Callbacks:
    def __init__(self, callbacks: list[Callback], recorder: Recorder) -> None:
        self.callbacks, self.recorder = callbacks, recorder

    def __call__(self, progress: Progress) -> bool:
        moment = Moment(self.recorder, progress)
        answers = [callback(moment) for callback in self.callbacks]
        return any(map(bool, answers))
