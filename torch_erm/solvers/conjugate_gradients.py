"""Conjugate gradients, and Newton directions from products with a problem's features alone."""

import torch
from torch import Tensor

from torch_erm.problem.linear import LinearModel
from torch_erm.stacked import inner

_MOST_STEPS = 1000


class Recurrence:
    """A stack of solves. The caller multiplies by `search`, and says which are still `going`."""

    def __init__(self, right: Tensor, preconditioner: Tensor | float = 1.0) -> None:
        """`right` is overwritten by the residual."""
        self.solution, self.residual = torch.zeros_like(right), right
        self.search, self.preconditioner = right * preconditioner, preconditioner
        # On long vectors, fresh memory costs more than the arithmetic.
        self._shaped = torch.empty_like(right)
        self.size = inner(right, self.search)
        """The residual's squared norm under the preconditioner."""

    def advance(self, curvature: Tensor, going: Tensor) -> Tensor:
        """Step along `search`, given the curvature along it, and return the step's length."""
        length = torch.where(going & (curvature > 0), self.size / curvature, 0.0)
        self.solution.addcmul_(length[:, None], self.search)
        return length

    def turn(self, length: Tensor, product: Tensor, going: Tensor) -> None:
        """Find the next `search`, given the matrix times the last."""
        self.residual.addcmul_(length[:, None], product, value=-1)
        shaped = torch.mul(self.residual, self.preconditioner, out=self._shaped)
        self.size, before = inner(self.residual, shaped), self.size
        memory = torch.where(going, self.size / before, 0.0)
        self.search, self._shaped = shaped.addcmul_(memory[:, None], self.search), self.search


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
    run, pulled = Recurrence(-gradient, preconditioner), torch.empty_like(gradient)
    total, rates, going = torch.zeros_like(run.size), None, run.size > 0
    for step in range(1, _MOST_STEPS + 1):
        scores = model.scores(run.search)
        bent = (curvatures * scores[:, None]).sum(2)
        torch.mul(extra, run.search, out=pulled)
        length = run.advance((scores * bent).sum((1, 2)) + inner(pulled, run.search), going)
        rates = length[:, None, None] * scores + (0 if rates is None else rates)
        total = total + length * run.size
        going = going & (step * length * run.size > accuracy**2 * total)
        if not going.any():
            break
        run.turn(length, pulled.add_(model.adjoint(bent)), going)
    assert rates is not None
    return run.solution, rates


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
