"""The dtype and shape in which a module takes its inputs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.data.tables import Columns, as_numbers, check_finite
from torch_erm.problem.modules import centres_its_input, eval_mode, float_dtype

PROBE_ROWS = 7


@dataclass(frozen=True)
class InputForm:
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    columns: Columns
    overwritten: bool = False
    """Whether the module changes its input in place."""

    def read(self, name: str, values: Any, device: torch.device) -> Tensor:
        """New rows, checked against the training rows."""
        x = as_numbers(name, values, self.columns)
        found = tuple(x.shape[1:])
        if found != self.row_shape and {found, self.row_shape} != {(), (1,)}:
            # Sequences and images may vary in size; a table's width may not.
            is_table = len(self.row_shape) <= 1 and self.dtype.is_floating_point
            if is_table or len(found) != len(self.row_shape):
                raise ValueError(
                    f"{name} has rows of shape {found}, but the training rows had {self.row_shape}"
                )
            return replace(self, row_shape=found).convert(name, x, device)
        return self.convert(name, x, device)

    def convert(self, name: str, x: Tensor, device: torch.device, cast: bool = True) -> Tensor:
        if x.is_floating_point() and not self.dtype.is_floating_point and (x != x.round()).any():
            raise ValueError(f"{name} must hold integers, as the training rows did")
        converted = x.reshape(len(x), *self.row_shape).to(device, self.dtype if cast else None)
        if converted.dtype.itemsize < x.dtype.itemsize:
            check_finite(f"{name}, cast to the model's {self.dtype},", converted, self.columns)
        return converted


def find_input_form(
    module: nn.Module, x: Tensor, columns: Columns, device: torch.device
) -> tuple[InputForm, tuple[int, ...]]:
    """The first form of `x` that the module runs on, and the shape of one row's output."""
    own, rows = float_dtype(module), x[:PROBE_ROWS].detach()
    dtypes = [own]
    if centres_its_input(module):
        dtypes.insert(0, torch.promote_types(own, data_dtype(x)))
    if not x.is_floating_point():
        embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
        dtypes.insert(0 if embeds else len(dtypes), torch.long)
    first_error = None
    for dtype in dict.fromkeys(dtypes):
        shapes = [tuple(x.shape[1:])]
        if shapes[0] in ((), (1,)):
            shapes = [(1,), ()] if dtype.is_floating_point else [(), (1,)]
        for shape in shapes:
            form = InputForm(dtype, shape, columns)
            try:
                given = form.convert("x", rows, device)
                used = given.clone()
                outputs = _output_shape(module, used)
                return replace(form, overwritten=used._version > 0), outputs
            except (RuntimeError, ValueError, IndexError) as error:
                first_error = first_error or error
    raise ValueError(f"model failed on x of shape {tuple(x.shape)}: {first_error}") from first_error


def data_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float64


def _output_shape(module: nn.Module, rows: Tensor) -> tuple[int, ...]:
    with eval_mode(module), torch.no_grad():
        output = module(rows)
    if not isinstance(output, Tensor):
        raise TypeError(f"model must return one tensor, not {type(output).__name__}")
    if len(rows) == 1 and output.shape[:1] != (1,):
        return tuple(output.shape)
    if output.shape[:1] != rows.shape[:1]:
        raise ValueError(f"it returned shape {tuple(output.shape)} for {len(rows)} rows")
    return tuple(output.shape[1:])
