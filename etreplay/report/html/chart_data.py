"""Charts as the page's script reads them: in columns, with each text stored once, and compressed."""

import base64
import gzip
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from etreplay.core.text import printable
from etreplay.report.charts.model import Bar, Chart, Grid, Lanes, Point, Points
from etreplay.report.demangling import demangled
from etreplay.report.document import TEXT_LIMIT, clipped
from etreplay.results.file import to_json


def packed(charts: Sequence[Chart]) -> str:
    encoder = _Encoder()
    data = {"charts": list(map(encoder.chart, charts))}
    texts = [printable(clipped(text, TEXT_LIMIT)) for text in demangled(list(encoder.texts))]
    return base64.b64encode(
        gzip.compress(to_json(data | {"texts": texts}, indent=False), 4, mtime=0)
    ).decode()


class _Encoder:
    def __init__(self) -> None:
        self.texts = {"": 0}

    def chart(self, chart: Chart) -> dict[str, Any]:
        if isinstance(chart, Grid):
            return self._grid(chart)
        if isinstance(chart, Lanes):
            lanes = [
                vars(lane) | {"title": printable(lane.title), "bars": self._marks(lane.bars)}
                for lane in chart.lanes
            ]
            return vars(chart) | {"kind": "lanes", "lanes": lanes}
        return self._points(chart)

    def _points(self, chart: Points) -> dict[str, Any]:
        points = sorted(chart.points)
        return vars(chart) | {
            "kind": "points",
            "points": self._marks(points) | {"weight": [round(point.weight, 3) for point in points]},
            "x": chart.x._asdict(),
            "y": chart.y._asdict(),
            "lines": [line._asdict() for line in chart.lines if line.factor],
        }

    def _marks(self, marks: Sequence[Bar | Point]) -> dict[str, Any]:
        """`a` and `b` are a bar's start and end, or a point's x and y."""
        a, b, groups, names, details, *_ = zip(*marks, strict=True) if marks else [()] * 5
        return {
            "a": a,
            "b": b,
            "group": self._positions(groups),
            "name": self._positions(names),
            "details": list(map(self._positions, zip_longest(*details, fillvalue=""))),
        }

    def _grid(self, grid: Grid) -> dict[str, Any]:
        """A column that tells no two rows apart is left out."""
        first, *others = (
            {"title": title, "texts": self._positions(own)}
            for at, (title, own) in enumerate(grid.texts.items())
            if not at or len(set(own)) > 1
        )
        numbers = [
            {"title": title, "numbers": [each and round(each, 1) for each in own]}
            for title, own in grid.numbers.items()
            if any(each is not None for each in own)
        ]
        return {"kind": "grid", "title": grid.title, "columns": [first, *numbers, *others]}

    def _positions(self, texts: Iterable[str]) -> list[int]:
        known = self.texts
        return [known.setdefault(text, len(known)) for text in texts]
