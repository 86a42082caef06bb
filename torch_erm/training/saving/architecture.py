"""A module's structure as JSON, and back. A file only ever picks from `LAYERS`."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torch_erm.training.saving.layers import LAYERS, TEXT_ARGUMENTS
from torch_erm.training.saving.plain import plain
from torch_erm.training.saving.weights import tensors_of

MAX_LAYERS = 5_000
FREE_NUMBERS = 50_000
"""What a file may make the loader allocate beyond one number for each four bytes it holds."""

_SEQUENTIAL = "nn.Sequential"
_NAMES = {layer.cls: name for name, layer in LAYERS.items()}


class UnknownLayer(ValueError):
    pass


def describe(module: nn.Module, stored_bytes: int) -> Any:
    """The JSON from which `rebuild` makes a module like this one, or `None` if there is none."""
    if any(map(_is_customised, module.modules())):
        return None
    try:
        description = plain(_node(module))
        twin = rebuild(description, stored_bytes)
    except (TypeError, ValueError):
        return None
    # A user may have exchanged a part of a built-in class, or given it a buffer.
    return description if _outline(twin) == _outline(module) else None


def rebuild(description: Any, stored_bytes: int) -> nn.Module:
    """The module, with tensors that have their shapes but not yet their values."""
    layers = numbers = 0
    for node in _nodes(description):
        layers += 1
        if node["class"] != _SEQUENTIAL:
            arguments = _checked_arguments(node)
            layers += len(arguments.get("widths", ()))
            numbers += LAYERS[node["class"]].cost(**arguments)
    if layers > MAX_LAYERS or numbers > FREE_NUMBERS + stored_bytes // 4:
        raise ValueError("its model is far larger than the weights that it holds")
    with torch.random.fork_rng(devices=[]):
        return _build(description)


def is_known(description: Any) -> bool:
    """Whether this release has all of its layers."""
    names = {*LAYERS, _SEQUENTIAL}
    return description is not None and all(node["class"] in names for node in _nodes(description))


def _node(module: nn.Module) -> dict[str, Any]:
    if type(module) is nn.Sequential:
        # Unlike `named_children`, this lists a layer as often as it is used.
        parts = module.named_modules(remove_duplicate=False)
        layers = [[name, _node(part)] for name, part in parts if name and "." not in name]
        return {"class": _SEQUENTIAL, "layers": layers}
    if type(module) not in _NAMES:
        raise UnknownLayer(type(module).__name__)
    name = _NAMES[type(module)]
    return {"class": name, "arguments": LAYERS[name].arguments_of(module)}


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    if node["class"] == _SEQUENTIAL:
        for _, layer in node["layers"]:
            yield from _nodes(layer)


def _checked_arguments(node: Any) -> dict[str, Any]:
    name, arguments = node["class"], node["arguments"]
    if name not in LAYERS:
        raise UnknownLayer(name)
    if set(arguments) != set(LAYERS[name].arguments.split()):
        raise ValueError(f"{name} does not take the arguments {list(arguments)}")
    for key, value in arguments.items():
        values = value if isinstance(value, list) else [value]
        numbers = all(v is None or isinstance(v, float) or _is_int64(v) for v in values)
        if not (numbers or (isinstance(value, str) and key in TEXT_ARGUMENTS)):
            raise ValueError(f"{key} of {name} must be a number, or a list of them")
    return {key: tuple(v) if isinstance(v, list) else v for key, v in arguments.items()}


def _is_int64(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def _build(node: Any) -> nn.Module:
    if node["class"] == _SEQUENTIAL:
        return nn.Sequential(OrderedDict((name, _build(part)) for name, part in node["layers"]))
    layer = LAYERS[node["class"]]
    with torch.device("cpu" if layer.build else "meta"):
        return (layer.build or layer.cls)(**_checked_arguments(node))


def _is_customised(part: nn.Module) -> bool:
    """Whether code was attached to this instance."""
    return "forward" in vars(part) or bool(part._forward_pre_hooks or part._forward_hooks)


def _outline(module: nn.Module) -> Any:
    parts = module.named_modules(remove_duplicate=False)
    shapes = {name: tensor.shape for name, tensor in tensors_of(module).items()}
    return [(name, type(part)) for name, part in parts], shapes
