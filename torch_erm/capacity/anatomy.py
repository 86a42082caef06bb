"""What theory can use about a module: its layers, and which of its parts depend on data."""

import contextlib
import itertools
import math
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.capacity.bounds import log_sauer_shelah
from torch_erm.hypotheses import (
    Affine,
    FiniteClass,
    LearnsStatistics,
    LinearInFeatures,
    Polynomial,
    PolynomialFeatures,
    PolynomialKernelMachine,
    RandomFourierMachine,
    RBFMachine,
    Standardize,
)
from torch_erm.hypotheses.enumerable import Enumerable
from torch_erm.hypotheses.monomials import Terms
from torch_erm.problem.modules import input_of, snapshot
from torch_erm.problem.structure import Structure, find_structure, full_name
from torch_erm.training.inputs import PROBE_ROWS
from torch_erm.training.outputs import join_outputs

KernelMachine = RBFMachine | PolynomialKernelMachine
_Setting = Number | str | torch.dtype | torch.device | None


@dataclass(frozen=True)
class Anatomy:
    module: nn.Module
    """In eval mode."""
    structure: Structure
    outputs: int
    learned: list[nn.Module]
    """The layers whose buffers may come from the training rows."""
    preamble: list[nn.Module]
    """The `Standardize` and `PolynomialFeatures` layers that lead straight to the first layer."""
    from_inputs: bool
    """Whether nothing else lies between the inputs and the first layer."""

    @classmethod
    def of(cls, module: nn.Module, x: Tensor) -> "Anatomy":
        x = x[:PROBE_ROWS]
        with torch.enable_grad():
            whole = module(x)
        output = join_outputs(None, None, whole)
        if not output.requires_grad or output is not whole or isinstance(module, Enumerable):
            structure = Structure([], [], [], False)
        else:
            structure = find_structure(module, x).rectified_only()
        outputs = output.numel() // len(x)
        if not structure.chain:
            return cls(module, structure, outputs, [], [], False)
        preamble, source = _preamble(module, module.get_submodule(structure.chain[0]), x)
        untouched = source.numel() == x.numel() and source.data_ptr() == x.data_ptr()
        return cls(module, structure, outputs, _learned(module, x), preamble, untouched)

    @property
    def layers(self) -> list[Any]:
        """The linear layers, if the module is fixed features, then these with ReLUs between."""
        return [self.module.get_submodule(name) for name in self.structure.chain]

    @property
    def standardised(self) -> bool:
        return any(isinstance(layer, Standardize) for layer in self.preamble)

    @property
    def harmless_to_counts(self) -> list[nn.Module]:
        """Shifting or scaling the inputs of polynomials leaves the same set of functions."""
        return [*self.preamble, *(layer for layer in self.layers if isinstance(layer, Polynomial))]

    @property
    def harmless_to_norms(self) -> list[nn.Module]:
        """These are measured by monomials and by the kernel, which no data change."""
        return [layer for layer in self.layers if isinstance(layer, Polynomial | KernelMachine)]

    def dependence(self, harmless: list[nn.Module]) -> str | None:
        """Why the class depends on data, if it does through any layer but these."""
        for layer in self.learned:
            if layer not in harmless:
                part = "centres" if isinstance(layer, KernelMachine) else "statistics"
                name = type(layer).__name__
                return f"the class is not fixed in advance: the {part} of {name} come from data"
        return None

    @property
    def stored(self) -> list[str]:
        """Frozen parameters, buffers and attributes, which data may have shaped."""
        known = LearnsStatistics | KernelMachine | RandomFourierMachine | Terms
        return [
            full_name(layer_name, name)
            for layer_name, layer in self.module.named_modules()
            for name, value in (
                *layer.named_parameters(recurse=False),
                *(() if isinstance(layer, known) else _state(layer)),
            )
            if _holds_data(value)
        ]

    @property
    def absorbs_scaling(self) -> bool:
        """Whether shifting and scaling each input leaves the class as it is, but for a bias."""
        if isinstance(self.module, Enumerable):
            return not isinstance(self.module, FiniteClass)
        return self.from_inputs and isinstance(self.layers[0], nn.Linear | Affine | Polynomial)

    @property
    def polynomial(self) -> bool:
        """Whether the class is all the polynomials of some degree, with or without a constant."""
        if not (self.structure.linear and self.absorbs_scaling):
            return False
        expansions = [*self.preamble, *self.layers]
        return sum(isinstance(e, Polynomial | PolynomialFeatures) for e in expansions) <= 1

    @property
    def dimension(self) -> int:
        """The number of weights of one unit of the first layer, its bias included."""
        first = self.layers[0]
        return first.weight.shape[1] + (first.bias is not None)

    def features(self, x: Tensor) -> Tensor:
        """What the first layer's `coefficients` multiply: on a `Polynomial`, the monomials."""
        first = self.layers[0]
        inputs = input_of(self.module, first, x).double()
        if isinstance(first, Polynomial):
            return PolynomialFeatures(first.in_features, first.degree).to(x.device)(inputs)
        return first.features(inputs).double() if isinstance(first, LinearInFeatures) else inputs

    def coefficients(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each layer's weight and bias, as a constraint sees them."""
        found = []
        for layer in self.layers:
            weight, bias = layer.weight.detach().double(), layer.bias
            bias = None if bias is None else bias.detach().double()
            if isinstance(layer, Polynomial) and bias is None:
                weight = weight @ layer.coefficient_matrix().T
            elif isinstance(layer, Polynomial) and bias is not None:
                both = torch.column_stack([bias, weight]) @ layer.coefficient_matrix().T
                weight, bias = both[:, 1:], both[:, 0]
            found.append((weight, bias))
        return found

    def log_growth(self, n: int, shifted: bool = False) -> float:
        """At least the logarithm of the number of patterns of 0-1 errors on n labelled rows.

        `shifted` lets the class hold every shift of its inputs too.
        """
        if isinstance(self.module, Enumerable):
            return min(math.log(self.module.most_behaviours(n)), n * math.log(2))
        if not self.layers:
            return n * math.log(2)
        first, *later = self.layers
        constant = first.bias is not None or shifted
        width = first.weight.shape[1] + constant
        # An error is decided by comparing the true class with each of the others.
        rivals = max(self.outputs - 1, 1)
        if not later and constant and self.outputs == 1:
            return math.log(2) + log_sauer_shelah(n - 1, width - 1)
        if not later:
            return min(log_sauer_shelah(n * rivals, width * rivals), n * math.log(2))
        units, total = len(first.weight), len(first.weight) * log_sauer_shelah(n, width)
        if len(later) == 1:
            # Given which units are active, the net is linear in products of its weights.
            total += log_sauer_shelah(n * rivals, (units * width + 1) * rivals)
            return min(total, n * math.log(2))
        sizes = (sum(p.numel() for p in layer.parameters()) for layer in later)
        weights = list(itertools.accumulate(sizes, initial=units * width))[1:]
        signs = [len(layer.weight) for layer in later[:-1]] + [rivals]
        for depth, (count, own) in enumerate(zip(weights, signs, strict=True), 2):
            total += _log_sign_patterns(n * own, count, depth)
        return min(total, n * math.log(2))

    @property
    def countable(self) -> bool:
        """Whether `log_growth` knows more than that there are at most 2ⁿ patterns."""
        return isinstance(self.module, Enumerable) or bool(self.layers)


def _state(layer: nn.Module) -> list[tuple[str, Any]]:
    """Its buffers and, for a class that the user wrote, its attributes."""
    buffers, common = list(layer.named_buffers(recurse=False)), vars(nn.Module())
    if type(layer).__module__.partition(".")[0] in ("torch", "torch_erm"):
        return buffers
    return buffers + [(name, value) for name, value in vars(layer).items() if name not in common]


def _holds_data(value: Any) -> bool:
    """Whether it is more than a setting: an array, say, or a fitted scaler."""
    if isinstance(value, Tensor):
        return not value.requires_grad
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_data, value.values() if isinstance(value, dict) else value))
    return not (callable(value) or isinstance(value, _Setting))


def _log_sign_patterns(polynomials: int, variables: int, degree: int) -> float:
    """Warren's bound, in Anthony and Bartlett's form."""
    every = polynomials * math.log(2)
    if polynomials < variables:
        return every
    each = math.log(2 * math.e * polynomials * degree / variables)
    return min(math.log(2) + variables * each, every)


def _learned(module: nn.Module, x: Tensor) -> list[nn.Module]:
    trainee = snapshot(module).train()
    rows = x if len(x) > 1 else torch.cat([x, x])  # BatchNorm cannot train on one row.
    running = {name.rpartition(".")[0] for name in find_structure(trainee, rows).running_buffers}
    return [
        layer
        for name, layer in module.named_modules()
        if name in running or isinstance(layer, LearnsStatistics | KernelMachine)
    ]


def _preamble(module: nn.Module, first: nn.Module, x: Tensor) -> tuple[list[nn.Module], Tensor]:
    """Follow the first layer's input back through known layers, and return where that ends."""
    made: dict[int, tuple[nn.Module, Tensor, Tensor, int]] = {}
    runs: list[nn.Module] = []

    def record(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        made[id(output)] = (layer, args[0], output, output._version)
        runs.append(layer)

    version = x._version
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if type(layer) in (Standardize, PolynomialFeatures):
                stack.enter_context(layer.register_forward_hook(record, prepend=True))
        source = input_of(module, first, x)
    found = []
    while id(source) in made:
        layer, before, _, own_version = made[id(source)]
        if source._version != own_version or runs.count(layer) > 1:
            break
        found.append(layer)
        source = before
    return found, source if x._version == version else source.clone()
