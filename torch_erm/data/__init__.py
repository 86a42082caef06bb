"""Data as users hold it, label codings, and distributions with known answers."""

from torch_erm.data.distributions import GaussianClasses, LinearGaussian, NoisyCurve, Teacher

__all__ = ["GaussianClasses", "LinearGaussian", "NoisyCurve", "Teacher"]
