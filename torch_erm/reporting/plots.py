"""Matplotlib axes and pandas frames, for results that have `.plot()` and `.to_frame()`."""

from collections.abc import Mapping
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


def literal(text: object) -> str:
    """A user's name as a label that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def plain(values: Any) -> Any:
    """A tensor, on any device, as a numpy array. Anything else is left as it is."""
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


def frame(columns: Mapping[str, Any]) -> Any:
    """A data frame whose columns may be given as tensors."""
    return require("pandas", "plots").DataFrame({name: plain(c) for name, c in columns.items()})
