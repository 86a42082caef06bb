"""The report's pictures. They hold none of the user's text."""

import base64
import io
import math
from typing import Any

import torch_erm as erm
from torch_erm.cli.report.markup import Markup, tag
from torch_erm.extras import require
from torch_erm.studies.curves import LearningCurve


def _axes(height: float = 3.2, **labels: Any) -> Any:
    """Axes that need no display, and that pyplot does not keep."""
    figure = require("matplotlib.figure", "plots").Figure((7.5, height), layout="constrained")
    ax = figure.subplots()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(**labels)
    return ax


def _picture(ax: Any, description: str) -> Markup:
    drawn = io.BytesIO()
    with require("matplotlib", "plots").rc_context({"svg.hashsalt": "torch_erm"}):
        ax.figure.savefig(drawn, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawn.getvalue()).decode()}"
    return tag("img", src=source, alt=description)


def _legend_above(ax: Any) -> None:
    ax.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def _widen_scale(ax: Any, values: list[float]) -> None:
    """A few huge risks must not flatten the others."""
    if 0 < 50 * min(values) < max(values) < math.inf:
        ax.set_yscale("log")


def risk_curves(result: erm.Result) -> Markup:
    history = result.history
    ax = _axes(xlabel="step", ylabel=f"{result.loss} risk")
    marker = "o" if len(history["step"]) <= 30 else None
    for part in ("train", "test"):
        ax.plot(history["step"], history[f"{part}_risk"], marker=marker, markersize=4, label=part)
    _widen_scale(ax, history["train_risk"] + history["test_risk"])
    if marker:
        ax.locator_params("x", integer=True)
    else:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(left=0)
        ax.xaxis.set_major_formatter("{x:,.0f}")
    _legend_above(ax)
    return _picture(ax, "Train and test risk at each step")


def learning_curve(curve: LearningCurve) -> Markup:
    """For classes, the error rate: few rows are separable, which makes the loss arbitrary."""
    ax = _axes()
    if "zero_one" in curve.test_metrics:
        curve.plot(ax, "zero_one").set_ylabel("error rate")
    else:
        _widen_scale(curve.plot(ax), curve.test_risk.mean(1).tolist())
    ax.set_title("")
    _legend_above(ax)
    ax.set_xticks(curve.sizes, [f"{size:,}" for size in curve.sizes])
    ax.set_xticks([], minor=True)
    return _picture(ax, "Train and test risk by number of training rows")


def gap(result: erm.Result) -> Markup:
    interval = result.test_interval
    assert interval is not None
    ax = _axes(1.5, xlabel=f"{result.loss} risk", ylim=(-0.6, 1.6))
    ax.plot([result.train_risk], [1], "o")
    ax.plot([interval.value], [0], "o")
    ax.plot([interval.low, interval.high], [0, 0], "|-", color="C1")
    ax.axvline(result.train_risk, color="C0", linewidth=0.8, linestyle=":")
    ax.set_yticks([1, 0], ["train", "test"])
    return _picture(ax, "Train risk, and test risk with its interval")


def residuals(predicted: Any, observed: Any) -> Markup:
    ax = _axes(xlabel="prediction", ylabel="target − prediction")
    ax.axhline(0, color="0.5", linewidth=0.8)
    ax.plot(predicted, observed - predicted, "o", color="C1", markersize=4.5, alpha=0.6, mew=0)
    return _picture(ax, "Residuals of the test rows against their predictions")
