"""The squared Euclidean norm."""

from collections.abc import Iterable

from torch_erm.checks import real_number


class L2:
    """`strength / 2 · ‖w‖²`.

    `on` names the parameters, or submodules, that make up `w`. By default that is every
    trainable parameter but the biases. On a `Polynomial`, `w` holds monomial coefficients.
    """

    def __init__(self, strength: float, *, on: str | Iterable[str] | None = None) -> None:
        self.strength = real_number("the strength of L2", strength)
        self.on = None if on is None else (on,) if isinstance(on, str) else tuple(on)

    def __repr__(self) -> str:
        return f"L2({self.strength:g}{'' if self.on is None else f', on={list(self.on)}'})"
