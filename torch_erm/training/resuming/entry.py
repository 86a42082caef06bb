"""Bringing a call in line with the other workers, and with the run that it continues."""

from typing import Any

import torch

from torch_erm.data.archive import PathLike
from torch_erm.problem.layout import load, named_tensors
from torch_erm.problem.team import Team
from torch_erm.training.options import Options
from torch_erm.training.resuming.checkpoint import Checkpoint
from torch_erm.training.resuming.identity import differences, identity_of
from torch_erm.training.task import Task


def join_and_resume(
    task: Task,
    options: Options,
    team: Team,
    path: PathLike | None,
    device: torch.device,
    **settings: Any,
) -> Checkpoint | None:
    """Check that this is the same call, and give `task` the starting weights that it first had."""
    if path is None and team.size == 1:
        return None
    if team.size > 1:
        _take_leaders_weights(task, team, device)
    identity = identity_of(task, options, device=device.type, **settings)
    for rank, own in enumerate(everyone := team.gathered(identity)):
        if other := differences(everyone[0], own):
            raise ValueError(
                f"distributed=True needs the same call on every worker, but worker {rank} differs "
                f"in: {other}. Give each all the data; the rows are split for you."
            )
    if path is None:
        return None
    checkpoint = Checkpoint(path, identity, team, device)
    task.current = checkpoint.constant("start", task.current)
    return checkpoint


def _take_leaders_weights(task: Task, team: Team, device: torch.device) -> None:
    """Each worker has drawn its own, unless the script seeds them."""
    s = task.statement
    fixed = {
        n: t.detach()[None] for n, t in named_tensors(s.module).items() if n not in task.current
    }
    sent = ({name: value.cpu() for name, value in own.items()} for own in (task.current, fixed))
    current, leaders = team.from_leader(tuple(sent))
    own = task.current | fixed
    if {n: t.shape for n, t in own.items()} == {n: t.shape for n, t in (current | leaders).items()}:
        task.current = {name: value.to(device) for name, value in current.items()}
        for module in (s.module, s.trainee):
            load(named_tensors(module), leaders)
