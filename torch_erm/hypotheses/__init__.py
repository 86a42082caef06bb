"""Hypothesis classes, as plain modules that know no solver."""

from torch_erm.hypotheses.finite import ConvexHull, FiniteClass
from torch_erm.hypotheses.kernels import PolynomialKernelMachine, RandomFourierMachine, RBFMachine
from torch_erm.hypotheses.linear import Affine, LinearInFeatures
from torch_erm.hypotheses.polynomial import Polynomial, PolynomialFeatures
from torch_erm.hypotheses.regions import Intervals, Rectangles, Stumps, Thresholds
from torch_erm.hypotheses.relu_net import ReLUNet
from torch_erm.hypotheses.standardize import LearnsStatistics, Standardize

__all__ = [
    "Affine",
    "ConvexHull",
    "FiniteClass",
    "Intervals",
    "LearnsStatistics",
    "LinearInFeatures",
    "Polynomial",
    "PolynomialFeatures",
    "PolynomialKernelMachine",
    "RBFMachine",
    "RandomFourierMachine",
    "ReLUNet",
    "Rectangles",
    "Standardize",
    "Stumps",
    "Thresholds",
]
