"""Derivatives of the minimiser."""

from torch_erm.implicit.errors import DerivativeError
from torch_erm.implicit.left_out import leave_one_out
from torch_erm.implicit.minimiser import argmin
from torch_erm.implicit.row_influence import influence, self_influence
from torch_erm.implicit.row_values import Agreement, RowValues
from torch_erm.implicit.tuning import Tuned, tune

__all__ = [
    "Agreement",
    "DerivativeError",
    "RowValues",
    "Tuned",
    "argmin",
    "influence",
    "leave_one_out",
    "self_influence",
    "tune",
]
