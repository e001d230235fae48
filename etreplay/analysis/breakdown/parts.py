"""A replay's step in parts that add up, for the host, compute, memory and communication.

Ops are timed in a pass of their own, so their times give only shares, of a total that the step gives.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from etreplay.operators.flops import is_memory_bound
from etreplay.results.model import OpRow, Result, step_count

# "operators" is compute and memory together, where no op has a time to tell them apart.
Bound = Literal["host", "compute", "memory", "communication", "operators", "held"]

_SMALL_BYTES = 64 << 10  # On a CPU, calling an op on less takes about as long as its work, or longer.


@dataclass(frozen=True)
class StepParts:
    """One rank's step. `between_us`, `communication_us`, `ops_us` and `held_us` add up to `total_us`."""

    rank: int
    on_gpu: bool
    total_us: float
    between_us: float  # On a CPU the host's work between the ops; on a GPU the time in which it is idle.
    communication_us: float  # Only what the step stood still for.
    ops_us: float
    ops: list[tuple[OpRow, float]]  # Each op's part of `ops_us`. Empty if they were not timed.
    held_us: float = 0.0

    def by_bound(self) -> dict[Bound, float]:
        """Microseconds, the most first."""
        times: dict[Bound, float] = defaultdict(float)
        times["host"], times["communication"] = self.between_us, self.communication_us
        times["held"] = self.held_us
        times["operators"] = 0.0 if self.ops else self.ops_us
        for op, time_us in self.ops:
            times[bound_of(op, self.on_gpu)] += time_us
        return {bound: times[bound] for bound in sorted(times, key=lambda each: -times[each]) if times[bound]}


def leading_rank(result: Result) -> int:
    """The late one, or else the one whose ops took longest."""
    if result.timeline and result.timeline.late_rank is not None:
        return result.timeline.late_rank
    ranks = sorted({op.rank for op in result.ops} | {row.rank for row in result.collectives})
    medians = result.step.rank_median_ms or []
    if not medians:
        return ranks[0] if ranks else 0
    position = medians.index(max(medians))
    return ranks[position] if len(ranks) == len(medians) else position


def step_parts(result: Result, *, whole: bool = True) -> StepParts | None:
    """The parts of the whole step, or of the ops alone if that is unknown or unwanted."""
    whole_step = result.whole_step if whole else None
    total_us = ((whole_step or result.step).median_ms or 0.0) * 1e3
    if not total_us:
        return None
    held_us = (whole_step.held_ms or 0.0) * 1e3 if whole_step else 0.0
    own_us, steps = total_us - held_us, step_count(result)
    rank = leading_rank(result) if whole_step is None or whole_step.rank is None else whole_step.rank
    on_gpu = result.settings.get("device") == "cuda" or any(op.clock == "device" for op in result.ops)
    clock = "device" if on_gpu else "host"
    timed = [
        (op, op.replay_us / steps)
        for op in result.ops
        if op.rank == rank and op.kind == "compute" and op.clock == clock and op.replay_us
    ]
    timed_us = sum(time_us for _, time_us in timed)
    collectives = [row for row in result.collectives if row.rank == rank]
    exposed_us = min(sum(row.exposed_us or 0.0 for row in collectives) / steps, own_us)
    if timed_us and all(row.exposed_us is None for row in collectives):
        # Within a CUDA graph nothing can time a wait, so they get what the ops leave, up to their latency.
        exposed_us = min(
            sum(row.replay_us or 0.0 for row in collectives) / steps, max(own_us - timed_us, 0.0)
        )
    ops_us = own_us - exposed_us
    if on_gpu:
        busy_ms = result.whole_step.device_busy_ms if result.whole_step else None
        # The GPU is busy while it communicates too, and less than its kernels add up to if they overlap.
        busy_us = min(timed_us, (busy_ms or timed_us) * 1e3) or (busy_ms and busy_ms * 1e3 - exposed_us)
        ops_us = min(max(busy_us or ops_us, 0.0), ops_us)
    elif whole_step:
        ops_us = max(ops_us - ((whole_step.host_ms or 0.0) + (whole_step.page_fault_ms or 0.0)) * 1e3, 0.0)
    shares = [(op, time_us / timed_us * ops_us) for op, time_us in timed]
    return StepParts(
        rank, on_gpu, total_us, own_us - exposed_us - ops_us, exposed_us, ops_us, shares, held_us
    )


def bound_of(op: OpRow, on_gpu: bool) -> Bound:
    if not on_gpu and (op.bytes or 0) < _SMALL_BYTES:
        return "host"
    return "memory" if is_memory_bound(op.flops, op.bytes or 0, on_gpu) else "compute"
