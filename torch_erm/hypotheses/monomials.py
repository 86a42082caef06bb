"""The non-constant terms of a polynomial in several variables."""

import itertools
import math

import torch
from torch import Tensor, nn

from torch_erm.checks import fits_in_memory, whole_number
from torch_erm.hypotheses.inputs import floating, with_feature_axis

MAX_TERMS = 1_000_000
MAX_DEGREE = 200


class Terms(nn.Module):
    """Terms by rising total degree: x₁, x₂, x₁², x₁x₂, x₂², ...

    A term is stored as at most `min(in_features, degree)` factors, each a variable and a
    power, so that memory does not grow with the number of variables. Spare factors have power 0.
    """

    variables: Tensor
    powers: Tensor

    def __init__(self, in_features: int, degree: int) -> None:
        super().__init__()
        self.in_features = whole_number("in_features", in_features)
        self.degree = whole_number("degree", degree, minimum=0)
        if self.degree > MAX_DEGREE:
            raise ValueError(f"degree must be at most {MAX_DEGREE}, not {self.degree:,}")
        self.count = math.comb(self.in_features + self.degree, self.degree) - 1
        if self.count >= MAX_TERMS:
            raise ValueError(
                f"degree {degree} in {in_features} variables has {self.count + 1:,} terms, too "
                f"many for memory; the limit is {MAX_TERMS:,}. Lower the degree or use a ReLUNet."
            )
        factors = self._enumerate()
        self.register_buffer("variables", factors[..., 0].T.contiguous(), persistent=False)
        self.register_buffer("powers", factors[..., 1].T.contiguous(), persistent=False)

    def _enumerate(self) -> Tensor:
        slots = max(min(self.in_features, self.degree), 1)
        terms = []
        for total in range(1, self.degree + 1):
            for term in itertools.combinations_with_replacement(range(self.in_features), total):
                factors = [(variable, term.count(variable)) for variable in dict.fromkeys(term)]
                terms.append(factors + [(0, 0)] * (slots - len(factors)))
        return torch.tensor(terms, dtype=torch.long).view(self.count, slots, 2)

    def exponents(self) -> Tensor:
        """`(terms, in_features)`: the power of each variable in each term."""
        fits_in_memory("the table of exponents", self.count, self.in_features)
        table = self.powers.new_zeros(self.in_features, self.count)
        return table.scatter_add(0, self.variables, self.powers).T

    def checked(self, owner: nn.Module, x: Tensor) -> Tensor:
        """`x` as floats with a feature axis, if its features will fit in memory."""
        x = with_feature_axis(owner, x, self.in_features)
        fits_in_memory("the polynomial features", x.shape[:-1].numel(), self.count)
        return floating(x)

    def evaluate(self, first: Tensor, others: Tensor) -> Tensor:
        """Multiply one-variable functions, given as `(..., in_features, degree + 1)` tables.

        A term's first factor comes from `first`, and the rest from `others`.
        """
        columns = self.variables * (self.degree + 1) + self.powers
        product = first.flatten(-2)[..., columns[0]]
        for column in columns[1:]:
            product = product * others.flatten(-2)[..., column]
        return product

    def expand(self, first: Tensor, others: Tensor) -> Tensor:
        """The monomial coefficients, constant first, of each product that `evaluate` forms.

        `first[j, p]` holds those of variable j's function p. The result is `(terms + 1, terms)`.
        """
        fits_in_memory("the map to monomial coefficients", self.count + 1, self.count)
        exponents = nn.functional.pad(self.exponents(), (0, 0, 1, 0))
        matrix = first.new_ones(self.count + 1, self.count)
        unmatched = exponents.sum(1, keepdim=True).expand_as(matrix)
        for slot, (variables, powers) in enumerate(zip(self.variables, self.powers, strict=True)):
            wanted = exponents[:, variables] * (powers > 0)
            matrix *= (others if slot else first)[variables, powers, wanted]
            unmatched = unmatched - wanted
        # A product holds no monomial in a variable that it lacks.
        return matrix.masked_fill_(unmatched != 0, 0)

    def extra_repr(self) -> str:
        return f"count={self.count}"
