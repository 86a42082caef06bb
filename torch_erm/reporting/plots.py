"""Matplotlib axes and pandas frames, for results that have `.plot()` and `.to_frame()`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_erm.extras import require


def axes(ax: Any = None, **labels: Any) -> Any:
    """`ax`, or the axes of a new figure, with settings such as `xlabel=` and `yscale=` applied."""
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plots")
        _, ax = pyplot.subplots(figsize=(6.4, 4.0), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    ax.set(**labels)
    return ax


def log_x(ax: Any, places: Sequence[float]) -> None:
    """A logarithmic x axis, with room for zero, and plain labels where it spans few decades."""
    ticker = require("matplotlib.ticker", "plots")
    least = min((place for place in places if place > 0), default=1)
    if min(places) <= 0:
        ax.set_xscale("symlog", linthresh=least)
        ax.set_xlim(left=min(places) - least / 4)
        return
    ax.set_xscale("log")
    if 3 * least <= max(places) <= 300 * least:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    elif max(places) < 3 * least:
        ax.set_xscale("linear")


def literal(text: object) -> str:
    """A user's name as a label that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def plain(values: Any) -> Any:
    """A tensor, on any device, as a numpy array. Anything else is left as it is."""
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


def frame(columns: Mapping[str, Any]) -> Any:
    """A data frame whose columns may be given as tensors."""
    return require("pandas", "plots").DataFrame({name: plain(c) for name, c in columns.items()})
