"""How each of a study's fits ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_erm.problem.layout import Params
from torch_erm.status import CODE, Status
from torch_erm.training.results import Results


@dataclass(frozen=True)
class Outcomes:
    """Tensors whose leading axes are those of the fits."""

    train: dict[str, Tensor]
    """The mean of the loss and of each metric, by name."""
    test: dict[str, Tensor]
    codes: Tensor
    objective: Tensor
    params: Params

    @classmethod
    def of(cls, fits: Results) -> "Outcomes":
        codes = torch.tensor([CODE[status] for status in fits.status], device=fits.steps.device)
        return cls(fits.train_metrics, fits.test_metrics, codes, fits.objective, fits.params)

    @classmethod
    def combined(
        cls, parts: Sequence["Outcomes"], join: Callable[[list[Tensor]], Tensor] = torch.cat
    ) -> "Outcomes":
        def by_name(field: str) -> dict[str, Tensor]:
            each = [getattr(part, field) for part in parts]
            shared = [name for name in each[0] if all(name in own for own in each)]
            return {name: join([own[name] for own in each]) for name in shared}

        codes, objective = join([p.codes for p in parts]), join([p.objective for p in parts])
        return cls(by_name("train"), by_name("test"), codes, objective, by_name("params"))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Outcomes":
        return self.combined([self], lambda only: change(only[0]))

    def __getitem__(self, index: Tensor | int) -> "Outcomes":
        return self.map(lambda values: values[index])

    def without_params(self) -> "Outcomes":
        return replace(self, params={})

    @property
    def converged(self) -> Tensor:
        return (self.codes == CODE[Status.OPTIMAL]) | (self.codes == CODE[Status.STATIONARY])
