"""Fresh starting weights, drawn by the module's own `reset_parameters`."""

from collections.abc import Callable

import torch
from torch import nn

from torch_erm.problem.layout import Layout, Params, named_tensors
from torch_erm.problem.modules import snapshot


class Redraw:
    """Calling it draws one set of trainable parameters. The module itself is not touched."""

    def __init__(self, module: nn.Module, layout: Layout, remedy: str) -> None:
        scratch = snapshot(module)
        self.layout, self.resets = layout, list[Callable[[], object]]()
        tensors = named_tensors(scratch)
        self.tensors = {name: tensors[name] for name in layout.shapes}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for name in layout.trainable:
                tensors[name].fill_(torch.nan)
            self._plan(scratch)
        if missed := [name for name in layout.trainable if tensors[name].isnan().any()]:
            raise ValueError(
                f"cannot redraw {missed}: no reset_parameters() method sets them. "
                f"Add one, or {remedy}"
            )
        for name in dict.fromkeys(name.rpartition(".")[0] for name in layout.buffers):
            if reset := getattr(scratch.get_submodule(name), "reset_running_stats", None):
                self.resets.append(reset)

    def _plan(self, module: nn.Module) -> None:
        """Use the outermost methods, and go deeper only for parameters that they leave."""
        if not any(p.requires_grad and p.isnan().any() for p in module.parameters()):
            return
        # Attention and transformer layers have only the private name.
        reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
        if reset is not None:
            for parameter in module.parameters():
                if not parameter.requires_grad:
                    # Frozen memory is shared with the user's module, and a reset may write to it.
                    parameter.data = parameter.data.clone()
            reset()
            self.resets.append(reset)
        for child in module.children():
            self._plan(child)

    def __call__(self, count: int) -> Params:
        drawn = {name: t.new_empty(count, *t.shape) for name, t in self.tensors.items()}
        with torch.no_grad():
            for index in range(count):
                for reset in self.resets:
                    reset()
                for name, tensor in self.tensors.items():
                    drawn[name][index] = tensor
        return drawn
