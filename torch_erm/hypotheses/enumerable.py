"""Classes whose empirical risk can be minimised by looking at every behaviour."""

from torch import Tensor, nn

from torch_erm.losses import Loss


class Enumerable(nn.Module):
    """`fit` asks such a class for its minimiser, so it needs no gradients and takes `zero_one`."""

    def minimiser(self, loss: Loss, x: Tensor, y: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """The best parameters for rows `(n, ...)`, targets `(k, n)` and weights `(n,)`."""
        raise NotImplementedError
