"""What the selected ops and their kernels cost in the original."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from math import inf
from typing import NamedTuple

from etreplay.core.intervals import Interval
from etreplay.core.recorded import Kernel, Timing
from etreplay.core.text import excerpt
from etreplay.graph.model import Graph, Op
from etreplay.graph.work import bytes_moved, op_flops
from etreplay.operators.flops import has_known_cost, is_memory_bound
from etreplay.results.inspection import OpCost
from etreplay.results.model import KernelRow
from etreplay.trace.model import Trace

# Inductor's pointwise kernels and reductions.
_FUSED_WITHOUT_PRODUCTS = ("triton_poi_", "triton_red_", "triton_per_")


class _Work(NamedTuple):
    """An op, or work that has none."""

    name: str
    timing: Timing
    op: Op | None = None


def step_intervals(trace: Trace, graph: Graph) -> list[Interval]:
    """The selection's spans, from the start of its labels or ops to the end of their last kernel."""
    if graph.stretches:
        timed = ([node.timing for node in stretch if node.timing] for stretch in graph.stretches)
        return [_interval(trace, timings) for timings in timed if timings]
    labels = [label.timing for label in graph.spans if label.timing]
    if len(graph.spans) > 1 and labels:
        return [_interval(trace, [label]) for label in labels]
    timings = labels + [work.timing for work in _work(graph)]
    return [_interval(trace, timings)] if timings else []


def _interval(trace: Trace, timings: list[Timing]) -> Interval:
    """A host that runs ahead begins a step while the GPU is on the one before. That time does not count."""
    kernels = [(kernel.start_us, kernel.end_us) for timing in timings for kernel in timing.kernels]
    start = min(timing.start_us for timing in timings)
    end = max([*(timing.start_us + timing.host_us for timing in timings), *(end for _, end in kernels)])
    if kernels and trace.baseline:
        start = max(start, min(trace.baseline.events.busy_until(start), min(kernels)[0]))
    return start, end


def op_costs(graph: Graph) -> list[OpCost]:
    """The costliest first. Beside a GPU's kernels the host's times are left out, since the two overlap."""
    timed: list[tuple[str, str, float | None, str, Op | None]]
    timed = [(op.name, op.shapes, *op.original_time, op) for op in graph.ops]
    timed += [(each.name, "", *each.original_time, None) for each in graph.missing]
    clock = "device" if any(time_us and clock == "device" for _, _, time_us, clock, _ in timed) else "host"
    calls: dict[tuple[str, str], list[tuple[float, Op | None]]] = defaultdict(list)
    for name, shapes, time_us, own_clock, op in timed:
        if time_us and own_clock == clock:
            calls[name, shapes].append((time_us, op))
    costs = [OpCost(*key, len(own), sum(us for us, _ in own), *_rates(own)) for key, own in calls.items()]
    return sorted(costs, key=lambda cost: -cost.original_us)


def kernel_rows(graph: Graph, skipped: Collection[int] | None = None) -> list[KernelRow]:
    """The costliest first. With `skipped`, only the kernels of those ops and of the work that has no op."""
    launches: dict[str, dict[Kernel, _Work]] = defaultdict(dict)
    for work in _work(graph):
        if skipped is None or work.op is None or work.op.id in skipped:
            for kernel in work.timing.kernels:
                if kernel.stream is not None:
                    launches[kernel.name][kernel] = work
    rows = [_kernel_row(graph.rank, name, own) for name, own in launches.items()]
    return sorted(rows, key=lambda row: -row.original_us)


def _kernel_row(rank: int, name: str, launches: dict[Kernel, _Work]) -> KernelRow:
    longest = launches[max(launches, key=lambda kernel: kernel.duration_us)]
    row = KernelRow(rank, name, longest.name, len(launches), sum(kernel.duration_us for kernel in launches))
    if longest.op is None and longest.name in (name, excerpt(name)):
        row.launched_by = ""
    # A kernel that transposes an op's input, or reduces its result, has no share in its FLOPs.
    if all(2 * kernel.duration_us > (work.timing.device_us or inf) for kernel, work in launches.items()):
        row.flops_per_s, row.bytes_per_s = _rates([(k.duration_us, work.op) for k, work in launches.items()])
    return row


def _work(graph: Graph) -> list[_Work]:
    found = [_Work(op.name, op.timing, op) for op in graph.ops if op.timing]
    return found + [_Work(each.name, each.timing) for each in graph.missing if each.timing]


def memory_bound_names(graph: Graph) -> dict[str, bool]:
    """By the name of a kernel, or on a CPU of an op, whether most of its time goes to moving bytes."""
    votes_us: dict[str, float] = defaultdict(float)
    for op in graph.ops:
        if op.timing and (is_memory := _is_memory_bound(op)) is not None:
            times = [(each.name, each.duration_us) for each in op.timing.kernels] or [
                (op.name, op.timing.host_us)
            ]
            for name, time_us in times:
                votes_us[name] += time_us if is_memory else -time_us
    return {name: vote_us > 0 for name, vote_us in votes_us.items()}


def _is_memory_bound(op: Op) -> bool | None:
    if op.name.startswith(_FUSED_WITHOUT_PRODUCTS):
        return True
    if op.collective or not (nbytes := _known_bytes(op)):
        return None
    return is_memory_bound(op_flops(op), nbytes, bool(op.kernels))


def _known_bytes(op: Op) -> int | None:
    return bytes_moved(op) if op.operator.live is not None and has_known_cost(op.name) else None


def _rates(calls: list[tuple[float, Op | None]]) -> tuple[float | None, float | None]:
    """FLOP/s and bytes/s."""
    known = [(time_us, op) for time_us, op in calls if op]
    return _rate((us, op_flops(op)) for us, op in known), _rate((us, _known_bytes(op)) for us, op in known)


def _rate(calls: Iterable[tuple[float, int | None]]) -> float | None:
    """From the microseconds and the amounts of those calls that have both."""
    known = [(time_us, count) for time_us, count in calls if time_us and count]
    return sum(count for _, count in known) / sum(us for us, _ in known) * 1e6 if known else None
