"""The dtype and shape in which a module takes its inputs."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torch_erm.data.sparse import is_sparse
from torch_erm.data.tables import Columns, as_numbers, check_finite, column_names
from torch_erm.problem.modules import centres_its_input, eval_mode, float_dtype
from torch_erm.training.lookup import LookupForm, needs_lookup
from torch_erm.training.outputs import join_outputs
from torch_erm.training.rows import Stack, first_of, read_stack

PROBE_ROWS = 7


@dataclass(frozen=True)
class InputForm:
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    columns: Columns
    overwritten: bool = False
    """Whether the module changes its input in place."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"dtype": str(self.dtype).removeprefix("torch.")}

    def emptied(self) -> Self:
        return self

    def attach(self, module: nn.Module) -> None:
        if self.overwritten:
            module.register_forward_pre_hook(_copy_input, prepend=True)

    def read_stack(self, name: str, argument: Any, device: torch.device) -> Stack:
        return read_stack(name, argument, lambda n, v: self.read(n, v, device).detach())

    def read(self, name: str, values: Any, device: torch.device) -> Tensor:
        """New rows, checked against the training rows."""
        if is_sparse(values):
            raise TypeError(f"{name} is sparse, but the training rows were dense")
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


Form = InputForm | LookupForm


def _copy_input(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return args[0].clone()


def form_from_json(stored: dict[str, Any]) -> Form:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    settings = {name: frozen(value) for name, value in stored.items()}
    if "keys" in settings:
        return LookupForm(**settings)
    if not isinstance(dtype := vars(torch).get(settings.pop("dtype")), torch.dtype):
        raise ValueError(f"{stored['dtype']!r} is not a dtype")
    return InputForm(dtype, **settings)


def adapted(module: nn.Module, form: Form, several_outputs: bool) -> nn.Module:
    """`module` as a function from one tensor to one, which leaves its input as it was.

    The result shares its parameters, buffers and layers with `module`, but not its hooks.
    """
    if isinstance(form, InputForm) and not form.overwritten and not several_outputs:
        return module
    twin = object.__new__(type(module))
    twin.__dict__ = {
        name: copy.copy(value) if "hooks" in name else value for name, value in vars(module).items()
    }
    form.attach(twin)
    if several_outputs:
        twin.register_forward_hook(join_outputs)
    return twin


def _embeds(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())


def _find_lookup_form(
    module: nn.Module, x: Any, device: torch.device
) -> tuple[LookupForm, Stack, Any]:
    """The first form that the module runs on, all row numbers, and its output on a few rows."""
    first_error = None
    for form in LookupForm.candidates(module, first_of(x), _embeds(module)):
        numbers = form.read_stack("x", x, device)
        try:
            return (
                form,
                numbers,
                _probe(adapted(module, form, False), numbers.values[0, :PROBE_ROWS]),
            )
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError, KeyError) as error:
            first_error = first_error or error
    kind = "sparse x" if form.keys is None else f"x, a {type(first_of(x)).__name__}"
    raise ValueError(f"model failed on {kind}: {first_error}") from first_error


def read_inputs(module: nn.Module, x: Any, device: torch.device) -> tuple[Form, Stack, Any]:
    """The form in which `module` takes `x`, the checked rows, and its output on a few of them."""
    if needs_lookup(first_of(x)):
        return _find_lookup_form(module, x, device)
    columns = column_names(first_of(x))
    rows = read_stack("x", x, lambda name, values: as_numbers(name, values, columns))
    form, output = _find_tensor_form(module, rows.values[0], columns, device)
    if not form.dtype.is_floating_point and device.type == "cpu":
        _try_extremes(module, form, rows.values.flatten(0, 1))
    return form, rows, output


def _try_extremes(module: nn.Module, form: InputForm, x: Tensor) -> None:
    """An index outside an embedding shows before training. On a GPU it would end the process."""
    flat = x.reshape(len(x), -1).long()
    (low, lowest), (high, highest) = flat.min(0), flat.max(0)
    rows = torch.cat([lowest[low.argsort()[:PROBE_ROWS]], highest[high.argsort()[-PROBE_ROWS:]]])
    try:
        _probe(module, form.convert("x", x[rows], torch.device("cpu")))
    except IndexError as error:
        span = f"{int(low.min())} to {int(high.max())}"
        raise ValueError(f"model failed on x, whose indices run from {span}: {error}") from error


def find_input_form(
    module: nn.Module, x: Tensor, columns: Columns, device: torch.device
) -> tuple[InputForm, tuple[int, ...]]:
    """The form in which `module` takes the tensor `x`, and the shape of one row's output."""
    form, output = _find_tensor_form(module, x, columns, device)
    return form, output_shape(output, min(len(x), PROBE_ROWS))


def _find_tensor_form(
    module: nn.Module, x: Tensor, columns: Columns, device: torch.device
) -> tuple[InputForm, Any]:
    """The first form of `x` that the module runs on, and its output on a few rows."""
    own, rows = float_dtype(module), x[:PROBE_ROWS].detach()
    dtypes = [own]
    if centres_its_input(module):
        dtypes.insert(0, torch.promote_types(own, data_dtype(x)))
    if not x.is_floating_point():
        dtypes.insert(0 if _embeds(module) else len(dtypes), torch.long)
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
                output = _probe(module, used)
                return replace(form, overwritten=used._version > 0), output
            except (RuntimeError, ValueError, IndexError) as error:
                first_error = first_error or error
    raise ValueError(f"model failed on x of shape {tuple(x.shape)}: {first_error}") from first_error


def data_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float64


def output_shape(output: Any, rows: int) -> tuple[int, ...]:
    """The shape of one row's joined outputs."""
    shape = tuple(join_outputs(None, None, output).shape)
    if rows == 1 and shape[:1] != (1,):
        return shape
    if shape[:1] != (rows,):
        raise ValueError(f"it returned shape {shape} for {rows} rows")
    return shape[1:]


def _probe(module: nn.Module, rows: Tensor) -> Any:
    with eval_mode(module), torch.no_grad():
        output = module(rows)
    output_shape(output, len(rows))
    return output
