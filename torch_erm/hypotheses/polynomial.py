"""Polynomials in any number of variables."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_erm.hypotheses.linear import LinearInFeatures
from torch_erm.hypotheses.monomials import Terms
from torch_erm.hypotheses.standardize import LearnsStatistics


class PolynomialFeatures(nn.Module):
    """The monomials of total degree 1 to `degree`, without the constant.

    >>> PolynomialFeatures(2, 2)(torch.tensor([[2.0, 3.0]]))
    tensor([[2., 3., 4., 6., 9.]])
    """

    def __init__(self, in_features: int, degree: int) -> None:
        super().__init__()
        self.terms = Terms(in_features, degree)
        self.in_features, self.degree = self.terms.in_features, self.terms.degree
        self.out_features = self.terms.count

    def forward(self, x: Tensor) -> Tensor:
        x = self.terms.checked(self, x)
        powers = torch.stack([x**power for power in range(self.degree + 1)], -1)
        return self.terms.evaluate(powers, powers)

    def extra_repr(self) -> str:
        return f"{self.in_features}, degree={self.degree}"


class Polynomial(LinearInFeatures, LearnsStatistics):
    """Polynomials of total degree at most `degree`.

    `.weight` and `.bias` refer to Chebyshev polynomials on the range of the training rows,
    which stay well conditioned where monomials do not. Read `.coefficients()` instead.
    """

    maps_coefficients = True
    centre: Tensor
    radius: Tensor

    def __init__(
        self, in_features: int, degree: int, out_features: int = 1, bias: bool = True
    ) -> None:
        terms = Terms(in_features, degree)
        if terms.degree == 0 and not bias:
            raise ValueError("degree 0 with bias=False leaves no coefficient to fit")
        super().__init__(terms.in_features, terms.count, out_features, bias)
        self.terms, self.degree = terms, terms.degree
        self.register_buffer("centre", torch.zeros(self.in_features))
        self.register_buffer("radius", torch.ones(self.in_features))

    def learn_statistics(self, x: Tensor, weights: Tensor) -> None:
        x = self.terms.checked(self, x).double().reshape(len(weights), -1, self.in_features)
        idle = (weights == 0)[:, None, None]
        low, high = x.where(~idle, torch.inf).amin((0, 1)), x.where(~idle, -torch.inf).amax((0, 1))
        self.centre.copy_((low + high) / 2)
        radius = torch.maximum(high - self.centre, self.centre - low)
        self.radius.copy_(torch.where(high > low, radius, high.abs().clamp(min=1)))

    def features(self, x: Tensor) -> Tensor:
        x = self.terms.checked(self, x)
        x = x.to(torch.promote_types(x.dtype, self.centre.dtype))
        centred = x - self.centre

        def times(values: Tensor, shift: Tensor) -> Tensor:
            return values * (centred if shift is self.centre else x - shift)

        first, others = self._tables(torch.ones_like(x), times, self.centre, self.radius)
        if self.in_features == 1:
            return first[1:, ..., 0].movedim(0, -1)
        return self.terms.evaluate(first.movedim(0, -1), others.movedim(0, -1))

    def _tables(
        self, one: Tensor, times: Callable[[Tensor, Tensor], Tensor], centre: Tensor, radius: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each variable's basis functions, for a term's first factor and for its others.

        `times(f, c)` is `f · (x - c)`, so one recurrence serves values and coefficients alike.
        """
        series = [one, times(one, centre) / radius]
        while len(series) <= self.degree:
            series.append(times(series[-1], centre) / (radius / 2) - series[-2])
        chebyshev = torch.stack(series[: self.degree + 1])
        if self.bias is not None:
            return chebyshev, chebyshev
        # Without a constant term, every basis function must vanish at the origin.
        through_origin = times(chebyshev[:-1], torch.zeros_like(centre)) / (centre.abs() + radius)
        return torch.cat([chebyshev[:1], through_origin]), chebyshev

    def coefficient_matrix(self) -> Tensor:
        centre, radius = self.centre.double()[:, None], self.radius.double()[:, None]
        one = nn.functional.pad(torch.ones_like(centre), (0, self.degree))

        def times(series: Tensor, shift: Tensor) -> Tensor:
            return series.roll(1, -1) - shift * series

        first, others = self._tables(one, times, centre, radius)
        matrix = self.terms.expand(first.movedim(0, 1), others.movedim(0, 1))
        if self.bias is None:
            return matrix[1:]
        return torch.cat(
            [torch.eye(len(matrix), 1, dtype=matrix.dtype, device=matrix.device), matrix], 1
        )

    def coefficients(self) -> Tensor:
        """Monomial coefficients, highest degree first and the constant last.

        The shape is `(terms,)` for one output, else `(out_features, terms)`. In one variable
        this is the order of `numpy.polyval`; in several, `exponents()` names the terms.
        """
        own = self.weight if self.bias is None else torch.cat([self.bias[:, None], self.weight], 1)
        rising = own.detach().double() @ self.coefficient_matrix().T
        if self.bias is None:
            rising = nn.functional.pad(rising, (1, 0))
        return rising.flip(1).squeeze(0).to(self.weight.dtype)

    def exponents(self) -> Tensor:
        """`(terms, in_features)`: the powers that go with each of `coefficients()`."""
        return nn.functional.pad(self.terms.exponents(), (0, 0, 1, 0)).flip(0)

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, degree={self.degree}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )
