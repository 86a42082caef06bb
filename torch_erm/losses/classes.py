"""Losses over any number of classes."""

import math

import torch
from torch import Tensor

from torch_erm.losses.base import Loss, Target, as_examples, batch_shape, examples_last


class _CrossEntropy(Loss):
    """`-log softmax(scores)[y]`, in nats."""

    name = "cross_entropy"
    target = Target.CLASS
    convex = True
    smooth = True
    range = (0.0, math.inf)
    lipschitz = math.sqrt(2)
    attains_minimum = False
    shift_invariant = True
    typical_curvature = 0.25

    def check_shapes(self, outputs: tuple[int, ...], targets: tuple[int, ...]) -> None:
        if math.prod(outputs) < 2 or math.prod(outputs) != outputs[-1]:
            raise ValueError(
                f"cross_entropy needs one score per class, but predictions have shape "
                f"{batch_shape(outputs)}; for two classes and one score, use losses.logistic; for "
                "a label at each position, nn.CrossEntropyLoss() on scores (n, classes, ...)"
            )
        if math.prod(targets) != 1:
            raise ValueError(
                f"cross_entropy needs one label per row, but targets have shape "
                f"{batch_shape(targets)}; for one-hot rows, pass y.argmax(1)"
            )

    def values(self, u: Tensor, y: Tensor) -> Tensor:
        # The top score's term is exactly 1. Leaving it to log1p keeps tiny losses from rounding.
        top, leader = u.max(-2, keepdim=True)
        others = (u - top).exp().scatter(-2, leader, 0.0).sum(-2)
        shortfall = (top - u.gather(-2, y.expand_as(leader))).masked_fill(leader == y, 0.0)
        return others.log1p() + shortfall.squeeze(-2)

    def slopes(self, u: Tensor, y: Tensor) -> Tensor:
        label = y.expand(*u.shape[:-2], 1, -1)
        wrong = u.softmax(-2).scatter(-2, label, 0.0)
        return wrong.scatter(-2, label, -wrong.sum(-2, keepdim=True))

    def curvatures(self, u: Tensor, y: Tensor) -> Tensor:
        p = u.softmax(-2)
        matrix = -p.unsqueeze(-2) * p.unsqueeze(-3)
        # Rows sum to zero, which gives p (1 - p) without the cancellation.
        diagonal = matrix.diagonal(dim1=-3, dim2=-2).zero_()
        diagonal.copy_(-matrix.sum(-2).mT)
        return matrix


class _ZeroOne(Loss):
    """1 for a wrong label, else 0.

    Integer predictions are labels. Floating ones are scores: the sign decides, with 0 as -1,
    or the largest of several.
    """

    name = "zero_one"
    target = Target.LABEL
    range = (0.0, 1.0)
    minimisable = False

    def check_shapes(self, outputs: tuple[int, ...], targets: tuple[int, ...]) -> None:
        if math.prod(targets) != 1 and outputs[1:] != targets:
            super().check_shapes(outputs, targets)

    def check_targets(self, target: Tensor, outputs: int, argument: str = "target") -> None:
        if outputs == math.prod(target.shape[1:]):
            bad = (target != 1) & (target != -1)
            wanted = f"{Target.SIGN.value} to judge a score (or losses.logistic, and no Sigmoid)"
            self.refuse(target, bad, argument, wanted)
        else:
            bad = (target < 0) | (target >= outputs) | (target != target.long())
            self.refuse(target, bad, argument, f"class indices 0..{outputs - 1}")

    def values(self, u: Tensor, y: Tensor) -> Tensor:
        if u.shape[-2] == y.shape[-2]:
            wrong = (u > 0) != (y > 0)
        else:
            wrong = u.unflatten(-2, (-1, y.shape[-2])).argmax(-3) != y
        # A NaN score is no prediction, so it must not pass for a right one.
        return (wrong | u.isnan().any(-2, keepdim=True)).sum(-2).to(u.dtype)

    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction, target = as_examples(prediction, target)
        if prediction.is_floating_point():
            return super().__call__(prediction, target)
        super().check_shapes(prediction.shape[1:], target.shape[1:])
        wrong = examples_last(prediction) != examples_last(target)
        return wrong.sum(0).to(torch.get_default_dtype())


cross_entropy: Loss = _CrossEntropy()
zero_one: Loss = _ZeroOne()
