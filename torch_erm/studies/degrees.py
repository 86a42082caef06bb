"""Recognising modules that are polynomials of their input, whose risk may have a closed form."""

import math

from torch import nn

from torch_erm.hypotheses import Affine, Polynomial, PolynomialFeatures, Standardize


def polynomial_degree(module: nn.Module) -> int | None:
    """`None` unless every part is known: a subclass or a hook could compute anything."""
    if module._forward_hooks or module._forward_pre_hooks:
        return None
    if type(module) in (Affine, nn.Linear, Standardize, nn.Identity, nn.Flatten):
        return 1
    if type(module) is Polynomial or type(module) is PolynomialFeatures:
        return module.degree
    if type(module) is not nn.Sequential:
        return None
    degrees = [polynomial_degree(layer) for layer in module]
    return None if None in degrees else math.prod(degree or 0 for degree in degrees)
