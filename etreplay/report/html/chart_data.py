"""What the page's script draws, in columns and with each string stored once, to keep large pages small."""

from typing import Any

from etreplay.analysis.critical_path import critical_path
from etreplay.analysis.timeline import Side, slowest_rank, timeline
from etreplay.report.text import clipped, printable
from etreplay.results.model import Result

_CHARTED_RANKS = 16
_TEXT_LIMIT = 300
_SIDES: tuple[Side, Side] = ("original", "replay")


def chart_data(result: Result) -> dict[str, Any]:
    ops = result.ops
    strings: dict[str, int] = {}

    def indices(texts: Any) -> list[int]:
        return [strings.setdefault(text, len(strings)) for text in texts]

    text_columns = {
        name: indices(getattr(op, name) for op in ops)
        for name in ("name", "shapes", "phase", "status", "kind", "clock")
    }
    text_columns["scope"] = indices(" / ".join(op.scope) for op in ops)
    return {
        "strings": [printable(clipped(text, _TEXT_LIMIT)) for text in strings],
        "text": text_columns,
        "numbers": {
            "rank": [op.rank for op in ops],
            "node": [op.node for op in ops],
            "replay": [_rounded(op.replay_us) for op in ops],
            "original": [_rounded(op.original_us) for op in ops],
            "live": [op.live_bytes for op in ops],
        },
        "ranks": _charted_ranks(result),
    }


def _charted_ranks(result: Result) -> list[dict[str, Any]]:
    """The slowest rank comes first, and is the one that the page opens with."""
    ranks = list(dict.fromkeys([slowest_rank(result), *(op.rank for op in result.ops)]))[:_CHARTED_RANKS]
    row_of = {id(op): row for row, op in enumerate(result.ops)}
    charted = []
    for rank in ranks:
        lanes: dict[tuple[str, str], list[tuple[int, float, float]]] = {}
        for side in _SIDES:
            for span in sorted(timeline(result, rank, side), key=lambda span: span.lane == "communication"):
                bar = (row_of[id(span.op)], round(span.start_us, 2), round(span.end_us, 2))
                lanes.setdefault((side, span.lane), []).append(bar)
        path = critical_path(result, rank) if any(op.after for op in result.ops) else None
        charted.append(
            {
                "rank": rank,
                "lanes": [{"side": side, "lane": lane, "bars": bars} for (side, lane), bars in lanes.items()],
                "critical": [row_of[id(op)] for op in path.ops] if path else [],
            }
        )
    return charted


def _rounded(time_us: float | None) -> float | None:
    return None if time_us is None else round(time_us, 2)
