"""Hypothesis classes, as plain modules that know no solver."""

from torch_erm.hypotheses.kernels import PolynomialKernelMachine, RandomFourierMachine, RBFMachine
from torch_erm.hypotheses.linear import Affine, LinearInFeatures
from torch_erm.hypotheses.polynomial import Polynomial, PolynomialFeatures
from torch_erm.hypotheses.relu_net import ReLUNet
from torch_erm.hypotheses.standardize import LearnsStatistics, Standardize

__all__ = [
    "Affine",
    "LearnsStatistics",
    "LinearInFeatures",
    "Polynomial",
    "PolynomialFeatures",
    "PolynomialKernelMachine",
    "RBFMachine",
    "RandomFourierMachine",
    "ReLUNet",
    "Standardize",
]
