"""How far train risk is from true risk, and why."""

__all__: list[str] = []
