"""The longest chain of dependent ops: what the step would take with unlimited parallelism."""

from dataclasses import dataclass

from etreplay.analysis.timeline import Side, work_times
from etreplay.results.model import OpRow, Result


@dataclass(frozen=True)
class CriticalPath:
    ops: list[OpRow]  # In order.
    times_us: list[float]
    work_us: float  # Of all the rank's ops, on the path or not.

    @property
    def length_us(self) -> float:
        return sum(self.times_us)


def critical_path(result: Result, rank: int, side: Side = "replay") -> CriticalPath | None:
    """Within one rank. Waiting for other ranks is part of each collective's latency."""
    work = work_times(result, rank, side)
    work_us = sum(time_us for _, time_us in work)
    if not work_us:
        return None
    position: dict[int, int] = {}
    finish_us: list[float] = []
    previous: list[int | None] = []
    for index, (op, time_us) in enumerate(work):  # Issue order is a topological order.
        earlier = (position[node] for node in op.after if node in position)
        latest = max(earlier, key=finish_us.__getitem__, default=None)
        previous.append(latest)
        finish_us.append(time_us + (0.0 if latest is None else finish_us[latest]))
        position[op.node] = index
    chain = []
    link: int | None = max(range(len(work)), key=finish_us.__getitem__)
    while link is not None:
        chain.append(work[link])
        link = previous[link]
    chain.reverse()
    return CriticalPath([op for op, _ in chain], [time_us for _, time_us in chain], work_us)
