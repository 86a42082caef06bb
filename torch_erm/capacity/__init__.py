"""The complexity of a class, and the bounds that follow from it."""

__all__: list[str] = []
