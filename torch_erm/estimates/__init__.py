"""Estimates and confidence intervals."""

from torch_erm.estimates.estimate import Estimate
from torch_erm.estimates.intervals import (
    clopper_pearson,
    empirical_bernstein,
    hedged_capital,
    mean_estimate,
    skewed_student,
)

__all__ = [
    "Estimate",
    "clopper_pearson",
    "empirical_bernstein",
    "hedged_capital",
    "mean_estimate",
    "skewed_student",
]
