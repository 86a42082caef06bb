"""Losses: tensor functions `(prediction, target) -> one value per example`."""

from torch_erm.losses.adapters import LossLike, as_loss
from torch_erm.losses.base import Loss, Pieces, Pointwise, Target
from torch_erm.losses.classes import cross_entropy, zero_one
from torch_erm.losses.margins import exponential, hinge, logistic, margin, ramp, squared_hinge
from torch_erm.losses.regression import absolute, huber, pinball, poisson, squared

__all__ = [
    "Loss",
    "LossLike",
    "Pieces",
    "Pointwise",
    "Target",
    "absolute",
    "as_loss",
    "cross_entropy",
    "exponential",
    "hinge",
    "huber",
    "logistic",
    "margin",
    "pinball",
    "poisson",
    "ramp",
    "squared",
    "squared_hinge",
    "zero_one",
]
