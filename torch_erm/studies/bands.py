"""Curves of risk with a band for the spread over repeats."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from torch_erm.reporting.plots import plain

_WIDE = 50


def draw_band(ax: Any, places: Sequence[Any], risks: Tensor, label: str, **style: Any) -> None:
    """The mean of `(places, repeats)` risks, and the middle 80% of them."""
    values = plain(risks)
    (line,) = ax.plot(places, values.mean(1), marker="o", markersize=3, label=label, **style)
    low, high = np.quantile(values, [0.1, 0.9], axis=1, method="nearest")
    ax.fill_between(places, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def draw_risks(
    ax: Any, places: Sequence[Any], train: Tensor, test: Tensor, converged: Tensor
) -> None:
    """Train and test risk, with a cross at each fit that did not converge."""
    draw_band(ax, places, train, "train")
    draw_band(ax, places, test, "test")
    mark_unconverged(ax, places, test, converged)
    typical = test.mean(1)
    if typical.min() > 0 and typical.max() > _WIDE * typical.min():
        ax.set_yscale("log")
        # The train risk of a class that interpolates is rounding, far below all else.
        ax.set_ylim(bottom=max(float(train.mean(1).min()) / 2, float(typical.min()) / _WIDE))


def mark_unconverged(ax: Any, places: Sequence[Any], risks: Tensor, converged: Tensor) -> None:
    failed = plain(~converged)
    if failed.any():
        where = np.asarray(places)[failed.nonzero()[0]]
        ax.plot(where, plain(risks)[failed], "x", color="C3", markersize=4, label="not converged")


def draw_parts(ax: Any, parts: dict[str, float], whole: str) -> None:
    """Bars that each begin where the last ended, and one for their sum."""
    names = [name.replace("_", " ") for name in parts]
    values = np.array(list(parts.values()))
    colours = [f"C{index}" for index in range(len(parts))]
    bars = ax.barh(
        [*names, whole],
        [*values, values.sum()],
        left=[*(values.cumsum() - values), 0],
        color=[*colours, "0.5"],
    )
    ax.bar_label(bars, [f"{value:.3g}" for value in (*values, values.sum())], padding=3)
    ax.invert_yaxis()
    ends = [0.0, *values.cumsum()]
    room = 0.18 * (max(ends) - min(ends))  # For the labels.
    if 0 < room < math.inf:
        ax.set_xlim(min(ends) - room * (values.min() < 0), max(ends) + room)
