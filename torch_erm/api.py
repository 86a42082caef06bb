"""The public names."""

from torch_erm import data, losses, penalties, solvers
from torch_erm.capacity import *  # noqa: F403
from torch_erm.each import Each
from torch_erm.estimates import Estimate
from torch_erm.hypotheses import (
    Affine,
    Polynomial,
    PolynomialFeatures,
    PolynomialKernelMachine,
    RandomFourierMachine,
    RBFMachine,
    ReLUNet,
    Standardize,
)
from torch_erm.implicit import *  # noqa: F403
from torch_erm.reporting import log_sweep
from torch_erm.status import ConvergenceWarning, DivergenceError, Status
from torch_erm.studies import *  # noqa: F403
from torch_erm.training.fit import fit
from torch_erm.training.fit_many import fit_many
from torch_erm.training.result import Result
from torch_erm.training.results import Results
from torch_erm.training.risk import empirical_risk
from torch_erm.training.saving import load

__all__ = [
    "Affine",
    "ConvergenceWarning",
    "DivergenceError",
    "Each",
    "Estimate",
    "Polynomial",
    "PolynomialFeatures",
    "PolynomialKernelMachine",
    "RBFMachine",
    "RandomFourierMachine",
    "ReLUNet",
    "Result",
    "Results",
    "Standardize",
    "Status",
    "data",
    "empirical_risk",
    "fit",
    "fit_many",
    "load",
    "log_sweep",
    "losses",
    "penalties",
    "solvers",
]
