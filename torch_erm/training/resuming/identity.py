"""What makes two calls the same, for a checkpoint and for the workers of a distributed fit."""

import functools
import hashlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_erm.data.sparse import SparseRows
from torch_erm.each import Each
from torch_erm.losses import Loss
from torch_erm.problem.layout import named_tensors
from torch_erm.problem.statement import Sample
from torch_erm.problem.streamed import StreamedSample
from torch_erm.training.lookup import LookupForm
from torch_erm.training.options import Options
from torch_erm.training.task import Task

_BLOCK_ENTRIES = 2**22


def identity_of(task: Task, options: Options, **settings: Any) -> dict[str, Any]:
    """JSON, by the words that a message uses. The starting weights are left out on purpose: a
    script that runs again draws new ones, and the checkpoint holds the first."""
    s, form = task.statement, task.predictor.form
    tensors = named_tensors(s.module)
    learned = tuple(f"{layer}." if layer else "" for layer in s.structure.learners)
    fixed = [
        t for n, t in tensors.items() if n not in s.layout.shapes and not n.startswith(learned)
    ]
    shelves = form.shelves if isinstance(form, LookupForm) else {}

    def rows(name: str, sample: Sample | None) -> Any:
        if isinstance(sample, StreamedSample):
            return [sample.total_rows, sample.total]
        parts = [] if sample is None else [sample.x, sample.y, sample.weights]
        return _digest([*parts, *shelves.get(name, [])])

    named = ("restarts", "tol", "max_steps", "patience", "batch_size", "fresh", "seeds")
    solver = options.solver
    return {
        "data": rows("x", s.train),
        "test data": rows("test x", task.test),
        "validation data": rows("validation x", task.validation),
        "model": _text([_layers(s.module), {n: (t.shape, t.dtype) for n, t in tensors.items()}]),
        "frozen weights": _text([list(s.layout.shapes), _digest(fixed)]),
        "loss": [s.loss.name, *_some_values(s.loss, s.train, s.outputs)],
        "metrics": _text(list(task.metrics)),
        "penalty": _text([s.penalised, s.penalty and (type(s.penalty), s.penalty.settings)]),
        "constraint": _text(
            [s.constrained, s.constraint and (type(s.constraint), s.constraint.settings)]
        ),
        "solver": _text(solver and [solver.name, solver.settings or vars(solver)]),
    } | {
        name: _text(value)
        for name, value in (settings | {n: getattr(options, n) for n in named}).items()
    }


def differences(first: dict[str, Any], second: dict[str, Any]) -> str:
    return ", ".join(name for name in second if not _same(first.get(name), second[name]))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        # A stream's sum depends a little on its order.
        return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-3) or (a != a and b != b)
    return bool(a == b)


def _layers(module: torch.nn.Module) -> list[Any]:
    return [(type(layer), layer.extra_repr()) for layer in module.modules()]


def _some_values(loss: Loss, sample: Sample, outputs: int) -> list[float]:
    """Two functions may share a name, as Huber losses do."""
    if isinstance(sample, StreamedSample):
        sample = Sample(sample.x, torch.ones_like(sample.y), sample.weights)
    y = loss.as_targets(sample.y[:1, :, :1], torch.float64).expand(-1, -1, 4)
    scores = sample.weights.new_tensor([-30.0, 0.3, 0.7, 900.0]) / (
        1 + torch.arange(outputs).to(y.device)[:, None]
    )
    try:
        return loss.values(scores[None], y).flatten().tolist()
    except (RuntimeError, ValueError):
        return []  # It takes only some scores, such as probabilities.


def _digest(parts: Iterable[Tensor | SparseRows]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        own = [part] if isinstance(part, Tensor) else [part.starts, part.columns, part.values]
        for tensor in own:
            digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
            rows = torch.atleast_1d(tensor.detach().to_dense().squeeze(0))
            for block in rows.split(max(_BLOCK_ENTRIES * len(rows) // max(rows.numel(), 1), 1)):
                flat = block.cpu().flatten().clone(memory_format=torch.contiguous_format)
                digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _text(value: Any) -> str:
    return hashlib.sha256(repr(_plain(value)).encode()).hexdigest()


def _plain(value: Any) -> Any:
    """Without the memory addresses that a function's `repr` has, or the dots of a long array's."""
    if isinstance(value, Each):
        return _plain(value.values)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return _plain(list(value.items()))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, value.keywords])
    if code := getattr(value, "__code__", None):
        return [code.co_names, [c for c in code.co_consts if isinstance(c, int | float | str)]]
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else value
