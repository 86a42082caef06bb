"""From a statement to the problem that a solver sees: the choice of coordinates."""

import torch
from torch import Tensor

from torch_erm.losses import Target
from torch_erm.problem.chain import ChainModel, Units
from torch_erm.problem.coefficients import Coefficients, Piece, Ridge, Term, coefficients_of
from torch_erm.problem.compression import compress
from torch_erm.problem.design import Design, row_blocks
from torch_erm.problem.functional import FunctionalModel
from torch_erm.problem.layout import Params
from torch_erm.problem.linear import LinearModel
from torch_erm.problem.model import Model
from torch_erm.problem.modules import float_dtype, snapshot, try_cast
from torch_erm.problem.problem import MAX_DENSE_SIZE, Problem
from torch_erm.problem.statement import Statement
from torch_erm.problem.whitening import Norm, whiten

MAX_WHITENED_SIZE = 6000
"""The largest `min(rows, features)` that is factorised."""


def build_problem(
    s: Statement, own_coordinates: bool, members: int, model: Model | None = None
) -> Problem:
    """`own_coordinates` keeps the module's parameters and dtype, as a torch optimizer expects.

    A given `model` is used in place of the one that the statement's structure would pick.
    """
    targets, weights = s.train.y, s.train.weights
    if model is None:
        model = _choose_model(s, own_coordinates, members)
        if (
            isinstance(model, LinearModel)
            and s.proximal
            and s.loss.quadratic
            and s.train.rows > 2 * (model.design.width + s.outputs)
        ):
            model.design, targets, weights = compress(model.design, targets.double(), weights)

    ridge = penalty = constraint = None
    if s.penalty is not None and s.penalty.quadratic:
        ridge = _ridge(s, model)
    elif s.penalty is not None:
        penalty = Term(s.penalty, _coefficients(s, model, s.penalised))
    if s.constraint is not None:
        constraint = Term(s.constraint, _coefficients(s, model, s.constrained))
    return Problem(
        model=model,
        loss=s.loss,
        targets=s.loss.as_targets(targets, model.dtype),
        weights=weights.to(model.dtype),
        outputs=s.outputs,
        seeds=s.seeds,
        ridge=ridge,
        penalty=penalty,
        constraint=constraint,
        convex=s.convex_in_weights and (s.structure.linear or isinstance(model, LinearModel)),
        stochastic=s.structure.stochastic,
    )


def _choose_model(s: Statement, own_coordinates: bool, members: int) -> Model:
    dtype = _own_dtype(s)
    if not own_coordinates and (s.structure.linear or s.layout.size <= MAX_DENSE_SIZE):
        dtype = torch.float64
    if not s.structure.chain:
        return _functional_model(s, s.train.x, dtype, not own_coordinates, members)
    features = s.features(s.train.x, dtype)
    weight_is_penalised = not s.penalised or s.layers[0][0] in s.penalised
    if not s.structure.linear or own_coordinates:
        return _chain_model(s, features, dtype, own_coordinates)
    if s.proximal:
        return _standardised_model(s, features)
    if min(features.shape[1:]) <= MAX_WHITENED_SIZE and weight_is_penalised:
        return _whitened_model(s, features)
    return _chain_model(s, features, dtype, False)


def scores_of(s: Statement, params: Params, x: Tensor) -> Tensor:
    """`(B, k, n)`: each fit's outputs on inputs `(B, n, ...)`, in the module's own precision."""
    dtype, members = _own_dtype(s), max(len(value) for value in params.values())
    model: Model
    if s.structure.chain:
        columns = s.features(x, dtype).to(dtype).mT
        model = ChainModel(columns, s.layout, s.layers, s.structure.activations, None, None)
    else:
        model = _functional_model(s, x, dtype, False, members)

    def outputs(own: Model, point: Tensor) -> Tensor:
        blocks = row_blocks(x.shape[1], own.rows_per_block(len(point), False))
        return torch.cat([own.linearise(point, rows, False).outputs for rows in blocks], -1)

    point = model.encode(params)
    if model.vectorised:
        return outputs(model, point)
    return torch.cat([outputs(model.select(b), point[b]) for b in torch.arange(members).split(1)])


def _own_dtype(s: Statement) -> torch.dtype:
    return torch.promote_types(float_dtype(s.module), torch.float32)


def _strength(s: Statement) -> Tensor:
    weights = s.train.weights
    return weights.new_zeros(1) if s.penalty is None else s.penalty.strength[:, 0].to(weights)


def _design(s: Statement, features: Tensor) -> Design:
    bias = s.layers[0][1]
    return (
        Design.centred(features, s.train.weights)
        if s.is_free(bias)
        else Design(features, bool(bias))
    )


def _norm(s: Statement, matrices: Tensor | None, roots: Tensor | None) -> Norm:
    if roots is not None:
        roots = torch.nn.functional.pad(roots, (int(s.layers[0][1] is not None), 0), value=1.0)
        matrices = torch.diag_embed(roots) if matrices is None else roots[..., None] * matrices
    return Norm(_strength(s), matrices, int(s.is_free(s.layers[0][1])))


def _root_shares(s: Statement) -> Tensor | None:
    """Never quite zero, so that the map to the coefficients has an inverse."""
    if s.penalty is None or s.penalty.shares is None:
        return None
    return s.penalty.shares.to(s.train.weights).clamp(min=1e-60).sqrt()


def _ridge(s: Statement, model: Model) -> Ridge:
    coefficients, roots = _coefficients(s, model, s.penalised), _root_shares(s)
    whitened = isinstance(model, LinearModel) and model.whitened is not None
    return Ridge(
        _strength(s), coefficients if roots is None or whitened else coefficients.scaled(roots)
    )


def _whitened_model(s: Statement, features: Tensor) -> LinearModel:
    matrices = s.coefficient_matrices(s.module.get_submodule(s.structure.chain[0]))
    roots, rescaling = _root_shares(s), None
    if roots is not None and matrices is None and features.shape[1] < features.shape[2]:
        # Strengths of their own are a rescaling of the features, which needs no square matrix.
        features, rescaling, roots = features / roots[:, None], roots, None
    design, norm = _design(s, features), _norm(s, matrices, roots)
    eps, targets = (
        torch.finfo(float_dtype(s.module)).eps,
        s.train.y.double() if s.loss.quadratic else None,
    )
    whitening = whiten(design, s.train.weights, s.loss.typical_curvature, norm, eps, targets)
    model = LinearModel.whitening(design, whitening, norm, s.outputs, s.layers[0])
    if rescaling is None:
        return model
    basis = whitening.basis.clone()
    basis[:, design.intercept :] /= rescaling[..., None]
    shift = None if design.shift is None else design.shift * rescaling[:, None]
    return model.replace(whitened=whitening.replace(basis=basis), shift=shift)


def _standardised_model(s: Statement, features: Tensor) -> LinearModel:
    return LinearModel.standardising(_design(s, features), s.train.weights, s.outputs, s.layers[0])


def _chain_model(s: Statement, features: Tensor, dtype: torch.dtype, own: bool) -> ChainModel:
    x, weights, inputs, outputs = features.mT, s.train.weights, None, None
    if not own:
        # A shift moves into a bias, which must exist and be free.
        inputs = Units.of(x, weights, s.is_free(s.layers[0][1]))
        x = (x - inputs.shift) / inputs.scale
        if s.loss.target is Target.REAL:
            outputs = Units.of(s.train.y, weights, s.is_free(s.layers[-1][1]))
    x = x.to(dtype).contiguous()
    return ChainModel(x, s.layout, s.layers, s.structure.activations, inputs, outputs)


def _functional_model(
    s: Statement, x: Tensor, dtype: torch.dtype, curvature: bool, members: int
) -> FunctionalModel:
    model = FunctionalModel.of(s.module, s.trainee, x, s.statistics, s.layout, _own_dtype(s))
    small = sum(p.numel() for p in s.module.parameters()) <= 100 * MAX_DENSE_SIZE
    if dtype != model.dtype and small and not s.structure.stochastic:
        wide = snapshot(s.module)
        x = x.to(dtype) if x.is_floating_point() else x
        statistics = {name: value.to(dtype) for name, value in s.statistics.items()}
        if try_cast(wide, dtype, x[0, :2]):
            model = FunctionalModel.of(wide, wide, x, statistics, s.layout, dtype)
    curvature = curvature and s.layout.size <= MAX_DENSE_SIZE and not s.structure.stochastic
    if curvature or members > 1:
        model = model.probed(model.encode(s.layout.read(s.module)), curvature)
    return model


def _coefficients(s: Statement, model: Model, names: tuple[str, ...]) -> Coefficients:
    """The coefficients of the named parameters, as a map of the model's coordinates."""
    indices = torch.arange(model.size, device=s.train.weights.device)[None]
    if isinstance(model, LinearModel) and model.penalty_root is not None:
        return Coefficients(
            [Piece(indices.view(1, s.outputs, -1), None, model.penalty_root)], model.size
        )
    return coefficients_of(
        s.module,
        names,
        model.positions(indices),
        model.factors(),
        s.coefficient_matrices,
        model.size,
    )
