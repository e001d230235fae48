"""What a result says of the original: how much of it was replayed, and whether on the same hardware."""

import re
from dataclasses import dataclass

from etreplay.analysis.timeline import profiled_step_ms
from etreplay.results.model import Result

_WELL_LINKED = 0.95  # Below this, unlinked ops would pass for time outside ops.
_KIND_ONLY = re.compile(r"(cpu|cuda)(:\d+)?")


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


def hardware_difference(result: Result) -> str | None:
    """How the devices differ, or None if they are not known to."""
    then, now = result.original.device, result.environment.get("device")
    if then and now and _are_different(then, str(now)):
        return f"The original ran on {then} and the replay on {now}"
    # Single ops can change clocks on like hardware, so only a clock that one side lacks is evidence.
    timed = [op for op in result.ops if op.replay_us is not None and op.original_us is not None]
    was_gpu = any(op.original_clock == "device" for op in timed)
    is_gpu = any(op.clock == "device" for op in timed)
    if was_gpu != is_gpu and (not then or _KIND_ONLY.fullmatch(then)):
        then, now = ("a GPU", "the CPU") if was_gpu else ("the CPU", "a GPU")
        return f"The original ran on {then} and the replay on {now}"
    return None


def thread_difference(result: Result) -> str | None:
    then, now = result.original.threads, result.environment.get("threads")
    if not then or not now or then == now or any(op.clock == "device" for op in result.ops):
        return None
    return f"The original used {then} CPU thread{'s' * (then != 1)} and the replay {now}"


def _are_different(first: str, second: str) -> bool:
    first, second = (" ".join(name.lower().split()) for name in (first, second))
    kinds = [_KIND_ONLY.fullmatch(name) for name in (first, second)]
    if kinds[0] and kinds[1]:
        return kinds[0][1] != kinds[1][1]
    # One name may say more than the other, but only in whole words: an A10 is no A100.
    shorter, longer = sorted((first, second), key=len)
    return not any(kinds) and not re.search(rf"(?<!\w){re.escape(shorter)}(?!\w)", longer)
