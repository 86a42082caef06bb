"""What a fit was asked to do, as JSON. A user's code is only named, and data are left out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from torch_erm import losses, penalties
from torch_erm.losses import Loss, LossLike
from torch_erm.penalties import Constraint, Penalty
from torch_erm.penalties.base import Regulariser
from torch_erm.training.call import Call
from torch_erm.training.saving.plain import plain

_LOSSES = {
    "absolute": losses.absolute,
    "cross_entropy": losses.cross_entropy,
    "exponential": losses.exponential,
    "hinge": losses.hinge,
    "logistic": losses.logistic,
    "poisson": losses.poisson,
    "ramp": losses.ramp,
    "squared": losses.squared,
    "squared_hinge": losses.squared_hinge,
    "zero_one": losses.zero_one,
}
_ONE = torch.ones(1, dtype=torch.float64)
_LOSS_FAMILIES: dict[str, tuple[Callable[..., Loss], Callable[[Any], dict[str, Any]]]] = {
    "huber": (losses.huber, lambda loss: {"delta": loss.delta}),
    # Falling short by 1 costs exactly the quantile.
    "pinball": (losses.pinball, lambda loss: {"quantile": loss(_ONE - 1, _ONE)}),
}
_REGULARISERS: dict[str, Callable[..., Regulariser]] = {
    "Box": penalties.Box,
    "ElasticNet": penalties.ElasticNet,
    "GroupLasso": penalties.GroupLasso,
    "L1": penalties.L1,
    "L1Ball": penalties.L1Ball,
    "L2": penalties.L2,
    "L2Ball": penalties.L2Ball,
    "Simplex": penalties.Simplex,
}
_ROWS = ("weights", "test_weights", "validation")


class _Unsaved(Regulariser):
    """Stands where a user's own code stood. `None` would silently mean another objective."""

    argument: str

    def __init__(self, name: str) -> None:
        super().__init__(None)
        self.name = name

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"this result's {self.argument}, {self.name}, is code, which a file does not hold; "
            f"pass it again, as in erm.load(path, {self.argument}=...)"
        )

    def bound_to(self, size: int, columns: int | None) -> Self:
        self._refuse()

    def nearest(self, w: Tensor, step: Tensor) -> Tensor:
        self._refuse()

    def __repr__(self) -> str:
        return self.name


class _UnsavedPenalty(_Unsaved, Penalty):
    argument = "penalty"


class _UnsavedConstraint(_Unsaved, Constraint):
    argument = "constraint"


class _UnsavedRows:
    """Stands for the weights or validation data that a fit had, which no file holds."""

    def __init__(self, argument: str) -> None:
        self.argument = argument

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"this result was fitted with {self.argument}=, which a file does not hold; pass "
            f"{self.argument}= again beside data="
        )

    def __repr__(self) -> str:
        return f"<{self.argument} not saved>"


def without_data(call: Call) -> Call:
    rows: dict[str, Any] = {n: _UnsavedRows(n) for n in _ROWS if getattr(call, n) is not None}
    return replace(call, data=None, test=None, **rows)


def call_to_json(call: Call, loss_name: str) -> dict[str, Any]:
    return {
        "loss": _loss_to_json(call.loss, loss_name),
        "penalty": _regulariser_to_json(call.penalty),
        "constraint": _regulariser_to_json(call.constraint),
        "among": call.among,
        "given": [name for name in _ROWS if getattr(call, name) is not None],
    }


def call_from_json(saved: dict[str, Any]) -> Call:
    rows: dict[str, Any] = {name: _UnsavedRows(name) for name in _ROWS if name in saved["given"]}
    return Call(
        _loss_from_json(saved["loss"]),
        penalty=_regulariser_from_json(saved["penalty"], _UnsavedPenalty),
        constraint=_regulariser_from_json(saved["constraint"], _UnsavedConstraint),
        among=saved["among"],
        **rows,
    )


def _loss_to_json(given: LossLike | None, name: str) -> dict[str, Any] | None:
    """`name` is that of the loss that the fit resolved `given` to."""
    if given is None or (loss := losses.as_loss(given)).name != name:
        return None
    if name in _LOSSES and type(loss) is type(_LOSSES[name]):
        return {"name": name, "arguments": {}}
    if name in _LOSS_FAMILIES:
        build, arguments = _LOSS_FAMILIES[name]
        if type(loss) is type(build()):
            with torch.no_grad():
                numbers = {key: float(value) for key, value in arguments(loss).items()}
            return {"name": name, "arguments": numbers}
    return None


def _loss_from_json(saved: dict[str, Any] | None) -> Loss | None:
    if saved is None:
        return None
    if saved["name"] in _LOSS_FAMILIES:
        return _LOSS_FAMILIES[saved["name"]][0](**saved["arguments"])
    return _LOSSES.get(saved["name"])


def _regulariser_to_json(part: Regulariser | None) -> dict[str, Any] | None:
    if part is None:
        return None
    name = type(part).__name__
    if _REGULARISERS.get(name) is not type(part):
        return {"name": repr(part), "arguments": None}
    return {"name": name, "arguments": plain(dict(part.settings, on=part.on))}


def _regulariser_from_json(saved: dict[str, Any] | None, unsaved: type[_Unsaved]) -> Any:
    if saved is None:
        return None
    if saved["arguments"] is None or saved["name"] not in _REGULARISERS:
        return unsaved(saved["name"])
    return _REGULARISERS[saved["name"]](**saved["arguments"])
