"""Inputs that are not one dense tensor: tuples, dicts and sparse matrices.

The engine sees only their row numbers, and a hook looks the rows up as the module is called.
"""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torch_erm.data.compound import Keys, assembled, keys_of, parts_of
from torch_erm.data.sparse import SparseRows, is_sparse
from torch_erm.data.tables import Columns, as_numbers, column_names, same_rows
from torch_erm.each import Each, read_each
from torch_erm.problem.modules import float_dtype
from torch_erm.training.rows import Stack, read_stack

Part = Tensor | SparseRows


def needs_lookup(values: Any) -> bool:
    return keys_of(values) is not None or is_sparse(values)


class _Shelves(dict[str, list[Part]]):
    """The arrays of each argument. Every copy of the module shares them."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


@dataclass(frozen=True)
class LookupForm:
    keys: Keys | None
    """`None` for one sparse matrix."""
    part_columns: tuple[Columns, ...]
    spread: bool
    """Whether the parts are separate arguments of `forward`."""
    integers: bool
    """Whether integer parts stay integers, as indices must."""
    compressed: bool = False
    """Whether the module takes compressed sparse rows, which multiply much faster."""
    shelves: _Shelves = field(default_factory=_Shelves, compare=False, repr=False)

    dtype: ClassVar[torch.dtype] = torch.long
    columns: ClassVar[Columns] = None

    @classmethod
    def candidates(cls, module: nn.Module, x: Any, embeds: bool) -> list["LookupForm"]:
        keys = keys_of(x)
        parts = [x] if keys is None else parts_of("x", x, keys).values()
        names = tuple(column_names(part) for part in parts)
        spread = keys is not None and _takes_each(module, keys)
        return [cls(keys, names, spread, integers) for integers in (embeds, not embeds)]

    def to_json(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("keys", "part_columns", "spread", "integers", "compressed")
        }

    def emptied(self) -> Self:
        return replace(self, shelves=_Shelves())

    def read(self, name: str, values: Any, device: torch.device, shelf: int = 0) -> Tensor:
        """Row numbers for new rows, which take the place of the last ones on their shelf."""
        return self._shelve(f"new {shelf}", self._parts(name, values, device))

    def convert(self, name: str, x: Tensor, device: torch.device, cast: bool = True) -> Tensor:
        return x

    def read_stack(self, name: str, argument: Any, device: torch.device) -> Stack:
        each = read_each(name, argument, lambda own, values: self._parts(own, values, device))
        if len(each) == 1:
            return read_stack(name, self._shelve(name, each[0]), lambda _, rows: rows)
        rows = self._shelve(name, [_joined(list(column)) for column in zip(*each, strict=True)])
        own = Each(rows.split([len(parts[0]) for parts in each]))
        return read_stack(name, own, lambda _, rows: rows)

    def _parts(self, name: str, values: Any, device: torch.device) -> list[Part]:
        named = {name: values} if self.keys is None else parts_of(name, values, self.keys)
        parts: list[Part] = []
        for (own, part), columns in zip(named.items(), self.part_columns, strict=True):
            if is_sparse(part):
                parts.append(SparseRows.read(own, part).to(device))
            else:
                parts.append(as_numbers(own, part, columns).detach().to(device))
            same_rows(own, len(parts[-1]), next(iter(named)), len(parts[0]))
        return parts

    def _shelve(self, shelf: str, parts: list[Part]) -> Tensor:
        """The number of columns names the shelf, since under `vmap` no value can be read."""
        self.shelves[shelf] = parts
        device = (parts[0] if isinstance(parts[0], Tensor) else parts[0].values).device
        numbers = torch.arange(len(parts[0]), device=device)
        return numbers[:, None].expand(-1, 1 + list(self.shelves).index(shelf))

    def rows_at(self, numbers: Tensor) -> list[Part]:
        return [part[numbers[:, 0]] for part in list(self.shelves.values())[numbers.shape[1] - 1]]

    def hook(self, module: nn.Module, args: Any, _: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        dtype = float_dtype(module)

        def converted(part: Part) -> Tensor:
            if isinstance(part, SparseRows):
                fast = self.compressed and not torch.is_grad_enabled()
                return part.with_values(part.values.to(dtype)).csr() if fast else part.coo(dtype)
            if self.integers and not part.is_floating_point():
                return part if part.dtype is torch.bool else part.long()
            return part.to(dtype)

        parts = [converted(part) for part in self.rows_at(args[0])]
        whole: Any = parts[0] if self.keys is None else assembled(parts, self.keys)
        if not self.spread:
            return (whole,), {}
        return (whole, {}) if isinstance(whole, tuple) else ((), whole)

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.hook, prepend=True, with_kwargs=True)


def _joined(parts: list[Any]) -> Part:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else SparseRows.joined(parts)


def _takes_each(module: nn.Module, keys: Keys) -> bool:
    signature = inspect.signature(module.forward)
    try:
        if isinstance(keys, int):
            signature.bind(*range(keys))
        else:
            signature.bind(**dict.fromkeys(keys))
    except TypeError:
        return False
    return True
