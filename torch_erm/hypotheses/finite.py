"""A finite list of functions as a class, and its convex hull."""

import copy
from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor, nn

from torch_erm.checks import fits_in_memory
from torch_erm.hypotheses.enumerable import Enumerable, Values, check_enumeration
from torch_erm.hypotheses.linear import LinearInFeatures
from torch_erm.penalties import Simplex

Function = Callable[[Tensor], Tensor]

_ENTRIES_PER_BLOCK = 2**22


class _Members(nn.Module):
    """Fixed functions. Those that are modules are copied, frozen, and kept in eval mode."""

    def __init__(self, functions: Iterable[Function]) -> None:
        super().__init__()
        if not isinstance(functions, Iterable):
            raise TypeError(f"functions must be a list of functions or modules, not {functions!r}")
        self.functions: list[Function] = []
        for number, function in enumerate(functions):
            if not callable(function):
                raise TypeError(f"function {number} is {function!r}, which cannot be called")
            if isinstance(function, nn.Module):
                function = copy.deepcopy(function).requires_grad_(False).eval()
                self.add_module(str(number), function)
            self.functions.append(function)
        if not self.functions:
            raise ValueError("a finite class needs at least one function")

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def outputs(self, numbers: Iterable[int], x: Tensor) -> Tensor:
        """`(functions, k, n)` float64 outputs."""
        each = [self._output(number, x) for number in numbers]
        if len({len(own) for own in each}) > 1:
            raise ValueError("the functions of a finite class must give equally many outputs")
        return torch.stack(each)

    def _output(self, number: int, x: Tensor) -> Tensor:
        function = self.functions[number]
        if isinstance(function, nn.Module) and x.is_floating_point():
            x = x.to(next((p.dtype for p in function.parameters()), x.dtype))
        output = torch.atleast_1d(torch.as_tensor(function(x), device=x.device))
        if len(output) != len(x) > 1:
            raise ValueError(
                f"function {number} returned shape {tuple(output.shape)} for {len(x)} rows"
            )
        return output.reshape(len(x), -1).T.double()


class FiniteClass(Enumerable):
    """One of `functions`, each of which maps rows to outputs. `.index` says which.

    >>> import torch_erm as erm
    >>> rules = FiniteClass([lambda x: x > 0, lambda x: x > 2, lambda x: x < 2])
    >>> erm.fit(rules, erm.losses.zero_one, ([1, 3, 4], ["no", "yes", "yes"])).model
    FiniteClass(3 functions, index=1)
    """

    def __init__(self, functions: Iterable[Function]) -> None:
        super().__init__()
        self.members = _Members(functions)
        # Inputs take the dtype of the first parameter, so it must suit the members.
        dtype = next((p.dtype for p in self.members.parameters()), torch.float32)
        self.index = nn.Parameter(torch.zeros((), dtype=torch.promote_types(dtype, torch.float32)))

    @property
    def size(self) -> int:
        return len(self.members.functions)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.index)

    def forward(self, x: Tensor) -> Tensor:
        return self.members.outputs([int(self.index.detach())], x)[0].T.to(self.index.dtype)

    def most_behaviours(self, n: int) -> int:
        return self.size

    def representatives(self, x: Tensor) -> dict[str, Tensor]:
        check_enumeration(self.size, len(x))
        return {"index": torch.arange(self.size).to(self.index)}

    def outputs(self, params: dict[str, Tensor], x: Tensor) -> Tensor:
        return self.members.outputs(params["index"].long().tolist(), x)

    def maximise(
        self, x: Tensor, values: Values, coefficients: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        best = coefficients.new_full((len(coefficients),), -torch.inf)
        winners = torch.zeros_like(best, dtype=torch.long)
        size = max(_ENTRIES_PER_BLOCK // max(coefficients.shape), 1)
        for numbers in torch.arange(self.size, device=x.device).split(size):
            table = values(self.members.outputs(numbers.tolist(), x))
            if not table.isfinite().all():
                place, row = (~table.isfinite()).nonzero()[0].tolist()
                raise ValueError(f"function {int(numbers[place])} has no finite value in row {row}")
            own, place = (coefficients @ table.T).max(1)
            best, winners = best.maximum(own), torch.where(own > best, numbers[place], winners)
        return best, {"index": winners.to(self.index.dtype)}

    def __repr__(self) -> str:
        return f"FiniteClass({self.size:,} functions, index={int(self.index.detach())})"


class ConvexHull(LinearInFeatures):
    """`Σ weight[j] · functions[j](x)`, with weights that are not negative and sum to 1.

    `functions` is a `FiniteClass`, or a list of functions with one output. To vote, they should
    give -1 and +1. `constraint=Simplex(total)` scales the hull.
    """

    def __init__(self, functions: FiniteClass | Iterable[Function]) -> None:
        members = _Members(
            functions.members.functions if isinstance(functions, FiniteClass) else functions
        )
        super().__init__(0, len(members.functions), 1, bias=False)
        del self.in_features  # Only the functions know it.
        self.members, self.own_constraint = members, Simplex()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / self.weight.shape[1])

    def features(self, x: Tensor) -> Tensor:
        fits_in_memory("the outputs of the functions", len(x), self.weight.shape[1])
        outputs = self.members.outputs(range(self.weight.shape[1]), x)
        if outputs.shape[1] != 1:
            raise ValueError(f"ConvexHull needs functions with one output, not {outputs.shape[1]}")
        return outputs[:, 0].T

    def __repr__(self) -> str:
        return f"ConvexHull({self.weight.shape[1]:,} functions)"
