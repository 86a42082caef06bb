"""Data as users hold it, label codings, and distributions with known answers."""

from torch_erm.data.classes import GaussianClasses, LabelNoise
from torch_erm.data.distributions import FixedDesign, LinearGaussian, NoisyCurve, Teacher

__all__ = [
    "FixedDesign",
    "GaussianClasses",
    "LabelNoise",
    "LinearGaussian",
    "NoisyCurve",
    "Teacher",
]
