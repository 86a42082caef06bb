"""A module's outputs as a twice-differentiable function of one flat float64 vector."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_erm.hypotheses import LearnsStatistics, LinearInFeatures
from torch_erm.implicit.autograd import carries_derivative, leaf, pull_back
from torch_erm.losses.adapters import tensors_with_graph
from torch_erm.problem.layout import Layout, Params
from torch_erm.problem.modules import activations_per_row, float_dtype, input_of, snapshot, try_cast
from torch_erm.problem.statement import Statement
from torch_erm.problem.structure import full_name
from torch_erm.training.inputs import PROBE_ROWS

_SPARSE_ROW_COST = 256


class Hypothesis:
    """Outputs are `(k, n)`, on rows that `read` has prepared."""

    linear: bool
    dtype = torch.float64
    """The precision of the arithmetic."""
    row_cost: int
    """About how many numbers a pass holds for each row."""

    def __init__(self, s: Statement, module: nn.Module) -> None:
        self.module, self.layout = module, Layout(module, s.layout.trainable, ())

    def read(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def outputs(self, theta: Tensor, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def linearise(self, theta: Tensor, rows: Tensor) -> "Linearisation":
        raise NotImplementedError

    def named(self, theta: Tensor) -> Params:
        return {name: own[0] for name, own in self.layout.unflatten(theta[None]).items()}

    def coefficient_matrix(self, layer: nn.Module) -> Tensor | None:
        mapped = isinstance(layer, LinearInFeatures) and layer.maps_coefficients
        return layer.coefficient_matrix()[None] if mapped else None  # type: ignore[operator]


class Linearisation:
    """Outputs on some rows, and products with their Jacobian."""

    def __init__(self, hypothesis: Hypothesis, theta: Tensor, rows: Tensor) -> None:
        self.hypothesis, self.rows, self.theta = hypothesis, rows, leaf(theta)
        self.traced = hypothesis.outputs(self.theta, rows)
        self.scores = self.traced.detach()
        self.entries = len(rows) * hypothesis.row_cost + len(theta)

    def pull(self, slopes: Tensor) -> Tensor:
        """`(m, k, n)` to `(m, P)`."""
        return pull_back(self.traced, self.theta, slopes, self.entries)

    def push(self, moves: Tensor) -> Tensor:
        """`(m, P)` to `(m, k, n)`. The backward pass is linear, so its own is its transpose."""
        slopes = leaf(torch.zeros_like(self.scores))
        (pulled,) = torch.autograd.grad(self.traced, self.theta, slopes, create_graph=True)
        return pull_back(pulled, slopes, moves, self.entries)


class _ExactLinearisation(Linearisation):
    def push(self, moves: Tensor) -> Tensor:
        return self.hypothesis.outputs(moves, self.rows)


class Linear(Hypothesis):
    """Its rows are the features of the one trainable layer."""

    linear = True

    def __init__(self, s: Statement, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(s, module)
        self.layer, self.input_dtype = module.get_submodule(s.structure.chain[0]), dtype
        self.shape = self.layout.shapes[s.layers[0][0]]
        self.row_cost = self.shape[0]

    def read(self, x: Tensor) -> Tensor:
        if self.layer is not self.module:
            x = _layer_input(self.module, self.layer, x.to(self.input_dtype))
        if isinstance(self.layer, LinearInFeatures):
            x = self.layer.features(x.double())
        return x.double()

    def outputs(self, theta: Tensor, rows: Tensor) -> Tensor:
        """`theta` may be a stack of vectors."""
        size, (outputs, width) = self.shape.numel(), self.shape
        stack = theta.shape[:-1]
        scores = theta[..., :size].reshape(stack.numel() * outputs, width) @ rows.T
        scores = scores.view(*stack, outputs, len(rows))
        return scores + theta[..., size:, None] if theta.shape[-1] > size else scores

    def linearise(self, theta: Tensor, rows: Tensor) -> Linearisation:
        return _ExactLinearisation(self, theta, rows)


class Network(Hypothesis):
    """Any module. It is run in float64 if `widen` says so and its `forward` allows."""

    linear = False

    def __init__(
        self, s: Statement, module: nn.Module, dtype: torch.dtype, x: Tensor, widen: bool
    ) -> None:
        self.input_dtype, self.row_cost = dtype, activations_per_row(module, x)
        if s.structure.sparse_layer is not None:
            self.row_cost = s.outputs + _SPARSE_ROW_COST
        if widen and float_dtype(module) != torch.float64:
            wide = torch.float64 if dtype.is_floating_point else dtype
            if try_cast(module, torch.float64, x[:PROBE_ROWS].detach().to(wide)):
                self.input_dtype = wide
        super().__init__(s, module)
        self.dtype = float_dtype(module)
        names = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
        # Tied weights have one name and several places.
        self.places = [
            (part._parameters, key, names[id(p)])
            for part in module.modules()
            for key, p in part._parameters.items()
            if id(p) in names
        ]

    def read(self, x: Tensor) -> Tensor:
        return x

    def outputs(self, theta: Tensor, rows: Tensor) -> Tensor:
        own = {name: t.to(self.layout.dtypes[name]) for name, t in self.named(theta).items()}
        for parameters, key, name in self.places:
            parameters[key] = own[name]  # type: ignore[assignment]
        # The fused attention and recurrent kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            return self.module(rows.to(self.input_dtype)).reshape(len(rows), -1).T.double()

    def linearise(self, theta: Tensor, rows: Tensor) -> Linearisation:
        return Linearisation(self, theta, rows)


def _layer_input(module: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
    """What `layer` receives, with its graph if anything before it has one."""
    if layer is module:
        return x
    if not carries_derivative(x) and not any(map(carries_derivative, module.buffers())):
        return input_of(module, layer, x)
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        module(x)
    return seen[0]


def linked_copy(module: nn.Module, original: nn.Module) -> nn.Module:
    """A copy of `module` that shares `original`'s tensors that have a graph but are not fitted."""
    own, fitted = snapshot(module), {id(p) for p in original.parameters()}
    attributes = [vars(part) for part in original.modules()]
    if all(id(tensor) in fitted for tensor in tensors_with_graph(attributes)):
        return own
    for source, part in zip(original.modules(), own.modules(), strict=True):
        for key, value in vars(source).items():
            if key != "_parameters" and list(tensors_with_graph(value)):
                vars(part)[key] = copy.copy(value) if isinstance(value, dict) else value
    return own


def learn_statistics(module: nn.Module, learners: list[str], x: Tensor, weights: Tensor) -> Params:
    """Learn the layers' statistics as functions of the rows and their weights, and return them."""
    learned: Params = {}
    parameters = [p for p in module.parameters() if p.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    for name in learners:
        layer = module.get_submodule(name)
        assert isinstance(layer, LearnsStatistics)
        layer.learn_statistics(_layer_input(module, layer, x), weights)
        learned |= {full_name(name, key): own for key, own in layer.named_buffers(recurse=False)}
    for parameter in parameters:
        parameter.requires_grad_(True)
    return learned
