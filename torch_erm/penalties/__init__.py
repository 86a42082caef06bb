"""Penalties: terms that the objective adds to the risk."""

from torch_erm.penalties.ridge import L2

__all__ = ["L2"]
