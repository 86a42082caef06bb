"""Axes, marks and a legend on a bitmap. Importing matplotlib takes longer than most fits."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
Span = tuple[float, float]

_SIZE = (800, 600)
_LEFT, _TOP, _RIGHT, _BOTTOM = 110, 56, 24, 84
_INK: Colour = (40, 40, 40)
_MOST_CHARACTERS = 16


def _ticks(low: float, high: float) -> Iterable[tuple[float, str]]:
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= rough)
    digits = max(math.ceil(math.log10(max(abs(low), abs(high)) / step)) + 1, 4)
    for index in range(math.ceil(low / step), math.floor(high / step) + 1):
        yield index * step, f"{index * step:.{digits}g}"


class Canvas:
    def __init__(self, x_span: Span, y_span: Span) -> None:
        self.spans = (x_span, y_span)
        self.size = (_SIZE[0] - _LEFT - _RIGHT, _SIZE[1] - _TOP - _BOTTOM)
        self.plot = Image.new("RGB", self.size, "white")
        self.pen = ImageDraw.Draw(self.plot)

    def _pixels(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
        (left, right), (bottom, top) = self.spans
        shares = np.stack([(x - left) / (right - left), (top - y) / (top - bottom)], 1)
        return shares.clip(-10, 10) * self.size

    def fill(self, colours: NDArray[np.float64]) -> None:
        """Cover the plot with a grid of colours whose first row is the lowest."""
        grid = Image.fromarray(colours[::-1].astype(np.uint8))
        self.plot.paste(grid.resize(self.size, Image.Resampling.BILINEAR))

    def line(self, x: NDArray[np.float64], y: NDArray[np.float64], colour: Colour) -> None:
        finite = np.isfinite(y)
        self.pen.line(self._pixels(x[finite], y[finite]).ravel().tolist(), colour, 5, "curve")

    def dots(
        self, x: NDArray[np.float64], y: NDArray[np.float64], colours: Iterable[Colour], solid: bool
    ) -> None:
        for (across, down), colour in zip(self._pixels(x, y).tolist(), colours, strict=False):
            _dot(self.pen, across, down, colour, solid)

    def finish(
        self, x_label: str, y_label: str, legend: list[tuple[str, Colour, bool]]
    ) -> NDArray[np.uint8]:
        page = Image.new("RGB", _SIZE, "white")
        page.paste(self.plot, (_LEFT, _TOP))
        pen, font = ImageDraw.Draw(page), ImageFont.load_default(25)
        right, bottom = _LEFT + self.size[0], _TOP + self.size[1]
        pen.rectangle((_LEFT, _TOP, right, bottom), outline=_INK, width=2)
        (x_low, x_high), (y_low, y_high) = self.spans
        for value, text in _ticks(x_low, x_high):
            across = _LEFT + (value - x_low) / (x_high - x_low) * self.size[0]
            pen.line((across, bottom, across, bottom + 5), _INK)
            pen.text((across, bottom + 9), text, _INK, font, "mt")
        for value, text in _ticks(y_low, y_high):
            down = bottom - (value - y_low) / (y_high - y_low) * self.size[1]
            pen.line((_LEFT - 5, down, _LEFT, down), _INK)
            pen.text((_LEFT - 9, down), text, _INK, font, "rm")
        pen.text(((_LEFT + right) / 2, _SIZE[1] - 24), _short(x_label), _INK, font, "mm")
        pen.text((8, _TOP / 2), _short(y_label), _INK, font, "lm")
        across = max(_LEFT, 36 + font.getlength(_short(y_label)))
        for text, colour, solid in legend:
            _dot(pen, across + 4, _TOP / 2, colour, solid)
            pen.text((across + 18, _TOP / 2), _short(text), _INK, font, "lm")
            across += 42 + font.getlength(_short(text))
        # Drawing large and shrinking smooths the edges, and TensorBoard's thumbnails stay legible.
        return np.array(page.reduce(2))


def _dot(pen: ImageDraw.ImageDraw, x: float, y: float, colour: Colour, solid: bool) -> None:
    if solid:
        pen.ellipse((x - 7, y - 7, x + 7, y + 7), colour, "white")
    else:
        pen.ellipse((x - 5, y - 5, x + 5, y + 5), outline=colour, width=2)


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
