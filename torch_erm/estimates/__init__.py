"""Estimates and confidence intervals."""

from torch_erm.estimates.estimate import Estimate

__all__ = ["Estimate"]
