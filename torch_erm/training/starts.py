"""Starting weights. Fresh ones are drawn by the module's own `reset_parameters`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_erm.problem.chain import ChainModel
from torch_erm.problem.layout import Layout, Params, named_tensors
from torch_erm.problem.modules import snapshot
from torch_erm.problem.problem import Problem
from torch_erm.training.environment import seeded
from torch_erm.training.task import Task


class Redraw:
    """Calling it draws one set of trainable parameters. The module itself is not touched."""

    def __init__(self, module: nn.Module, layout: Layout, remedy: str) -> None:
        scratch = snapshot(module)
        self.layout, self.resets = layout, list[Callable[[], object]]()
        tensors = named_tensors(scratch)
        self.tensors = {name: tensors[name] for name in layout.shapes}
        with torch.no_grad():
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


class Starts:
    """The starting points of a batch: `restarts` in a row for each fit, from that fit's seed."""

    def __init__(self, task: Task, problem: Problem, fits: int, restarts: int) -> None:
        self.task, self.problem, self.fits, self.restarts = task, problem, fits, restarts
        self.seeds, self.device = task.statement.seeds.tolist(), problem.weights.device

    @functools.cached_property
    def _redraw(self) -> Redraw:
        remedy = "pass init='current'" + " and leave out restarts=" * (self.restarts > 1)
        return Redraw(self.task.statement.module, self.task.statement.layout, remedy)

    def first(self, fresh: bool) -> Tensor:
        """`problem` has one member for each start."""
        model, members = self.problem.model, self.fits * self.restarts
        draws, own = self.restarts - (not fresh), None
        if not fresh:
            current = {
                name: v.expand(members, *v.shape[1:]) for name, v in self.task.current.items()
            }
            own = model.encode(current)
            if not draws:
                return own
        each = []
        with seeded(0, self.device) as reseed:
            redraw = self._redraw
            for seed in self.seeds:
                reseed(seed)
                each.append(redraw(draws))
        # Without a fresh first start, the first draw stands in for it until it is replaced below.
        order = (torch.arange(self.restarts) - int(not fresh)).clamp(min=0)
        drawn = {
            name: torch.stack([one[name][order] for one in each])
            .expand(self.fits, *[-1] * v.dim())
            .flatten(0, 1)
            for name, v in each[0].items()
        }
        points = model.encode_draw(drawn)
        if own is not None:
            points[:: self.restarts] = own[:: self.restarts]
        return points

    def again(self, winners: Tensor, members: Tensor, number: int) -> Tensor:
        """Starts for round `number`: half of them near their fit's winner, and half fresh."""
        starts, size = [], self.restarts - 1
        with seeded(0, self.device) as reseed:
            for points, own in zip(winners.split(size), members.split(size), strict=True):
                reseed(hash((self.seeds[int(own[0]) // self.restarts % len(self.seeds)], number)))
                model = self.problem.model.select(own[:1])
                assert isinstance(model, ChainModel)
                starts.append(model.vary(points))
                starts[-1][::2] = model.encode_draw(self._redraw(len(points[::2])))
        return torch.cat(starts)
