"""A solver's state as JSON and tensors, and back.

Nothing is pickled. What is neither data nor a `Stacked` record, such as an optimizer or a
function, is rebuilt by the call itself, and comes in through a template.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_erm.stacked import Stacked


class Frozen:
    """Collects the tensors of the values that it encodes, each once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            name = self._names.setdefault(id(value), str(len(self._names)))
            self.tensors[name] = value
            # Kernels round differently for other memory layouts.
            order = sorted(range(value.dim()), key=lambda axis: -value.stride()[axis])
            return {"tensor": name, "order": order, "host": value.is_cpu}
        if isinstance(value, torch.Generator):
            return {"generator": self.encode(value.get_state())}
        if isinstance(value, Stacked):
            return {"record": type(value).__qualname__, "fields": self.encode(vars(value))}
        if isinstance(value, dict):
            return {"dict": [[key, self.encode(item)] for key, item in value.items()]}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.encode(item) for item in value]}
        if hasattr(value, "state_dict"):
            return {"state": self.encode(value.state_dict())}
        return {}


def decode(stored: Any, template: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    def again(own: Any, like: Any = None) -> Any:
        return decode(own, like, tensors, device)

    match stored:
        case {"tensor": name, "order": order, "host": host}:
            tensor = tensors[name]
            where = tensor.device if host else device
            empty = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=where)
            return empty.copy_(tensor)
        case {"generator": state}:
            return torch.Generator().set_state(again(state))
        case {"record": name, "fields": fields}:
            same = type(template).__qualname__ == name
            record: Any = object.__new__(type(template) if same else _record_class(name))
            record.__dict__ = again(fields, vars(template) if same else None)
            return record
        case {"dict": pairs}:
            return {key: again(item, (template or {}).get(key)) for key, item in pairs}
        case {"list": items} | {"tuple": items}:
            likes = [*(template or ()), *[None] * len(items)]
            values = [again(item, like) for item, like in zip(items, likes, strict=False)]
            return values if "list" in stored else tuple(values)
        case {"state": state}:
            template.load_state_dict(again(state, template.state_dict()))
            return template
        case dict():
            return template
    return stored


def _record_class(name: str) -> type:
    def descendants(kind: type[Stacked]) -> Iterator[type[Stacked]]:
        for child in kind.__subclasses__():
            yield child
            yield from descendants(child)

    return {kind.__qualname__: kind for kind in descendants(Stacked)}[name]
