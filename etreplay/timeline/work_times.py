"""What ops took without their waiting, for a simulator that does the waiting itself."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from etreplay.core.intervals import Intervals
from etreplay.core.recorded import Timing
from etreplay.timeline.model import Rank


class Pause(NamedTuple):
    """Between two ops the host waits for the kernels of some, and then does work of its own."""

    awaited: set[int]  # By node id.
    work_us: float


class OpWork(NamedTuple):
    before: list[Pause]
    host_us: float
    transfer_us: float | None  # None unless all ranks' files show how much of it was waiting.


def op_work(rank: Rank, timings: Mapping[int, Timing], start_us: float, end_us: float) -> dict[int, OpWork]:
    """By node id, for the ops of a step with these bounds. What follows the last op is under 0."""
    offset_us = rank.offset_us
    on_host = [span for span in rank.spans if span.lane.startswith("thread")]
    working = Intervals(
        (each.start_us, each.end_us) for each in on_host if each.length_us and each.kind != "profiler"
    )
    waits = sorted((span for span in on_host if span.kind == "blocked"), key=lambda span: span.start_us)
    spans = {
        node: [rank.kernels[k.key] for k in own.kernels if k.key in rank.kernels]
        for node, own in timings.items()
    }
    launchers = {span: node for node, own in spans.items() for span in own}

    def pauses(waited_since_us: float, since_us: float, until_us: float) -> Iterator[Pause]:
        first, last = (
            bisect_left(waits, us, key=lambda span: span.start_us) for us in (waited_since_us, until_us)
        )
        awaited: set[int] = set()
        for wait in waits[first:last]:
            if nodes := {launchers[span] for span, _ in wait.after if span in launchers}:
                if wait.start_us > since_us:
                    yield Pause(awaited, working.overlap_us(since_us, wait.start_us))
                    awaited, since_us = set(), wait.start_us
                awaited |= nodes
        yield Pause(awaited, working.overlap_us(since_us, until_us))

    found, began_us, ended_us = {}, start_us + offset_us, start_us + offset_us
    for node, timing in (*timings.items(), (0, Timing(end_us, 0.0))):
        own_start_us = max(timing.start_us + offset_us, ended_us)
        own_end_us = max(timing.start_us + timing.host_us + offset_us, own_start_us)
        is_told = spans.get(node) and all(span.kind != "collective" for span in spans[node])
        transfer_us = sum(span.length_us for span in spans[node]) if is_told else None
        before = list(pauses(began_us, ended_us, own_start_us))
        found[node] = OpWork(before, working.overlap_us(own_start_us, own_end_us), transfer_us)
        began_us, ended_us = own_start_us, own_end_us
    return found
