"""What is to be minimised, for B fits, before any choice of coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

from torch_erm.data.tables import check_finite
from torch_erm.hypotheses import LinearInFeatures
from torch_erm.losses import Loss
from torch_erm.penalties import Constraint, Penalty
from torch_erm.problem.buffers import with_each_buffers
from torch_erm.problem.layout import Layout, Params, load, named_tensors
from torch_erm.problem.modules import input_of, learn_statistics
from torch_erm.problem.structure import Structure, full_name
from torch_erm.stacked import Stacked


@dataclass
class Sample(Stacked):
    x: Tensor
    """`(B, n, ...)`."""
    y: Tensor
    """`(B, k, n)`."""
    weights: Tensor
    """`(B, n)`, summing to 1. A fit with fewer rows is padded with rows of weight zero."""

    @property
    def rows(self) -> int:
        return self.weights.shape[1]

    def without_idle_rows(self) -> Self:
        """Drop rows that no fit weights, so that they cannot reach any statistic."""
        if self.weights.all():
            return self
        kept = self.weights.any(0)
        return self.replace(x=self.x[:, kept], y=self.y[..., kept], weights=self.weights[:, kept])

    def mean(self, loss: Loss, scores: Tensor) -> Tensor:
        """`(B,)` risks of `(B, k, n)` scores, computed in float64."""
        values = loss.values(scores.double(), loss.as_targets(self.y, torch.float64))
        return (values.masked_fill(self.weights == 0, 0) * self.weights).sum(1)


@dataclass
class Statement(Stacked):
    module: nn.Module
    """The fit's own copy, in eval mode."""
    trainee: nn.Module
    """The same in the user's training modes, or `module` if these make no difference."""
    structure: Structure
    layout: Layout
    loss: Loss
    outputs: int
    train: Sample
    seeds: Tensor
    penalty: Penalty | None
    penalised: tuple[str, ...]
    constraint: Constraint | None
    constrained: tuple[str, ...]
    statistics: Params = field(default_factory=dict)
    """The buffers that each fit learned from its training rows."""

    @property
    def layers(self) -> tuple[tuple[str, str | None], ...]:
        return chain_parameters(self.module, self.structure)

    @property
    def proximal(self) -> bool:
        """Whether there is a constraint, or a penalty that is not quadratic."""
        return self.constraint is not None or not (self.penalty is None or self.penalty.quadratic)

    @property
    def convex_in_weights(self) -> bool:
        """Whether the objective of a linear model would be convex."""
        parts = self.loss, self.penalty, self.constraint
        return all(part.convex for part in parts if part is not None)

    @property
    def own_statistics(self) -> int:
        """How many sets of statistics there are: one per fit, or one."""
        return max((len(values) for values in self.statistics.values()), default=1)

    def is_free(self, name: str | None) -> bool:
        return name is not None and name not in self.penalised + self.constrained

    def with_statistics(self) -> Self:
        learners, train = self.structure.learners, self.train
        if not learners:
            return self
        tensors = named_tensors(self.module)
        names = [
            full_name(layer, name)
            for layer in learners
            for name, _ in self.module.get_submodule(layer).named_buffers(recurse=False)
        ]

        def learn(x: Tensor, weights: Tensor) -> Tensor:
            learn_statistics(self.module, learners, x, weights)
            now = named_tensors(self.module)
            return torch.cat([now[name].flatten().double() for name in names])

        fits = max(len(train.x), len(train.weights))
        blank = {name: tensors[name].expand(fits, *tensors[name].shape).clone() for name in names}
        flat = with_each_buffers(self.module, blank, learn, train.x, train.weights)
        parts = zip(blank.items(), flat.split([tensors[n].numel() for n in names], 1), strict=True)
        learned = {name: part.to(like).reshape(like.shape) for (name, like), part in parts}
        load(tensors, learned)
        return self.replace(statistics=learned)

    def for_each_statistics(self, compute: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
        """`compute` of each fit's entry in `stacks`, with the module holding its statistics."""
        return with_each_buffers(self.module, self.statistics, compute, *stacks)

    def features(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """`(B, n, d)`: what the first linear layer multiplies, for inputs `(B, n, ...)`."""
        layer = self.module.get_submodule(self.structure.chain[0])

        def of_rows(rows: Tensor) -> Tensor:
            found = input_of(self.module, layer, rows)
            if isinstance(layer, LinearInFeatures):
                found = layer.features(found if layer.plain else found.to(dtype))
            return found

        if self.own_statistics == 1:
            found = self.for_each_statistics(of_rows, x.flatten(0, 1)[None])[0]
            found = found.unflatten(0, x.shape[:2])
        else:
            found = self.for_each_statistics(of_rows, x)
        if found.data_ptr() != x.data_ptr() and not found.sum().isfinite():
            for own in found:
                check_finite("the output of the model's fixed layers", own)
        return found

    def coefficient_matrices(self, layer: nn.Module) -> Tensor | None:
        """`(B, D, D)`: each fit's map from a layer's weights to what a penalty sees."""
        if not isinstance(layer, LinearInFeatures) or not layer.maps_coefficients:
            return None
        return self.for_each_statistics(layer.coefficient_matrix)


def chain_parameters(module: nn.Module, structure: Structure) -> tuple[tuple[str, str | None], ...]:
    """The weight and bias names of each linear layer of a chain."""
    return tuple(
        (
            full_name(name, "weight"),
            None if module.get_submodule(name).bias is None else full_name(name, "bias"),
        )
        for name in structure.chain
    )


def layout_of(module: nn.Module, structure: Structure) -> Layout:
    in_chain = [name for layer in chain_parameters(module, structure) for name in layer if name]
    trainable = in_chain or [name for name, p in module.named_parameters() if p.requires_grad]
    return Layout(module, trainable, structure.running_buffers)
