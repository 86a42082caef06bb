"""A module together with the way it reads inputs and names its outputs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm.data.labels import Coding
from torch_erm.problem.modules import blocks_of, device_of, eval_mode, outputs_of
from torch_erm.training.inputs import Form, adapted
from torch_erm.training.outputs import OutputTree, join_outputs


@dataclass(frozen=True)
class Predictor:
    module: nn.Module
    form: Form
    outputs: tuple[int, ...]
    coding: Coding | None

    def scores(self, x: Tensor) -> Tensor:
        """`(n, k)` outputs in eval mode, for rows that are already converted."""
        with torch.no_grad(), eval_mode(self.module):
            return outputs_of(adapted(self.module, self.form, True), x, self.form.dtype)

    def read(self, x: Any) -> Tensor:
        return self.form.read("x", x, device_of(self.module) or torch.device("cpu"))

    def __call__(self, x: Any) -> Any:
        own = replace(self, form=self.form.emptied())
        rows = own.read(x)
        if self.coding is None:
            return own._values(rows)
        scores = self._shaped(own.scores(rows))
        return self.coding.decode(scores if self.coding.signed else scores.movedim(1, -1))

    def _values(self, rows: Tensor) -> Any:
        """A tensor, or the tuple or dict of tensors that the module returns."""
        module = adapted(self.module, self.form, False)
        with torch.no_grad(), eval_mode(self.module):
            parts = [module(block) for block in blocks_of(module, rows)]
        if (tree := OutputTree.of(parts[0])) is not None:
            return tree.split(torch.cat([join_outputs(None, None, part) for part in parts]))
        # A module that squeezes its output drops the row axis of a block with one row.
        return self._shaped(
            torch.cat([part.reshape(-1, math.prod(self.outputs)) for part in parts])
        )

    def _shaped(self, scores: Tensor) -> Tensor:
        return scores.view(len(scores), *(self.outputs if math.prod(self.outputs) > 1 else ()))
