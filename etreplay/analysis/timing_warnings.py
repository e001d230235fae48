"""Warnings that a result's timings may mislead, found from the result alone."""

from collections import Counter, defaultdict
from statistics import median

from etreplay.analysis.breakdown.original import hardware_difference, thread_difference
from etreplay.analysis.stats import all_samples, quartiles, repeat_medians
from etreplay.core.gpu_state import describe_state, differ
from etreplay.core.notice import Notice
from etreplay.results.model import OpRow, Result

_NOISY_SPREAD = 0.15  # Interquartile range over the median.
_DRIFT = 0.10
_REPEAT_SPREAD = 0.20
_SLOW_FIRST_RATIO = 2.0
_OUTLIER_RATIO = 5.0
# Below these, the profiler's own cost can explain an op that looks far slower in the original.
_MIN_HOST_US = {"kineto": 500.0, "kineto+observer": 2000.0}
_MIN_KERNEL_US = 50.0
_FAULT_US = 0.5, 3.0  # The rough cost of a page fault on bare metal, and in a virtual machine.
_MIN_FAULT_SHARE = 0.05


def timing_warnings(result: Result) -> list[Notice]:
    if not all_samples(result.step) or not result.step.median_ms:
        return []
    checks = (_slow_first, _unsteady, _other_hardware, _other_gpu_state, _other_threads, _page_faults)
    return [notice for check in (*checks, _too_fast, _too_slow) if (notice := check(result))]


def _slow_first(result: Result) -> Notice | None:
    repeats = [repeat for repeat in result.step.samples_ms if len(repeat) >= 3 and min(repeat) > 0]
    # The first step must be the slowest in most repeats, which other load on the machine would not cause.
    ratios = [repeat[0] / median(repeat[1:]) if repeat[0] == max(repeat) else 1.0 for repeat in repeats]
    if not ratios or median(ratios) < _SLOW_FIRST_RATIO:
        return None
    warmup = result.settings.get("warmup")
    more = 10 if warmup is None else max(5, 2 * warmup)
    return Notice(
        "slow_first_step",
        f"The first timed step took {median(ratios):.1f} times as long as the rest, so warming up had not "
        f"finished. Try --warmup {more}.",
    )


def _unsteady(result: Result) -> Notice | None:
    drifts = [_drift(repeat) for repeat in result.step.samples_ms if len(repeat) >= 9]
    if drifts and abs(drift := median(drifts)) > _DRIFT:
        way = "slower" if drift > 0 else "faster"
        advice = "Look for throttling or other load" if drift > 0 else "Try a larger --warmup"
        return Notice("drift", f"Steps got {abs(drift):.0%} {way} during the run. {advice}.")
    spreads = [_spread(repeat) for repeat in result.step.samples_ms if len(repeat) >= 5]
    if spreads and (spread := median(spreads)) > _NOISY_SPREAD:
        return Notice(
            "noisy",
            f"Step times are noisy: their middle half spans {spread:.0%} of the median. Stop other work on "
            "this machine, or raise --budget.",
        )
    medians = repeat_medians(result)
    if max(medians) > min(medians) * (1 + _REPEAT_SPREAD):
        return Notice(
            "noisy",
            f"The repeats disagree: their medians run from {min(medians):.4g} to {max(medians):.4g} ms. "
            "Stop other work on this machine, or raise --repeats.",
        )
    return None


def _spread(samples: list[float]) -> float:
    lower, upper = quartiles(samples)
    return (upper - lower) / median(samples) if median(samples) else 0.0


def _drift(samples: list[float]) -> float:
    """The change from the first third to the last, if the two do not overlap."""
    third = len(samples) // 3
    early, late = samples[:third], samples[-third:]
    if min(early) <= 0 or (min(late) <= max(early) and min(early) <= max(late)):
        return 0.0
    return median(late) / median(early) - 1


def _other_hardware(result: Result) -> Notice | None:
    difference = hardware_difference(result)
    if difference is None or (result.original.step_ms is None and not result.original.linked):
        return None
    return Notice("other_hardware", f"{difference}, so differences in time are mostly the hardware's.")


def _other_gpu_state(result: Result) -> Notice | None:
    before, now = result.original.gpu_state, result.gpu_state
    if not (before and now and differ(before, now)) or hardware_difference(result):
        return None
    return Notice(
        "other_gpu_state",
        f"The GPU was in another state, so the same kernels may take another time. The original's: "
        f"{describe_state(before)}. The replay's: {describe_state(now)}.",
    )


def _other_threads(result: Result) -> Notice | None:
    difference = thread_difference(result)
    if difference is None or hardware_difference(result):
        return None
    return Notice("other_threads", f"{difference}. To match it, pass --threads {result.original.threads}.")


def _page_faults(result: Result) -> Notice | None:
    before, now, step_ms = result.original.page_faults, result.step.page_faults, result.original.step_ms
    if before is None or now is None or not step_ms or result.settings.get("device") != "cpu":
        return None
    if result.whole_step and result.whole_step.page_faults:  # The whole step has incurred them.
        return None
    least, most = (min((before - now) * cost_us / 1e3 / step_ms, 1) for cost_us in _FAULT_US)
    if most < _MIN_FAULT_SHARE:
        return None
    return Notice(
        "page_faults",
        f"The original took {before:,} page faults a step and the replay {now:,}, since it keeps its heap. "
        f"At their usual cost that is {least:.0%} to {most:.0%} of the original's time, which it may save "
        "with MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=33554432.",
    )


def _outlier_ops(result: Result, slower: bool) -> list[str]:
    """Up to three costly ops that replayed many times slower, or faster, than in the original."""
    if hardware_difference(result) or thread_difference(result) or result.trace.varies:
        return []
    total_us = sum(op.original_us or 0 for op in result.ops)
    host_floor_us = _MIN_HOST_US.get(result.original.op_source or "", _MIN_HOST_US["kineto+observer"])
    alike: dict[tuple[str, str, str], list[OpRow]] = defaultdict(list)
    for op in result.ops:
        is_timed = op.replay_us is not None and op.original_us
        if op.kind == "compute" and op.clock == op.original_clock and is_timed:
            alike[op.name, op.shapes, op.clock].append(op)
    gaps: Counter[str] = Counter()
    for (name, shapes, clock), ops in alike.items():  # By medians: one call may just have been interrupted.
        times = [median(op.original_us or 0 for op in ops), median(op.replay_us or 0 for op in ops)]
        short_us, long_us = times if slower else times[::-1]
        if long_us >= max(_MIN_KERNEL_US if clock == "device" else host_floor_us, _OUTLIER_RATIO * short_us):
            gaps[f"{name} ({shapes})" if shapes else name] += int((long_us - short_us) * len(ops))
    return [name for name, time_us in gaps.most_common(3) if time_us >= 0.02 * total_us]


def _too_slow(result: Result) -> Notice | None:
    names = _outlier_ops(result, slower=True)
    if not names:
        return None
    return Notice(
        "slower_than_original",
        f"These replayed over {_OUTLIER_RATIO:.0f} times slower than the original: {'; '.join(names)}. "
        "Either other work slowed the replay, or made-up data gives them more to do, as denormals or a "
        "denser matrix do; a rule loaded with --import can supply inputs.",
    )


def _too_fast(result: Result) -> Notice | None:
    names = _outlier_ops(result, slower=False)
    if not names:
        return None
    advice = "" if result.original.source == "unprofiled" else "`etreplay record` saves index ranges, and "
    return Notice(
        "faster_than_original",
        f"These replayed over {_OUTLIER_RATIO:.0f} times faster than the original: {'; '.join(names)}. "
        "Either the original was slowed by other work, cold memory or its machine, or their work depends on "
        f"data that the trace lacks; {advice}a rule loaded with --import can supply inputs.",
    )
