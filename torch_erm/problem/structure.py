"""Finding out what kind of function a module is, by running it on a few rows."""

import contextlib
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_erm.hypotheses import Affine, LearnsStatistics, LinearInFeatures
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.problem.activations import RELU, Activation, activation_of
from torch_erm.problem.modules import eval_mode, input_of

_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Alias", "Slice")


@dataclass(frozen=True)
class Structure:
    chain: list[str]
    """The linear layers, if the module is fixed features, then these and `activations`."""
    learners: list[str]
    """Layers that learn statistics, in the order they run."""
    running_buffers: list[str]
    """Buffers that a training pass changes."""
    stochastic: bool
    """Whether a training pass differs from an evaluation, as with dropout or BatchNorm."""
    sparse_layer: str | None = None
    """The one trainable layer, if it is linear and multiplies the sparse rows themselves."""
    activations: tuple[Activation, ...] = ()
    """What stands between each two layers of the chain."""

    @property
    def linear(self) -> bool:
        return len(self.chain) == 1

    def rectified_only(self) -> "Structure":
        """Without the chain, unless all of its activations are ReLUs."""
        return self if set(self.activations) <= {RELU} else replace(self, chain=[], activations=())


class _Call(NamedTuple):
    name: str
    rows_and_features: bool
    source: Any
    node: Any
    outputs: int


def full_name(layer: str, tensor: str) -> str:
    return f"{layer}.{tensor}" if layer else tensor


def _is_linear(layer: nn.Module) -> bool:
    return type(layer).forward in (nn.Linear.forward, LinearInFeatures.forward)


def _learns(layer: nn.Module, held: list[nn.Module]) -> bool:
    if not isinstance(layer, LearnsStatistics):
        return False
    trainable = [p.requires_grad for p in layer.parameters()]
    return all(trainable) if trainable else layer not in held


def find_structure(module: nn.Module, x: Tensor) -> Structure:
    """Trace `module`, which is in its training modes, on the rows `x`."""
    if isinstance(module, Enumerable):
        return Structure([], [], [], False)
    calls: list[_Call] = []
    learners: list[str] = []
    # As BatchNorm does, a layer that the user holds in eval mode keeps its statistics.
    held = [part for part in module.modules() if module.training and not part.training]

    def watch(name: str) -> Any:
        def record(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            # Moving a Polynomial's basis behind trainable layers would discard their fit.
            moving = _is_linear(layer) and args and args[0].requires_grad
            if _learns(layer, held) and not moving and name not in learners:
                learners.append(name)
            if _is_linear(layer) and args and any(p.requires_grad for p in layer.parameters()):
                plain = output.shape[:-1] == (len(x),) and args[0].dim() == 2
                calls.append(_Call(name, plain, args[0].grad_fn, output.grad_fn, output.numel()))

        return record

    with contextlib.ExitStack() as stack, eval_mode(module), torch.enable_grad():
        for name, layer in module.named_modules():
            if _is_linear(layer) or _learns(layer, held):
                stack.enter_context(layer.register_forward_hook(watch(name), prepend=True))
        output = module(x)
    if not output.requires_grad:
        raise ValueError("model's output does not depend on its trainable parameters")
    stochastic, running = _training_differs(module, x, output)
    chain = [] if stochastic else _chain(module, calls, output)
    between = (activation_of(call.source) for call in calls[1 : len(chain)])
    return Structure(chain, learners, running, stochastic, None, tuple(filter(None, between)))


def on_sparse_rows(
    structure: Structure, module: nn.Module, x: Tensor, rows: Tensor | None
) -> Structure:
    """Drop a chain whose features are sparse. `rows` are the sparse rows that `x` stands for."""
    if not structure.chain:
        return structure
    layer = module.get_submodule(structure.chain[0])
    with eval_mode(module):
        features = input_of(module, layer, x)
    if not features.is_sparse:
        return structure
    plain = structure.linear and isinstance(layer, nn.Linear | Affine)
    if plain and rows is not None and features.shape == rows.shape:
        plain = not (features - rows).coalesce().values().any()
        return replace(structure, chain=[], sparse_layer=structure.chain[0] if plain else None)
    return replace(structure, chain=[])


def _chain(module: nn.Module, calls: list[_Call], output: Tensor) -> list[str]:
    """Read the autograd graph, which shows `F.relu` in a user's `forward` as well as `nn.ReLU`."""
    owned = [
        full_name(call.name, name)
        for call in calls
        for name in ("weight", "bias")
        if getattr(module.get_submodule(call.name), name) is not None
    ]
    trainable = [name for name, p in module.named_parameters() if p.requires_grad]
    if sorted(owned) != sorted(trainable) or not all(call.rows_and_features for call in calls):
        return []
    if calls[0].source is not None or output.numel() != calls[-1].outputs:
        return []
    for before, after in itertools.pairwise(calls):
        if not isinstance(module.get_submodule(after.name), nn.Linear | Affine):
            return []
        if after.source is None or activation_of(after.source) is None:
            return []
        if after.source.next_functions[0][0] is not before.node:
            return []
    node: Any = output.grad_fn
    while node is not calls[-1].node:
        if node is None or not node.name().startswith(_RESHAPES):
            return []
        node = node.next_functions[0][0]
    return [call.name for call in calls]


def _training_differs(module: nn.Module, x: Tensor, output: Tensor) -> tuple[bool, list[str]]:
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    random_state = _random_state(x.device)
    with torch.no_grad():
        trained = module(x)
        after = dict(module.named_buffers())
        running = [name for name in before if not _same(before[name], after[name])]
        for name in running:
            after[name].copy_(before[name])
    drew = not torch.equal(random_state, _random_state(x.device))
    return drew or bool(running) or not _same(trained, output), running


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | (a != a)).all()))


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)
