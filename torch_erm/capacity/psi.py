"""Calibration: what a small excess φ-risk says about the excess 0-1 risk."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_erm import losses
from torch_erm.losses import Loss, Target
from torch_erm.losses.base import of_margins
from torch_erm.reporting.plots import axes, frame, literal

_ZOOMS = 14
_GRID = 33
_HALVINGS = 44
_VALUES_PER_BLOCK = 4096


def _powers(first: int, last: int) -> Tensor:
    return 2 ** torch.arange(first, last + 1, dtype=torch.float64)


@dataclass(frozen=True, repr=False)
class Calibration:
    """Numbers go in and come out as floats; lists and tensors come out as float64 tensors."""

    loss: Loss
    calibrated: bool
    """Whether minimising the φ-risk over all functions also minimises the 0-1 risk."""
    reason: str

    def phi(self, margins: Tensor) -> Tensor:
        return of_margins(self.loss, margins).detach()

    def _least(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """The least of `p φ(α) + (1 - p) φ(-α)` over `α ≥ 0`, and where; for `p ≥ 1/2`."""
        p = p[:, None]
        grid = nn.functional.pad(_powers(-30, 100), (1, 0)).expand(len(p), -1)
        for _ in range(_ZOOMS):
            risks = p * self.phi(grid) + torch.where(p < 1, (1 - p) * self.phi(-grid), 0.0)
            least, place = risks.nan_to_num(torch.inf, torch.inf).min(1, keepdim=True)
            best = grid.gather(1, place)
            # A convex function's minimum lies between the neighbours of its best grid point.
            low, high = (grid.gather(1, (place + s).clamp(0, grid.shape[1] - 1)) for s in (-1, 1))
            grid = torch.lerp(low, high, torch.linspace(0, 1, _GRID, dtype=torch.float64))
        return least[:, 0], best[:, 0]

    def _psi(self, t: Tensor) -> Tensor:
        return (self.phi(t.new_zeros(1)) - self._least((1 + t) / 2)[0]).clamp(min=0)

    def psi(self, t: Any) -> Any:
        """The least excess φ-risk of any function whose excess 0-1 risk is `t`."""
        return _elementwise("t", t, 1.0, self._psi)

    def minimiser(self, p: Any) -> Any:
        """A score that minimises the φ-risk where `P(y = +1 | x) = p`."""
        if not self.calibrated:
            raise ValueError(f"{self.loss.name} is not calibrated: {self.reason}")
        return _elementwise(
            "p", p, 1.0, lambda p: (2 * p - 1).sign() * self._least(p.maximum(1 - p))[1]
        )

    def excess_bound(self, excess: Any) -> Any:
        """The most excess 0-1 risk that goes with this excess φ-risk: the inverse of ψ.

        Both are measured from the best of **all** functions, not the best of a class.
        """

        def inverse(allowed: Tensor) -> Tensor:
            low, width = torch.zeros_like(allowed), 1.0
            for _ in range(_HALVINGS):
                width /= 2
                low = low + width * (self._psi(low + width) <= allowed)
            return low + width

        return _elementwise("excess", excess, torch.inf, inverse)

    def to_frame(self) -> Any:
        t = torch.linspace(0, 1, 101, dtype=torch.float64)
        return frame({"t": t, "psi": self.psi(t)})

    def plot(self, ax: Any = None) -> Any:
        """The ψ-transform. Pass the same axes again to compare losses."""
        table = self.to_frame()
        ax = axes(ax, xlabel="excess 0-1 risk", ylabel="least excess φ-risk, ψ")
        ax.plot(table["t"], table["psi"], label=literal(self.loss.name))
        ax.legend()
        return ax

    def __repr__(self) -> str:
        return f"{self.loss.name} is {'' if self.calibrated else 'not '}calibrated: {self.reason}"


def _elementwise(name: str, given: Any, most: float, function: Callable[[Tensor], Tensor]) -> Any:
    values = torch.as_tensor(given, dtype=torch.float64).detach()
    if (outside := ~((values >= 0) & (values <= most))).any():
        raise ValueError(f"{name} must lie in [0, {most:g}], not {float(values[outside][0]):g}")
    found = torch.cat([*map(function, values.cpu().flatten().split(_VALUES_PER_BLOCK))])
    return found.view(values.shape).to(values.device) if values.dim() else float(found)


def calibration(phi: Loss | Callable[[Tensor], Tensor]) -> Calibration:
    """The calibration of a convex φ: a margin loss, or your own function of the margin.

    `losses.squared`, `absolute` and `huber` count too, since on labels ±1 they are margin losses.

    >>> found = calibration(losses.exponential)
    >>> found.calibrated, round(found.psi(0.5), 6)
    (True, 0.133975)
    """
    loss = (
        losses.as_loss(phi) if isinstance(phi, Loss | nn.modules.loss._Loss) else losses.margin(phi)
    )
    probe = Calibration(loss, False, "")
    _check_margin_loss(probe)
    step = 2.0**-20
    values = probe.phi(step * torch.arange(-2, 3, dtype=torch.float64))
    slopes = (values.diff() / step).tolist()
    # Extrapolating each side's slopes to zero cancels the curvature.
    left, right = 1.5 * slopes[1] - 0.5 * slopes[0], 1.5 * slopes[2] - 0.5 * slopes[3]
    noise = 16 * torch.finfo(torch.float64).eps * float(values.abs().max()) / step
    tolerance = noise + 2 * (abs(slopes[1] - slopes[0]) + abs(slopes[3] - slopes[2]))
    if abs(right - left) > tolerance:
        return Calibration(
            loss, False, f"φ has a kink at 0, with slopes {left:.4g} and {right:.4g}"
        )
    if right >= -tolerance:
        return Calibration(
            loss, False, f"φ'(0) = {right * (right > tolerance):.4g} is not negative"
        )
    return Calibration(loss, True, f"φ is convex, and φ'(0) = {right:.4g} is negative")


def _check_margin_loss(probe: Calibration) -> None:
    loss, name = probe.loss, probe.loss.name
    side = torch.cat([_powers(-10, -4), torch.arange(1, 161).double() / 8, _powers(5, 9)])
    grid = torch.cat([-side.flip(0), side.new_zeros(1), side])[None]
    if loss.target not in (Target.SIGN, Target.REAL, Target.LABEL) or not torch.allclose(
        loss.values(-grid, -torch.ones_like(grid))[grid[0] != 0],
        probe.phi(grid)[grid != 0],
        equal_nan=True,
    ):
        raise ValueError(f"{name} is not a function of the margin y · h(x); see losses.margin")
    values = probe.phi(grid[0])
    finite = values.isfinite()
    if values.isnan().any() or not finite[grid[0].abs() <= 2**-10].all():
        raise ValueError(f"{name} must be defined for every margin, and finite near 0")
    at, values = grid[0, finite], values[finite]
    slopes = values.diff() / at.diff()
    noise = 1e-12 * (values[1:].abs() + values[:-1].abs() + values[at == 0].abs()) / at.diff()
    if (bends := slopes.diff() < -(noise[1:] + noise[:-1])).any():
        place = float(at[1:-1][bends][0])
        raise ValueError(
            f"the test of calibration assumes a convex φ, and {name} is not, near {place:g}"
        )
    near, far = probe.phi(torch.tensor([2.0**50, 2.0**100], dtype=torch.float64)).tolist()
    if far < near - 1e-3 * abs(float(values[at == 0]) - near):
        raise ValueError(f"excess φ-risk assumes that φ is bounded below, and {name} is not")
