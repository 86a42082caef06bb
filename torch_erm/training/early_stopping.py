"""Keeping each start's best weights on the validation rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_erm.problem.layout import Params
from torch_erm.stacked import Stacked


@dataclass
class Best(Stacked):
    point: Tensor
    objective: Tensor
    risk: Tensor
    residual: Tensor
    validation: Tensor
    step: Tensor


@dataclass
class EarlyStopping:
    risk_of: Callable[[Params, Tensor], Tensor]
    """The validation risk of some members, given their parameters and their numbers."""
    patience: int

    def blank(self, start: Tensor) -> Best:
        unknown = start.new_full((len(start),), torch.inf)
        steps = torch.zeros_like(unknown, dtype=torch.long)
        return Best(start, unknown, unknown, unknown, unknown.double(), steps)

    def updated(self, best: Best, members: Tensor, now: Best) -> tuple[Best, Tensor]:
        """The new record, and which of `members` have waited long enough. Ties go to the later."""
        before = best.select(members)
        own = now.where(now.validation <= before.validation, before)
        return best.put(members, own), now.step - own.step >= self.patience
