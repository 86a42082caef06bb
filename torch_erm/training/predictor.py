"""A module together with the way it reads inputs and names its outputs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torch_erm.data.labels import Coding
from torch_erm.problem.modules import device_of, eval_mode, outputs_of
from torch_erm.training.inputs import InputForm


@dataclass(frozen=True)
class Predictor:
    module: nn.Module
    form: InputForm
    outputs: tuple[int, ...]
    coding: Coding | None

    def scores(self, x: Tensor) -> Tensor:
        """`(n, k)` outputs in eval mode, for rows that are already converted."""
        with torch.no_grad(), eval_mode(self.module):
            return outputs_of(self.module, x, self.form.dtype)

    def read(self, x: Any) -> Tensor:
        return self.form.read("x", x, device_of(self.module) or torch.device("cpu"))

    def __call__(self, x: Any) -> Tensor | NDArray[Any]:
        scores = self.scores(self.read(x))
        scores = scores.view(len(scores), *(self.outputs if math.prod(self.outputs) > 1 else ()))
        if self.coding is None:
            return scores
        return self.coding.decode(scores if self.coding.signed else scores.movedim(1, -1))
