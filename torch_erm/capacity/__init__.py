"""Complexity of hypothesis classes, and the guarantees that follow from it."""

from torch_erm.capacity.certificate import Bound, Certificate
from torch_erm.capacity.complexity import rademacher
from torch_erm.capacity.dimension import shattering, vc_dimension
from torch_erm.capacity.guarantees import certify
from torch_erm.capacity.labellings import Behaviours, behaviours
from torch_erm.capacity.planning import sample_size
from torch_erm.capacity.psi import calibration

__all__ = [
    "Behaviours",
    "Bound",
    "Certificate",
    "behaviours",
    "calibration",
    "certify",
    "rademacher",
    "sample_size",
    "shattering",
    "vc_dimension",
]
