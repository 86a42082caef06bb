"""The layer that imputes and one-hot encodes, so that each fit uses its own training rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_erm.cli.recipe import EMPTY
from torch_erm.hypotheses import LearnsStatistics


class Encode(LearnsStatistics):
    """From a recipe's matrix to a model's inputs.

    An empty number becomes the training mean. A category that is empty, or that no training row
    has, becomes the training shares, which are the mean of the indicators.
    """

    means: Tensor
    shares: Tensor

    def __init__(self, numbers: int, categories: Sequence[int]) -> None:
        super().__init__()
        self.numbers, self.categories = numbers, list(categories)
        self.register_buffer("means", torch.zeros(numbers, dtype=torch.float64))
        self.register_buffer("shares", torch.ones(sum(categories), dtype=torch.float64))

    def learn_statistics(self, x: Tensor, weights: Tensor) -> None:
        tiny = torch.finfo(weights.dtype).tiny
        numbers = x[:, : self.numbers]
        present = (numbers != EMPTY) & (weights > 0)[:, None]
        # Measuring from a real cell gives a constant column exactly its own value as the mean.
        anchor = numbers.where(present, -torch.inf).amax(0).nan_to_num(neginf=0.0)
        offset = weights @ ((numbers - anchor) * present)
        self.means.copy_(anchor + offset / (weights @ present.to(weights)).clamp(min=tiny))
        shares = [weights.new_zeros(0)]
        for codes, count in zip(x[:, self.numbers :].unbind(1), self.categories, strict=True):
            index, known = codes.long().clamp(min=0), weights * (codes >= 0)
            totals = weights.new_zeros(count).index_add(0, index, known)
            shares.append(totals / totals.sum().clamp(min=tiny))
        self.shares.copy_(torch.cat(shares))

    def forward(self, x: Tensor) -> Tensor:
        numbers = x[:, : self.numbers]
        parts = [numbers.where(numbers != EMPTY, self.means)]
        by_column = self.shares.split(self.categories) if self.categories else ()
        for codes, shares in zip(x[:, self.numbers :].round().unbind(1), by_column, strict=True):
            hot = (codes[:, None] == torch.arange(len(shares), device=x.device)) & (shares > 0)
            indicators = torch.where(hot.any(1, keepdim=True), hot, shares)
            parts.append(indicators[:, int(len(shares) == 2) :])
        return torch.cat(parts, 1)
