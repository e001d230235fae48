"""The profiler's cost, measured as the difference between a profiled and an unprofiled step.

It falls on the short gaps and the small ops, in proportion to their length: besides its cost for each event,
the profiler leaves the caches colder. Long gaps, long ops and calls into CUDA are taken to bear none.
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
_LEAST_LEFT, _MOST_LEFT = 0.1, 1.5  # Beyond these, the two steps did not do the same work.


def settled_step(trace: Trace, graph: Graph) -> Settled | None:
    """The original's unprofiled step, if that ran what the profiled ones did, at the host's pace."""
    recording = trace.recording
    if not (recording and recording.settled) or recording.timed_mode or recording.cycle or graph.subgraph:
        return None
    if trace.world_size > 1:  # Its time may hold waiting for another rank, which would pass for work.
        return None
    timings = filter(None, [*(op.timing for op in graph.ops), *(each.timing for each in graph.missing)])
    gpu_us = sum(
        kernel.duration_us for each in timings for kernel in each.kernels if kernel.stream is not None
    )
    return recording.settled if gpu_us <= _MOST_GPU_SHARE * recording.settled.step_ms * 1e3 else None


def warmest(steps: Sequence[Gaps]) -> Gaps:
    return min(steps, key=_elapsed_us)


def share_left(gaps: Gaps, small: set[int], unprofiled_ms: float) -> float:
    """What remains of the short gaps and the small ops without the profiler."""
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
    return sum(min(gap.before_us, _BUSY_GAP_US) + gap.op_us * (op in small) for op, gap in gaps.items())
