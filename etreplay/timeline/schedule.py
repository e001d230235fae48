"""Laying spans out from their lengths and edges, and the chain of them that decided when a step ended."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from etreplay.timeline.model import IDLE_KINDS, Span, Step, Timeline, is_queued


class Scheduler:
    """It prepares the edges once, for any number of schedules."""

    def __init__(self, timeline: Timeline) -> None:
        positions = timeline.positions
        self.recorded_us = [span.length_us for span in timeline.spans]
        self._starts_us = [span.start_us for span in timeline.spans]
        self._leftovers = [at for at, span in enumerate(timeline.spans) if span.is_leftover]
        # Most spans follow just one other, at once. For those this has its position.
        self._edges: list[int | list[tuple[int, float]]] = [
            positions[span.after[0][0]]
            if len(span.after) == 1 and not is_queued(span)
            else [(positions[earlier], timeline.delay_us(span, reason)) for earlier, reason in span.after]
            for span in timeline.spans
        ]

    def ends_us(self, lengths_us: Sequence[float], with_leftovers: bool = True) -> list[float]:
        """When each span ends if it starts as soon as it may. One without edges starts as it did."""
        ends_us: list[float] = []
        if self._leftovers and not with_leftovers:
            lengths_us = list(lengths_us)
            for position in self._leftovers:
                lengths_us[position] = -inf
        for edges, length_us in zip(self._edges, lengths_us, strict=True):
            if isinstance(edges, int):
                ends_us.append(ends_us[edges] + length_us)
                continue
            start_us = -inf if edges else self._starts_us[len(ends_us)]
            for earlier, delay_us in edges:
                if (ready_us := ends_us[earlier] + delay_us) > start_us:
                    start_us = ready_us
            ends_us.append(start_us + length_us)
        return ends_us


class Piece(NamedTuple):
    """A stretch of a critical path. With `is_gap` it is the time before the span, in which nothing ran."""

    span: Span
    start_us: float
    end_us: float
    is_gap: bool = False

    @property
    def length_us(self) -> float:
        return self.end_us - self.start_us


def critical_path(timeline: Timeline, step: Step, across_ranks: bool = True) -> Iterator[Piece]:
    """The recorded step, from its end backwards, along whatever each span waited for last.

    Where a rank waited for another, the path goes on there. Without `across_ranks` it has the waiting.
    """
    span, now_us, start_us = step.end, step.end.end_us, step.start.end_us
    while now_us > start_us:
        stays = span.kind == "waiting" and not across_ranks
        if (stays or span.kind not in IDLE_KINDS) and span.start_us < now_us:
            yield Piece(span, max(span.start_us, start_us), now_us)
            now_us = span.start_us
        earlier = span.after[0] if span.after else None
        if len(span.after) > 1 and not stays:
            earlier = max(span.after, key=lambda edge: edge[0].end_us + timeline.delay_us(span, edge[1]))
        ended_us = earlier[0].end_us if earlier else start_us
        if ended_us < now_us and now_us > start_us:
            yield Piece(span, max(ended_us, start_us), now_us, is_gap=True)
        span, now_us = earlier[0] if earlier else span, min(ended_us, now_us)
