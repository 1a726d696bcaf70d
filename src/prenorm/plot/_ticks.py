"""Token labels on a matplotlib axis: literal text, and no more of it than can be read."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, Locator

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST_LABEL = 20  # characters; one long token would squeeze the map out of the figure
LINE_HEIGHT = 1.3  # in font sizes


def label_axis(axis: Axis, labels: Sequence[str], points: float) -> None:
    axis.set_tick_params(labelsize=points, length=2)
    axis.set_major_locator(_AsManyAsFit(len(labels), points))
    axis.set_major_formatter(_Tokens(labels))


class _AsManyAsFit(Locator):
    """Every n-th token. Decided at each draw, so zooming or resizing brings the others back."""

    def __init__(self, count: int, points: float) -> None:
        self.count = count
        self.points = points

    def __call__(self) -> Sequence[float]:
        assert isinstance(self.axis, Axis)
        axes = self.axis.axes
        pixels = axes.bbox.width if self.axis is axes.xaxis else axes.bbox.height
        room = max(pixels, 1) * 72 / axes.figure.dpi / (self.points * LINE_HEIGHT)
        low, high = sorted(self.axis.get_view_interval())
        step = math.ceil((high - low) / room)
        return range(max(math.ceil(low), 0), min(math.floor(high) + 1, self.count), step)


class _Tokens(Formatter):
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels

    def __call__(self, x: float, pos: int | None = None) -> str:
        label = self.labels[round(x)] if 0 <= round(x) < len(self.labels) else ""
        return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"

    def format_ticks(self, values: list[float]) -> list[str]:
        # Ticks are made on demand and do not inherit `parse_math`, so it is set on every draw.
        assert isinstance(self.axis, Axis)
        for tick in self.axis.get_major_ticks(len(values)):
            tick.label1.set(**LITERAL)
            tick.label2.set(**LITERAL)
        return [self(value) for value in values]
