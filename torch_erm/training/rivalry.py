"""Dropping restarts that, at their recent pace, will not catch up with the best of their fit."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_PACE_WINDOW = 4
_HORIZON = 10


class Rivalry:
    def __init__(
        self, objectives: Tensor, restarts: int, is_perfect: Callable[[Tensor], Tensor]
    ) -> None:
        self.recent: deque[Tensor] = deque([objectives], maxlen=_PACE_WINDOW + 1)
        self.restarts, self.is_perfect = restarts, is_perfect

    def state_dict(self) -> list[Tensor]:
        return list(self.recent)

    def load_state_dict(self, recent: list[Tensor]) -> None:
        self.recent = deque(recent, maxlen=_PACE_WINDOW + 1)

    def hopeless(self, members: Tensor, objective: Tensor) -> Tensor:
        now = self.recent[-1].index_copy(0, members, objective.nan_to_num(torch.inf, torch.inf))
        self.recent.append(now)
        each = now.view(-1, self.restarts)
        leader = each.amin(1, keepdim=True)
        allowance = _HORIZON * (self.recent[0].view_as(each) - each)
        allowance = allowance.masked_fill(self.is_perfect(leader[:, 0])[:, None], 0)
        hopeless = (each - leader > allowance).flatten()
        now.masked_fill_(hopeless, torch.inf)
        return hopeless[members]
