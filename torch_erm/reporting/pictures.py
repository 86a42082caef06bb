"""Pictures of a fit on one or two inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_erm.reporting.canvas import Canvas, Colour, Span

Array = NDArray[np.float64]
Scores = Callable[[Array], Array]

_PALETTE = np.array(
    [
        (0, 114, 178),
        (213, 94, 0),
        (0, 158, 115),
        (204, 121, 167),
        (230, 159, 0),
        (86, 180, 233),
        (120, 70, 170),
        (140, 110, 60),
        (190, 30, 60),
        (110, 130, 0),
        (90, 90, 90),
    ]
)
_BLUE: Colour = (0, 114, 178)
_ORANGE: Colour = (213, 94, 0)
_GREY: Colour = (70, 70, 70)
_GRID = 120


class Points(NamedTuple):
    x: Array
    y: Array
    """Values, signs or class indices."""


def draw_fit(
    scores: Scores, train: Points, test: Points | None, axes: list[str], classes: list[str] | None
) -> NDArray[np.uint8]:
    """`scores` maps `(m, d)` inputs to `(m, k)` outputs. Test points are drawn hollow."""
    groups = [(train, True)] if test is None else [(test, False), (train, True)]
    every = Points(*(np.concatenate(parts) for parts in zip(*(p for p, _ in groups), strict=True)))
    if len(axes) == 1:
        return _curve(scores, groups, every, axes[0], classes)
    return _map(scores, groups, every, axes, classes)


def _span(values: Array, margin: float) -> Span:
    low, high = float(values.min()), float(values.max())
    pad = margin * (high - low) if high - low > 1e-12 * abs(high) else max(abs(high), 1.0) / 2
    return low - pad, high + pad


def _colours(rows: NDArray[np.generic]) -> list[Colour]:
    return [(int(red), int(green), int(blue)) for red, green, blue in rows.tolist()]


def _curve(
    scores: Scores,
    groups: list[tuple[Points, bool]],
    every: Points,
    axis: str,
    classes: list[str] | None,
) -> NDArray[np.uint8]:
    grid = np.linspace(every.x.min(), every.x.max(), 400)
    values = scores(grid[:, None])
    curve, label = values[:, 0], "y"
    if classes is not None and values.shape[1] > 1:
        curve, label = values.argmax(1).astype(float), "class index"
    elif classes is not None:
        label = f"score for {classes[1]}"
    canvas = Canvas(_span(grid, 0.03), _span(every.y, 0.2 if classes is None else 0.6))
    for points, solid in groups:
        canvas.dots(points.x[:, 0], points.y, [_BLUE if solid else _ORANGE] * len(points.y), solid)
    canvas.line(grid, curve, _GREY)
    legend = [("train", _BLUE, True), ("test", _ORANGE, False)][: len(groups)]
    return canvas.finish(axis, label, [("fit", _GREY, True), *legend])


def _map(
    scores: Scores,
    groups: list[tuple[Points, bool]],
    every: Points,
    axes: list[str],
    classes: list[str] | None,
) -> NDArray[np.uint8]:
    spans = _span(every.x[:, 0], 0.05), _span(every.x[:, 1], 0.05)
    centres = (np.arange(_GRID) + 0.5) / _GRID
    grid = np.stack(np.meshgrid(*(low + (high - low) * centres for low, high in spans)), -1)
    values = np.nan_to_num(scores(grid.reshape(-1, 2)))
    if classes is None:
        low, high = _span(every.y, 0.0)
        fitted, legend = (
            values[:, 0],
            [(f"y = {low:.3g}", _BLUE, True), (f"{high:.3g}", _ORANGE, True)],
        )
    else:
        fitted = values[:, 0] if values.shape[1] == 1 else values.argmax(1)
        legend = [(name, c, True) for name, c in zip(classes, _colours(_PALETTE), strict=False)]

    def paint(y: NDArray[np.generic]) -> NDArray[np.generic]:
        numbers = y.astype(float)
        if classes is None:
            share = ((numbers - low) / (high - low)).clip(0, 1)
            stops = np.array([_BLUE, (200, 200, 200), _ORANGE])
            return np.stack([np.interp(share, [0, 0.5, 1], channel) for channel in stops.T], 1)
        index = numbers > 0 if values.shape[1] == 1 else numbers
        return _PALETTE[index.astype(int) % len(_PALETTE)]

    canvas, tint = Canvas(*spans), 0.6 if classes is None else 0.25
    canvas.fill((255 - tint * (255 - paint(fitted).astype(float))).reshape(_GRID, _GRID, 3))
    for points, solid in groups:
        canvas.dots(points.x[:, 0], points.x[:, 1], _colours(paint(points.y)), solid)
    marks = [("train", _GREY, True), ("test", _GREY, False)][: len(groups)]
    return canvas.finish(axes[0], axes[1], marks + legend)
