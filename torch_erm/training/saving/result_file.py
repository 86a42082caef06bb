"""Saving and loading a `Result`."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from torch_erm.data.archive import ArchiveError, PathLike, read_archive, write_archive
from torch_erm.estimates import Estimate
from torch_erm.losses import LossLike
from torch_erm.penalties.adapters import as_constraint, as_penalty
from torch_erm.problem.modules import snapshot
from torch_erm.reporting.record import Record
from torch_erm.status import Status
from torch_erm.training.environment import Device, resolve_device
from torch_erm.training.inputs import form_from_json
from torch_erm.training.predictor import Predictor
from torch_erm.training.result import Result
from torch_erm.training.saving import architecture
from torch_erm.training.saving.calls import call_from_json, call_to_json
from torch_erm.training.saving.labels import coding_from_json, coding_to_json
from torch_erm.training.saving.plain import plain
from torch_erm.training.saving.weights import Mismatch, Weights
from torch_erm.training.task import check_module

KIND = "result"
VERSION = 1


def save(result: Result, path: PathLike, extra: Any) -> None:
    extra = plain(extra, "extra")
    predictor, weights = result._predictor, Weights.of(result.model)
    interval = result._interval_if_known()
    content = {
        "class": type(result.model).__name__,
        "architecture": architecture.describe(result.model, _bytes(weights)),
        "weights": weights.to_json(),
        "inputs": plain(predictor.form.to_json(), "the names of the columns"),
        "outputs": predictor.outputs,
        "labels": coding_to_json(predictor.coding),
        "loss_name": result.loss,
        "call": call_to_json(result.call, result.loss),
        "status": result.status.name,
        "solver": result.solver,
        "restarts": result.restarts,
        "rank": result.rank,
        "log_dir": result.log_dir and str(result.log_dir),
        "history": [record._asdict() for record in result._records],
        "test_interval": interval and asdict(interval),
        "extra": extra,
    }
    write_archive(path, KIND, VERSION, weights.tensors, content)


def load(
    path: PathLike,
    model: nn.Module | None = None,
    *,
    loss: LossLike | None = None,
    penalty: Any = None,
    constraint: Any = None,
    device: Device = None,
) -> Result:
    """The result that `Result.save` wrote. Loading never runs or imports anything from the file.

    Args:
        model: an instance of your own architecture. As in `fit`, it receives the weights, and the
            result keeps a copy. Built-in classes and sequences of common layers need none.
        loss, penalty, constraint: the fit's, if they were your own code. Predicting needs none.
        device: where `result.model` lives. By default, that of `model`, or else the CPU.
    """
    if model is not None:
        check_module(model)
    given: dict[str, Any] = {
        "loss": loss,
        "penalty": as_penalty(penalty),
        "constraint": as_constraint(constraint),
    }
    tensors, content, _ = read_archive(path, KIND, VERSION)
    with _reading(path):
        weights, saved_class = Weights(tensors, **content["weights"]), content["class"]
        known = content["architecture"] is not None
    if model is None and not known:
        raise ValueError(
            f"{path} holds a {saved_class} with code of your own, which a file does not store; "
            "pass an instance of it, as in erm.load(path, model=...)"
        )
    module = _rebuilt(path, content, weights) if model is None else snapshot(model)
    with _reading(path, saved_class):
        if model is not None:
            weights.check(module)
            if type(module).__name__ == saved_class:
                _check_settings(content["architecture"], module, weights)
            weights.fill(module)
        weights.freeze(module)
        result = _result(content, module.eval())
    module.to(resolve_device(device, module))
    if model is not None:
        weights.fill(model)
    call = replace(result.call, **{name: part for name, part in given.items() if part is not None})
    return replace(result, call=call)


def _rebuilt(path: PathLike, content: Any, weights: Weights) -> nn.Module:
    with _reading(path):
        module = architecture.rebuild(content["architecture"], _bytes(weights))
        weights.check(module)
        weights.adopt(module)
    return module


def _check_settings(saved: Any, module: nn.Module, weights: Weights) -> None:
    """Weights of the right shapes may still belong with another activation, or another `gamma`."""
    own = architecture.describe(module, _bytes(weights))
    if own is not None and own != saved and architecture.is_known(saved):
        raise Mismatch("its layers or their settings differ; this file needs no model=")


def _result(content: Any, module: nn.Module) -> Result:
    form = form_from_json(content["inputs"])
    coding = coding_from_json(content["labels"])
    records = [Record(**record) for record in content["history"]]
    if not records or content["loss_name"] not in records[-1].train:
        raise ValueError("its history holds no risk")
    return Result(
        status=Status[content["status"]],
        solver=content["solver"],
        restarts=content["restarts"],
        rank=content["rank"],
        loss=content["loss_name"],
        log_dir=content["log_dir"] and Path(content["log_dir"]),
        call=call_from_json(content["call"]),
        _records=records,
        _predictor=Predictor(module, form, tuple(content["outputs"]), coding),
        extra=content["extra"],
        _holdout=content["test_interval"] and Estimate(**content["test_interval"]),
    )


@contextlib.contextmanager
def _reading(path: PathLike, given_for: str | None = None) -> Iterator[None]:
    """Whatever is wrong inside a file becomes one kind of error that names it."""
    try:
        yield
    except architecture.UnknownLayer as error:
        raise ArchiveError(
            f"{path} names the layer {error}, which this release does not know; upgrade "
            "torch_erm, or pass model="
        ) from error
    except Exception as error:
        if given_for and isinstance(error, Mismatch):
            raise ValueError(f"model= is not the {given_for} in {path}: {error}") from error
        reason = f"unknown or missing entry {error}" if isinstance(error, KeyError) else error
        raise ArchiveError(f"{path} is not a valid result file: {reason}") from error


def _bytes(weights: Weights) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in weights.tensors.values())
