"""Finding, from a profile's timeline, where one CUDA stream waited for another.

No trace holds a program's events and waits. Most of them guard data, and a replay derives those itself. The
others bound memory or prefetching, as FSDP's do, and a replay without them would overlap more than it should.
"""

from bisect import bisect_right

from etreplay.recorded import Kernel, KernelKey

_LATENCY_US = 20.0  # Once nothing holds it back, a kernel starts within this time.
_JITTER_US = 5.0  # Timestamps are rounded, and converted from another clock.


def find_waits(launched_at: dict[Kernel, float]) -> dict[Kernel, tuple[KernelKey, ...]]:
    """For each kernel that stood ready on an idle stream: those of other streams that ended as it began."""
    if len({kernel.stream for kernel in launched_at}) < 2:
        return {}
    by_end = sorted(launched_at, key=_end_us)
    ends = list(map(_end_us, by_end))
    idle_since: dict[int | None, float] = {}
    waits = {}
    for kernel in sorted(launched_at, key=lambda kernel: kernel.start_us):
        ready_us = max(launched_at[kernel], idle_since.get(kernel.stream, float("-inf")))
        idle_since[kernel.stream] = _end_us(kernel)
        if kernel.start_us - ready_us > _LATENCY_US:
            first, last = (bisect_right(ends, kernel.start_us + by) for by in (-_LATENCY_US, _JITTER_US))
            earlier = (other for other in by_end[first:last] if launched_at[other] < launched_at[kernel])
            waits[kernel] = tuple({other.stream: other.key for other in earlier}.values())
    return waits


def _end_us(kernel: Kernel) -> float:
    return kernel.start_us + kernel.duration_us
