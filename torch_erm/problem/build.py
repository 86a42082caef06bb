"""From a module and its data to the problem that a solver sees."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_erm.data.tables import check_finite
from torch_erm.hypotheses import LinearInFeatures
from torch_erm.losses import Loss, Target
from torch_erm.problem.chain import ChainModel, Units
from torch_erm.problem.coefficients import Coefficients, Piece, Ridge
from torch_erm.problem.design import Design
from torch_erm.problem.functional import FunctionalModel
from torch_erm.problem.layout import Layout, Params
from torch_erm.problem.linear import LinearModel
from torch_erm.problem.model import Model
from torch_erm.problem.modules import float_dtype, input_of, snapshot
from torch_erm.problem.problem import MAX_DENSE_SIZE, Problem
from torch_erm.problem.structure import Structure, full_name
from torch_erm.problem.whitening import Norm, whiten

MAX_WHITENED_SIZE = 6000
"""The largest `min(rows, features)` that is factorised."""


@dataclass
class Statement:
    """What is to be minimised. Tensors have a leading axis of problems."""

    module: nn.Module
    """In eval mode, with its statistics learned."""
    trainee: nn.Module
    structure: Structure
    layout: Layout
    loss: Loss
    outputs: int
    x: Tensor
    targets: Tensor
    weights: Tensor
    strength: Tensor | None
    penalised: list[str]


def layout_of(module: nn.Module, structure: Structure) -> Layout:
    in_chain = [name for layer in _layers(module, structure) for name in layer if name]
    trainable = in_chain or [name for name, p in module.named_parameters() if p.requires_grad]
    return Layout(module, trainable, structure.running_buffers)


def build_problem(statement: Statement, own_coordinates: bool, members: int) -> Problem:
    """`own_coordinates` keeps the module's parameters and dtype, as a torch optimizer expects."""
    s = statement
    dtype = torch.promote_types(float_dtype(s.module), torch.float32)
    if not own_coordinates and (s.structure.linear or s.layout.size <= MAX_DENSE_SIZE):
        dtype = torch.float64
    model: Model
    if not s.structure.chain:
        model = _functional_model(s, dtype, not own_coordinates, members)
        coefficients = _module_coefficients(s, None)
    else:
        features = _features(s, dtype)
        layers = _layers(s.module, s.structure)
        whitens = s.structure.linear and min(features.shape[1:]) <= MAX_WHITENED_SIZE
        if whitens and not own_coordinates and s.penalised != [layers[0][1]]:
            model, coefficients = _linear_model(s, features)
        else:
            model = chain = _chain_model(s, features, dtype, own_coordinates)
            coefficients = _module_coefficients(s, chain.factors())
    targets = s.targets.to(model.dtype) if s.targets.is_floating_point() else s.targets
    ridge = None if s.strength is None else Ridge(s.strength, coefficients)
    convex = s.structure.linear and s.loss.convex
    weights = s.weights.to(model.dtype)
    return Problem(
        model, s.loss, targets, weights, s.outputs, ridge, convex, s.structure.stochastic
    )


def _layers(module: nn.Module, structure: Structure) -> tuple[tuple[str, str | None], ...]:
    return tuple(
        (
            full_name(name, "weight"),
            None if module.get_submodule(name).bias is None else full_name(name, "bias"),
        )
        for name in structure.chain
    )


def _features(s: Statement, dtype: torch.dtype) -> Tensor:
    """`(1, n, d)`: what the first linear layer multiplies."""
    layer = s.module.get_submodule(s.structure.chain[0])
    x = s.x[0]
    features = input_of(s.module, layer, x)
    if isinstance(layer, LinearInFeatures):
        features = layer.features(features if layer.plain else features.to(dtype))
    if features is not x:
        check_finite("the output of the model's fixed layers", features)
    return features[None]


def _linear_model(s: Statement, features: Tensor) -> tuple[LinearModel, Coefficients]:
    layer = s.module.get_submodule(s.structure.chain[0])
    names = _layers(s.module, s.structure)[0]
    exempt = int(names[1] is not None and names[1] not in s.penalised)
    design = Design.centred(features, s.weights) if exempt else Design(features, bool(names[1]))
    matrix = layer.coefficient_matrix() if isinstance(layer, LinearInFeatures) else None
    strength = s.weights.new_zeros(1) if s.strength is None else s.strength
    norm = Norm(strength, None if matrix is None else matrix[None], exempt)
    eps = torch.finfo(float_dtype(s.module)).eps
    targets = s.targets.double() if s.loss.quadratic else None
    whitening = whiten(design, s.weights, s.loss.typical_curvature, norm, eps, targets)
    model = LinearModel.of(design, whitening, s.outputs, names)
    positions = torch.arange(model.size, device=features.device).view(1, s.outputs, -1)
    pieces = [] if s.strength is None else [Piece(positions, matrix=norm.of(model.basis))]
    return model, Coefficients(pieces, model.size)


def _chain_model(
    s: Statement, features: Tensor, dtype: torch.dtype, own_coordinates: bool
) -> ChainModel:
    layers, x = _layers(s.module, s.structure), features.mT
    inputs = outputs = None
    if not own_coordinates:
        # A shift moves into a bias, which must exist and be free of the penalty.
        first, last = (
            bias is not None and bias not in s.penalised for _, bias in layers[:1] + layers[-1:]
        )
        inputs = Units.of(x, s.weights, first)
        x = (x - inputs.shift) / inputs.scale
        if s.loss.target is Target.REAL:
            outputs = Units.of(s.targets, s.weights, last)
    return ChainModel(x.to(dtype).contiguous(), s.layout, layers, inputs, outputs)


def _functional_model(
    s: Statement, dtype: torch.dtype, curvature: bool, members: int
) -> FunctionalModel:
    own = torch.promote_types(float_dtype(s.module), torch.float32)
    model = FunctionalModel(s.module, s.trainee, s.x, s.layout, own)
    small = sum(p.numel() for p in s.module.parameters()) <= 100 * MAX_DENSE_SIZE
    if dtype != own and small and not s.structure.stochastic:
        wide = snapshot(s.module).to(dtype)
        x = s.x.to(dtype) if s.x.is_floating_point() else s.x
        try:
            wide(x[0, :2])
            model = FunctionalModel(wide, wide, x, s.layout, dtype)
        except RuntimeError:
            pass  # Its forward fixes a dtype of its own, so it is solved in that one.
    curvature = curvature and s.layout.size <= MAX_DENSE_SIZE and not s.structure.stochastic
    if curvature or members > 1:
        model = model.probed(model.encode(s.layout.read(s.module)), curvature)
    return model


def _module_coefficients(s: Statement, factors: Params | None) -> Coefficients:
    """The penalised coefficients of a point that holds the parameters, divided by `factors`."""
    if not s.penalised:
        return Coefficients([], s.layout.size)
    device = s.weights.device
    positions = s.layout.unflatten(torch.arange(s.layout.size, device=device)[None])
    plain, pieces = list(s.penalised), []
    for name, layer in s.module.named_modules():
        own = [n for n in (full_name(name, "bias"), full_name(name, "weight")) if n in positions]
        wanted = [n in plain for n in own]
        if not isinstance(layer, LinearInFeatures) or layer.plain or not any(wanted):
            continue
        matrix = layer.coefficient_matrix()
        assert matrix is not None
        if len(own) == 2:
            matrix = matrix[(0 if wanted[0] else 1) : (None if wanted[1] else 1)]
        elif layer.bias is not None:
            matrix = matrix[:1, :1] if own[0].endswith("bias") else matrix[1:, 1:]

        def joined(values: Params, own: list[str] = own, rows: int = layer.out_features) -> Tensor:
            return torch.cat([values[n].reshape(len(values[n]), rows, -1) for n in own], 2)

        scale = None if factors is None else joined(factors)
        pieces.append(Piece(joined(positions), scale, matrix[None]))
        plain = [n for n in plain if n not in own]
    for name in plain:
        factor = None if factors is None else factors[name].flatten(1)[:, None]
        pieces.append(Piece(positions[name].reshape(1, 1, -1), factor))
    return Coefficients(pieces, s.layout.size)
