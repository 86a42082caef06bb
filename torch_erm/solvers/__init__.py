"""Algorithms. A solver is frozen settings; what changes from step to step is its `State`."""

from torch_erm.solvers.augmented_lagrangian import AugmentedLagrangian
from torch_erm.solvers.base import Solver, State
from torch_erm.solvers.first_order import FirstOrder
from torch_erm.solvers.frank_wolfe import FrankWolfe
from torch_erm.solvers.interior_point import InteriorPoint
from torch_erm.solvers.lbfgs import LBFGS
from torch_erm.solvers.least_squares import LeastSquares
from torch_erm.solvers.levenberg_marquardt import LevenbergMarquardt
from torch_erm.solvers.newton import Newton
from torch_erm.solvers.newton_cg import NewtonCG
from torch_erm.solvers.projected import ProjectedGradient, ProjectedSGD
from torch_erm.solvers.proximal_gradient import ProximalGradient
from torch_erm.solvers.working_set import WorkingSet

__all__ = [
    "LBFGS",
    "AugmentedLagrangian",
    "FirstOrder",
    "FrankWolfe",
    "InteriorPoint",
    "LeastSquares",
    "LevenbergMarquardt",
    "Newton",
    "NewtonCG",
    "ProjectedGradient",
    "ProjectedSGD",
    "ProximalGradient",
    "Solver",
    "State",
    "WorkingSet",
]
