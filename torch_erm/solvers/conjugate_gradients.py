"""Newton directions for a linear problem, from products with its features alone."""

import torch
from torch import Tensor

from torch_erm.problem.linear import LinearModel
from torch_erm.stacked import dot

_MOST_STEPS = 1000


def newton_direction(
    model: LinearModel,
    curvatures: Tensor,
    extra: Tensor,
    gradient: Tensor,
    preconditioner: Tensor,
    accuracy: float,
) -> tuple[Tensor, Tensor]:
    """Solve `(Aᵀ curvatures A + diag(extra)) d = -gradient` roughly. Returns `d` and `A d`.

    A member stops once its last step has added under `accuracy²` of the predicted decrease.
    """
    direction, residual = torch.zeros_like(gradient), -gradient
    search = residual * preconditioner
    size, total, rates = dot(residual, search), torch.zeros_like(gradient[:, 0]), None
    going = size > 0
    for step in range(1, _MOST_STEPS + 1):
        scores = model.scores(search)
        bent, pulled = (curvatures * scores[:, None]).sum(2), extra * search
        curvature = (scores * bent).sum((1, 2)) + dot(pulled, search)
        length = torch.where(going & (curvature > 0), size / curvature, 0.0)
        direction.addcmul_(length[:, None], search)
        rates = length[:, None, None] * scores + (0 if rates is None else rates)
        total = total + length * size
        going = going & (step * length * size > accuracy**2 * total)
        if not going.any():
            break
        residual = residual.addcmul_(length[:, None], pulled.add_(model.adjoint(bent)), value=-1)
        shaped = residual * preconditioner
        size, before = dot(residual, shaped), size
        search = shaped.addcmul_(torch.where(going, size / before, 0.0)[:, None], search)
    assert rates is not None
    return direction, rates


def preconditioner_for(model: LinearModel, curvatures: Tensor, extra: Tensor) -> Tensor:
    """The inverse of a diagonal that evens out the Hessian, for `(B, k, n)` curvatures.

    With more features than rows, the Hessian's eigenvalues that matter are those of the rows' own
    Gram matrix. They lie far above the entries of rare features, whose evening out would only
    scatter them.
    """
    assert model.scales is not None
    own = model.curvature_diagonal(curvatures)
    squares = model.scales.square().expand(-1, model.outputs, -1).flatten(1)
    if (extra > 0).any() and model.size > curvatures[0].numel():
        natural = own / squares
        some = natural[:, :: model.size // 10_000 + 1]
        cap = 10 * some.quantile(0.99, 1, keepdim=True)
        bulk = torch.minimum(natural, cap).sum(1, keepdim=True) / curvatures[0].numel()
        own = torch.maximum(own, bulk * squares)
    total = own + extra
    return torch.where(total > 0, 1 / total, 0.0)
