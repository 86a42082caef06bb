"""Complexity of hypothesis classes, and the guarantees that follow from it."""

from torch_erm.capacity.certificate import Bound, Certificate
from torch_erm.capacity.guarantees import certify
from torch_erm.hypotheses import ConvexHull, FiniteClass, Intervals, Rectangles, Stumps, Thresholds

__all__ = [
    "Bound",
    "Certificate",
    "ConvexHull",
    "FiniteClass",
    "Intervals",
    "Rectangles",
    "Stumps",
    "Thresholds",
    "certify",
]
