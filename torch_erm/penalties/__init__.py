"""Penalties, which the objective adds to the risk, and constraints."""

from torch_erm.penalties.base import Constraint, Penalty
from torch_erm.penalties.norms import L1, L2, ElasticNet, GroupLasso
from torch_erm.penalties.sets import Box, L1Ball, L2Ball, Simplex

__all__ = [
    "L1",
    "L2",
    "Box",
    "Constraint",
    "ElasticNet",
    "GroupLasso",
    "L1Ball",
    "L2Ball",
    "Penalty",
    "Simplex",
]
