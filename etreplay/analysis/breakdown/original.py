"""A replay beside the original run: how much of it was replayed, and whether on the same hardware."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from etreplay.core.host import DEVICE_TYPE, are_different_devices
from etreplay.results.model import HELD_ALONE, Result, Skip, lost_ops, step_count

_MIN_LINKED = 0.95  # If fewer ops are found in the profile, the others would look like time outside ops.


def replay_ms(result: Result) -> float | None:
    """The time to hold against the original's: the whole step where it is known."""
    return (result.whole_step or result.step).median_ms


def is_other_mode(result: Result) -> bool:
    """Whether the original is known to have been timed in another mode than the replay."""
    return result.original.mode not in (None, result.settings.get("mode"))


def profiled_step_ms(result: Result) -> float | None:
    """The original step that the ops' original times are part of, if the replay covers all of it."""
    original = result.original
    if result.coverage.partial:
        return None
    return original.profiled_step_ms or (original.step_ms if original.source != "unprofiled" else None)


def outside_ops_us(result: Result) -> float | None:
    """Host time of the profiled original that no op accounts for: Python, data loading, the profiler.

    With several ranks, it is the mean of those that have a profile.
    """
    step_ms = profiled_step_ms(result)
    inside_us: dict[int, float] = {}
    for op in result.ops:
        host_us = op.original_host_us
        if host_us is None and op.original_clock == "host":
            host_us = op.original_us
        if host_us is not None:
            inside_us[op.rank] = inside_us.get(op.rank, 0.0) + host_us
    if not step_ms or not inside_us or (result.original.linked or 0.0) < _MIN_LINKED:
        return None
    return max(step_ms * 1e3 - fmean(inside_us.values()) / step_count(result), 0.0)


def coverage_by_time(result: Result, with_held: bool = False) -> float | None:
    """The share of the original's op time that belongs to ops which replayed, or were held if that counts.

    A lone rank's collectives are no part of it.
    """
    alone = {skip.node for skip in result.coverage.skipped if skip.reason == HELD_ALONE}
    ops = [op for op in result.ops if not (op.kind == "collective" and op.node in alone)]
    total_us = sum(op.original_us or 0.0 for op in ops)
    skipped = [op for op in ops if op.status == "skipped" and op.original_us is not None]
    if not total_us or (lost_ops(result) and not skipped):
        return None
    return 1 - sum(op.original_us or 0.0 for op in skipped if not (with_held and op.held_us)) / total_us


def skipped_shares(
    skipped: Iterable[Skip], timed: Iterable[tuple[int, int, str, float | None, str]]
) -> dict[tuple[str, str], float]:
    """By name and reason, of the original's op time. `timed` has rank, node, name, time and clock."""
    reasons = {(skip.rank, skip.node, skip.name): skip.reason for skip in skipped}
    times_us: dict[str, dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(float))
    for rank, node, name, time_us, clock in timed if reasons else ():
        if time_us:
            times_us[clock][name, reasons.get((rank, node, name), "")] += time_us
    own_us = times_us["device"] or times_us["host"]
    total_us = sum(own_us.values())
    return {key: time_us / total_us for key, time_us in own_us.items() if key[1]}


def share_that_ran(result: Result, with_held: bool = False) -> float | None:
    """The share of the original's work that replayed: by time if there is a profile, else by op count.

    None if the trace lacks work of unknown size.
    """
    by_time, coverage = coverage_by_time(result, with_held), result.coverage
    if by_time is not None:
        return by_time
    if coverage.hidden_work or result.trace.salvaged:
        return None
    return 1 - len(lost_ops(result)) / coverage.ops if coverage.ops else 1.0


def hardware_difference(result: Result) -> str | None:
    """How the devices differ, or None if they are not known to."""
    original, replay = result.original.device, result.environment.get("device")
    if original and replay and are_different_devices(original, replay):
        return f"The original ran on {original} and the replay on {replay}"
    # One op can lack kernel time on the same hardware, so look for a side that has none at all.
    timed = [op for op in result.ops if op.replay_us is not None and op.original_us is not None]
    was_gpu = any(op.original_clock == "device" for op in timed)
    is_gpu = any(op.clock == "device" for op in timed)
    if was_gpu != is_gpu and (not original or DEVICE_TYPE.fullmatch(original)):
        original, replay = ("a GPU", "the CPU") if was_gpu else ("the CPU", "a GPU")
        return f"The original ran on {original} and the replay on {replay}"
    return None


def thread_difference(result: Result) -> str | None:
    original, replay = result.original.threads, result.environment.get("threads")
    if not original or not replay or original == replay or any(op.clock == "device" for op in result.ops):
        return None
    threads = "thread" if original == 1 else "threads"
    return f"The original used {original} CPU {threads} and the replay {replay}"
