"""Random members of a class, at many scales, and their outputs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torch_erm.capacity.subject import Subject
from torch_erm.problem.build import scores_of
from torch_erm.problem.modules import activations_per_row, float_dtype

_ENTRIES = 2**23
_NUDGE = 1e-4


def batch_size(subject: Subject, most: int) -> int:
    """How many hypotheses to hold at once."""
    activations = subject.rows * activations_per_row(subject.module, subject.x)
    each = subject.statement().layout.size + min(activations, 64 * subject.rows)
    return min(max(_ENTRIES // each, 8), most)


def random_points(subject: Subject, count: int) -> Tensor:
    """`(count, size)` flat parameters. The first are the module's own."""
    layout, x = subject.statement().layout, subject.x.flatten().double()
    parts = {}
    for name, shape in layout.shapes.items():
        each = (count, *[1] * len(shape))
        scale = (torch.randn(each).to(x) - math.log(max(math.prod(shape[1:]), 1)) / 2).exp()
        drawn = torch.randn(count, *shape).to(x) * scale
        if len(shape) < 2 or not subject.anatomy.layers:
            # A parameter may be a place in the input space, as a threshold or a centre is.
            ends = x[torch.randint(len(x), (2, count, *shape))]
            places = torch.lerp(ends[0], ends[1], torch.randn(count, *shape).to(x) / 2)
            drawn = torch.where(torch.rand(each).to(x) < 0.25, places, drawn)
        parts[name] = drawn
    dtype = torch.promote_types(float_dtype(subject.module), torch.float32)
    points = layout.flatten(parts, dtype)
    points[0] = layout.flatten(layout.read(subject.module), dtype)[0]
    return points


def scores_at(subject: Subject, points: Tensor) -> Tensor:
    """`(B, k, n)` outputs."""
    statement = subject.statement()
    return scores_of(statement, statement.layout.unflatten(points), statement.train.x)


def off_the_boundary(
    subject: Subject, points: Tensor, feasible: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The points and their scores, nudged so that no score is zero by coincidence.

    As in Cover's count, a labelling that needs a row on the boundary is left out.
    """
    scores = scores_at(subject, points)
    if not (touching := (scores == 0).flatten(1).any(1, keepdim=True)).any():
        return points, scores
    sizes = points.abs().amax(1, keepdim=True)
    moves = _NUDGE * torch.where(sizes > 0, sizes, 1.0) * torch.randn_like(points)
    points = torch.where(touching, feasible(points + moves), points)
    return points, scores_at(subject, points)
