"""Derivatives of the minimiser."""

__all__: list[str] = []
