"""Empirical risk minimisation for PyTorch."""

from torch_erm import data, losses, penalties, solvers
from torch_erm.hypotheses import Affine, Polynomial, PolynomialFeatures, ReLUNet, Standardize
from torch_erm.reporting import log_sweep
from torch_erm.status import ConvergenceWarning, DivergenceError, Status
from torch_erm.training.fit import fit
from torch_erm.training.result import Result
from torch_erm.training.risk import empirical_risk

__all__ = [
    "Affine",
    "ConvergenceWarning",
    "DivergenceError",
    "Polynomial",
    "PolynomialFeatures",
    "ReLUNet",
    "Result",
    "Standardize",
    "Status",
    "data",
    "empirical_risk",
    "fit",
    "log_sweep",
    "losses",
    "penalties",
    "solvers",
]
