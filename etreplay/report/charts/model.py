"""The kinds of chart, as plain data. Like a Document's, their strings are untrusted text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from etreplay.core.intervals import Interval

Unit = Literal["us", "bytes", "share", "count", "FLOP/s", "B/s", "FLOP/B"]


class Bar(NamedTuple):
    start: float
    end: float
    group: str  # Decides its colour, and is named in the legend.
    name: str
    details: tuple[str, ...] = ()  # For the first of the chart's `fields`.


@dataclass
class Lane:
    title: str
    bars: list[Bar] = field(default_factory=list)
    # A `band` is pale and names what the lanes below it do. Many `thin` ones share the room of a few.
    style: Literal["plain", "heading", "band", "thin", "marked"] = "plain"
    views: tuple[str, ...] = ()  # A chart with several views shows one at a time.
    critical: list[Interval] = field(default_factory=list)
    estimate: float | None = None  # Its bar is then the interval around this.


@dataclass
class Lanes:
    """Bars in rows, along one axis."""

    title: str
    lanes: list[Lane]
    fields: Sequence[str] = ()
    unit: Unit = "us"
    note: str = ""
    rules: list[float] = field(default_factory=list)  # Where dashed lines cross the lanes.
    is_timeline: bool = False

    def __bool__(self) -> bool:
        return any(lane.bars for lane in self.lanes)


class Point(NamedTuple):
    x: float
    y: float
    group: str
    name: str
    details: tuple[str, ...] = ()
    weight: float = 0.0  # From 0 to 1. A heavier one is larger.


class Axis(NamedTuple):
    title: str
    unit: Unit


class Line(NamedTuple):
    """On logarithmic axes, where y is `factor` times x to the `power`."""

    factor: float
    power: int
    text: str


@dataclass
class Points:
    """Dots on logarithmic axes, or with `is_filled` columns on linear ones."""

    title: str
    points: list[Point]
    x: Axis
    y: Axis
    fields: Sequence[str] = ()
    note: str = ""
    lines: list[Line] = field(default_factory=list)
    is_filled: bool = False

    def __bool__(self) -> bool:
        return bool(self.points)


@dataclass
class Grid:
    """A table of any length, to sort and search. A title that ends in µs has times."""

    title: str
    texts: dict[str, list[str]]  # The first column stands before the numbers, and the others after them.
    numbers: dict[str, Sequence[float | None]]
    note: str = ""

    def __bool__(self) -> bool:
        return any(self.texts.values())


Chart = Lanes | Points | Grid
