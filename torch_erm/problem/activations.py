"""The elementwise functions that may stand between the linear layers of a chain."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten

# By the name of its node in an autograd graph: the settings that the node keeps, the function, and
# its backward pass. A function overwrites its input where the backward pass does not read that.
_KNOWN: dict[str, tuple[tuple[str, ...], Any, Any]] = {
    "Relu": ((), torch.relu_, lambda s, x, y: aten.threshold_backward.default(s, y, 0)),
    "Tanh": ((), torch.tanh_, lambda s, x, y: aten.tanh_backward.default(s, y)),
    "Sigmoid": ((), torch.sigmoid_, lambda s, x, y: aten.sigmoid_backward.default(s, y)),
    "Silu": ((), functional.silu, lambda s, x, y: aten.silu_backward.default(s, x)),
    "Gelu": (
        ("approximate",),
        lambda x, form: functional.gelu(x, approximate=form),
        lambda s, x, y, form: aten.gelu_backward.default(s, x, approximate=form),
    ),
    "LeakyRelu": (
        ("negative_slope",),
        functional.leaky_relu,
        lambda s, x, y, leak: aten.leaky_relu_backward.default(s, x, leak, False),
    ),
    "Elu": (
        ("alpha", "scale", "input_scale"),
        aten.elu.default,
        lambda s, x, y, *shape: aten.elu_backward.default(s, *shape, False, x),
    ),
}


class Activation(NamedTuple):
    name: str
    settings: tuple[Any, ...] = ()

    def apply(self, x: Tensor) -> Tensor:
        return _KNOWN[self.name][1](x, *self.settings)

    def pull_back(self, slopes: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The slopes at the input `x`, given those at the output `y`."""
        return _KNOWN[self.name][2](slopes, x, y, *self.settings)


RELU = Activation("Relu")


def activation_of(node: Any) -> Activation | None:
    """The function that left this node, if it is a known one. In-place forms are numbered 1."""
    name = node.name().removesuffix("Backward0").removesuffix("Backward1")
    if name not in _KNOWN:
        return None
    return Activation(name, tuple(getattr(node, f"_saved_{own}") for own in _KNOWN[name][0]))
