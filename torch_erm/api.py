"""The public names."""

from torch_erm import data, losses, penalties, solvers
from torch_erm.capacity import (
    Behaviours,
    Bound,
    Certificate,
    behaviours,
    calibration,
    certify,
    rademacher,
    sample_size,
    shattering,
    vc_dimension,
)
from torch_erm.each import Each
from torch_erm.estimates import Estimate
from torch_erm.hypotheses import (
    Affine,
    ConvexHull,
    FiniteClass,
    Intervals,
    Polynomial,
    PolynomialFeatures,
    PolynomialKernelMachine,
    RandomFourierMachine,
    RBFMachine,
    Rectangles,
    ReLUNet,
    Standardize,
    Stumps,
    Thresholds,
)
from torch_erm.implicit import (
    Agreement,
    DerivativeError,
    RowValues,
    Tuned,
    argmin,
    influence,
    leave_one_out,
    self_influence,
    tune,
)
from torch_erm.reporting import log_sweep
from torch_erm.status import ConvergenceWarning, DivergenceError, Status
from torch_erm.studies import (
    bias_variance,
    compare,
    cross_validate,
    excess_risk,
    learning_curve,
    population_risk,
    uniform_deviation,
)
from torch_erm.training.fit import fit
from torch_erm.training.fit_many import fit_many
from torch_erm.training.result import Result
from torch_erm.training.results import Results
from torch_erm.training.risk import empirical_risk
from torch_erm.training.saving import load

__all__ = [
    "Affine",
    "Agreement",
    "Behaviours",
    "Bound",
    "Certificate",
    "ConvergenceWarning",
    "ConvexHull",
    "DerivativeError",
    "DivergenceError",
    "Each",
    "Estimate",
    "FiniteClass",
    "Intervals",
    "Polynomial",
    "PolynomialFeatures",
    "PolynomialKernelMachine",
    "RBFMachine",
    "RandomFourierMachine",
    "ReLUNet",
    "Rectangles",
    "Result",
    "Results",
    "RowValues",
    "Standardize",
    "Status",
    "Stumps",
    "Thresholds",
    "Tuned",
    "argmin",
    "behaviours",
    "bias_variance",
    "calibration",
    "certify",
    "compare",
    "cross_validate",
    "data",
    "empirical_risk",
    "excess_risk",
    "fit",
    "fit_many",
    "influence",
    "learning_curve",
    "leave_one_out",
    "load",
    "log_sweep",
    "losses",
    "penalties",
    "population_risk",
    "rademacher",
    "sample_size",
    "self_influence",
    "shattering",
    "solvers",
    "tune",
    "uniform_deviation",
    "vc_dimension",
]
