"""The geometry of the charts that templates/charts.html draws as SVG, in pixels from the top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

# Okabe and Ito's palette suits color-blind readers, and both the dark page and white paper.
ORANGE, SKY_BLUE, GREEN, BLUE, VERMILION, PURPLE = "#e69f00", "#56b4e9", "#009e73", "#3380d0", "#d55e00", "#cc79a7"
GRAY, FOREGROUND = "#8a8f98", "currentColor"

_MAX_TICK_INTERVALS = 7
_CHARACTER_WIDTH = 7.5  # an upper bound for the mean, as text is not measured
_MAX_LABEL_LENGTH = 14

type Interval = tuple[float, float]


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    x_interval: Interval | None = None
    y_interval: Interval | None = None


class Curve(NamedTuple):
    """`name` is its entry in the legend, which curves may share. `page` is the relative path that it links to."""

    name: str
    color: str
    points: Sequence[Point]
    is_dashed: bool = False
    label: str = ""
    page: str | None = None


@dataclass(frozen=True)
class Axis:
    """`minimum` lies at the pixel `start`, and `maximum` at `end`."""

    title: str
    minimum: float
    maximum: float
    ticks: range
    start: float
    end: float

    @classmethod
    def from_values(cls, title: str, values: Sequence[float], start: float, end: float) -> Self:
        """An axis that spans `values`, with a tick step of 1, 2 or 5 times a power of ten."""
        minimum = math.floor(min(values, default=0))
        maximum = max([minimum + 1, *map(math.ceil, values)])
        min_step = max((maximum - minimum) / _MAX_TICK_INTERVALS, 1)
        power = 10 ** math.floor(math.log10(min_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        return cls(title, minimum, maximum, range(math.ceil(minimum / step) * step, maximum + 1, step), start, end)

    def to_pixel(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (value - self.minimum) / (self.maximum - self.minimum), 1)


@dataclass(frozen=True)
class Chart:
    """`name` is the stem of its download. `x_labels` stand above the plot, by x."""

    name: str
    title: str
    x_title: str
    y_title: str
    curves: Sequence[Curve]
    x_labels: Sequence[tuple[float, str]] = ()

    width: ClassVar = 500

    @cached_property
    def x(self) -> Axis:
        values = [value for point in self._points for value in (point.x, *(point.x_interval or ()))]
        return Axis.from_values(self.x_title, [*values, *(x for x, _ in self.x_labels)], 62, self.width - 24)

    @cached_property
    def y(self) -> Axis:
        values = [value for point in self._points for value in (point.y, *(point.y_interval or ()))]
        return Axis.from_values(self.y_title, [0, *values], 250, 26)

    @property
    def is_dense(self) -> bool:
        return len(self.curves) > 60

    @property
    def height(self) -> float:
        return max((y for _, y, _ in self.legend), default=self.y.start + 40) + 14

    @cached_property
    def legend(self) -> list[tuple[float, float, Curve]]:
        """The position of each name's entry, in rows below the plot."""
        entries, x, y = [], 14.0, self.y.start + 62
        for curve in {curve.name: curve for curve in self.curves}.values():
            if x + (width := 36 + _CHARACTER_WIDTH * len(curve.name)) > self.width:
                x, y = 14, y + 18
            entries.append((x, y, curve))
            x += width
        return entries

    def place_x_labels(self) -> list[tuple[float, str]]:
        """The center and the text of each of `x_labels` that fits beside the previous one."""
        placed, left = [], 0.0
        for x, label in sorted(self.x_labels):
            text = label if len(label) <= _MAX_LABEL_LENGTH else f"\N{HORIZONTAL ELLIPSIS}{label[-_MAX_LABEL_LENGTH:]}"
            half_width = _CHARACTER_WIDTH * len(text) / 2
            if (center := min(self.x.to_pixel(x), self.width - half_width)) - half_width >= left:
                placed.append((center, text))
                left = center + half_width + _CHARACTER_WIDTH
        return placed

    def trace_line(self, curve: Curve) -> str:
        """An SVG path."""
        return "M" + " ".join(self._format_position(point.x, point.y) for point in curve.points)

    def trace_intervals(self, curve: Curve) -> str:
        """An SVG path with a bar for each interval."""
        bars = [[(x, point.y) for x in point.x_interval] for point in curve.points if point.x_interval]
        bars += [[(point.x, y) for y in point.y_interval] for point in curve.points if point.y_interval]
        return "".join(f"M{self._format_position(*start)} {self._format_position(*end)}" for start, end in bars)

    @property
    def _points(self) -> list[Point]:
        return [point for curve in self.curves for point in curve.points]

    def _format_position(self, x: float, y: float) -> str:
        return f"{self.x.to_pixel(x):g},{self.y.to_pixel(y):g}"
