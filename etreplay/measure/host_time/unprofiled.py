"""The profiler's cost, measured as the difference between a profiled and an unprofiled step.

It falls on the short gaps, the small ops and the calls into CUDA, in proportion to their length, since most
of it is colder caches. Long gaps, long ops and waits are taken to bear none.
"""

from collections.abc import Mapping, Sequence

from etreplay.core.yardstick import Settled
from etreplay.graph.model import Graph
from etreplay.measure.host_time.gaps import Gap
from etreplay.trace.model import Trace

Gaps = Mapping[int, Gap]

_BUSY_GAP_US = 1000.0  # What a gap has beyond this may be a sleep or a read.
_LEAST_BUSY_SHARE = 0.5  # With less, noise in the rest of the step would pass for the profiler's cost.
_MOST_GPU_SHARE = 0.8  # With more, the GPU may have set the pace.
_QUEUE_LENGTH = 1000  # With more kernels queued, a launch waits.
_LEAST_LEFT, _MOST_LEFT = 0.1, 1.5  # Beyond these, the two steps did not do the same work.


def settled_step(trace: Trace, graph: Graph, profiled: Sequence[Gaps]) -> Settled | None:
    """The original's unprofiled step, if that ran what the profiled ones did, and waited for nothing much."""
    recording = trace.recording
    if not (recording and recording.settled) or recording.timed_mode or recording.cycle or graph.subgraph:
        return None
    timings = filter(None, [*(op.timing for op in graph.ops), *(each.timing for each in graph.missing)])
    kernels = [kernel for each in timings for kernel in each.kernels]
    gpu_us = [kernel.duration_us for kernel in kernels if kernel.stream is not None]
    gpu_share = sum(gpu_us) / (recording.settled.step_ms * 1e3)
    if trace.world_size == 1 and gpu_share <= _MOST_GPU_SHARE:
        return recording.settled
    # Otherwise a wait may be of any length. It was the second step after the GPU had been idle.
    has_waits = len(gpu_us) < len(kernels) or any(gap.waits for step in profiled for gap in step.values())
    most_queued = len(gpu_us) * (2 - 1 / max(gpu_share, 1.0))
    return recording.settled if 0 < most_queued <= _QUEUE_LENGTH and not has_waits else None


def warmest(steps: Sequence[Gaps]) -> Gaps:
    return min(steps, key=_elapsed_us)


def share_left(gaps: Gaps, small: set[int], unprofiled_ms: float) -> float:
    """What remains, without the profiler, of the time that it lengthened."""
    return 1 - (_elapsed_us(gaps) - unprofiled_ms * 1e3) / max(_busy_us(gaps, small), 1e-3)


def can_measure(gaps: Gaps, small: set[int], unprofiled_ms: float) -> bool:
    is_busy = _busy_us(gaps, small) >= _LEAST_BUSY_SHARE * _elapsed_us(gaps)
    return is_busy and _LEAST_LEFT <= share_left(gaps, small, unprofiled_ms) <= _MOST_LEFT


def host_us(gap: Gap, is_small: bool, factor: float) -> float:
    """The gap, and its op if that is small, with `factor` applied to what the profiler lengthened."""
    long_us = max(gap.before_us - _BUSY_GAP_US, 0.0)
    return long_us + (gap.before_us - long_us + gap.op_us * is_small) * factor


def _elapsed_us(gaps: Gaps) -> float:
    return sum(gap.elapsed_us for gap in gaps.values())


def _busy_us(gaps: Gaps, small: set[int]) -> float:
    return sum(
        min(gap.before_us, _BUSY_GAP_US) + gap.op_us * (op in small) + gap.cuda_us for op, gap in gaps.items()
    )
