"""What the original's profile says about the part of it that a replay runs."""

from dataclasses import dataclass

from etreplay.analysis.timeline import profiled_step_ms
from etreplay.results.model import Result

_WELL_LINKED = 0.95  # Below this, unlinked ops would pass for time outside ops.


@dataclass(frozen=True)
class OutsideOps:
    """Host time of the profiled original that no op accounts for: Python, data loading, the profiler."""

    time_us: float
    step_us: float

    @property
    def share(self) -> float:
        return self.time_us / self.step_us


def outside_ops(result: Result) -> OutsideOps | None:
    """With several ranks, the mean of those that have a profile."""
    step_ms = profiled_step_ms(result)
    inside_us: dict[int, float] = {}
    for op in result.ops:
        host_us = op.original_host_us
        if host_us is None and op.original_clock == "host":
            host_us = op.original_us
        if host_us is not None:
            inside_us[op.rank] = inside_us.get(op.rank, 0.0) + host_us
    if not step_ms or not inside_us or (result.original.linked or 0.0) < _WELL_LINKED:
        return None
    step_us = step_ms * 1e3
    return OutsideOps(max(step_us - sum(inside_us.values()) / len(inside_us), 0.0), step_us)


def coverage_by_time(result: Result) -> float | None:
    """The share of the original's op time that belongs to ops which replayed."""
    total_us = sum(op.original_us or 0.0 for op in result.ops)
    skipped_us = [
        op.original_us for op in result.ops if op.status == "skipped" and op.original_us is not None
    ]
    if not total_us or (result.coverage.skipped and not skipped_us):
        return None
    return 1 - sum(skipped_us) / total_us


def share_that_ran(result: Result) -> float | None:
    """By the original's time, or else by count. None if work is hidden whose size nothing tells."""
    by_time, coverage = coverage_by_time(result), result.coverage
    if by_time is not None:
        return by_time
    if any(notice.code in ("hidden_work", "salvaged") for notice in result.warnings):
        return None
    return coverage.replayed / coverage.ops if coverage.ops else 1.0
