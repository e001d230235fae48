"""Where the original's time went in the selected step, from its profile alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from math import inf
from typing import NamedTuple

from etreplay.core.intervals import Interval, union_us
from etreplay.core.recorded import Kernel, Timing, describe_site
from etreplay.core.text import excerpt
from etreplay.graph.model import Graph, Op
from etreplay.graph.work import op_flops
from etreplay.results.inspection import Activity, OpCost
from etreplay.results.model import KernelRow
from etreplay.trace.model import Trace

# Those of NCCL and its ports, and the all-reduces that LLM servers bring along.
COMMUNICATION = re.compile(r"[nr]ccl|mscclpp|all_?reduce|cross_device_reduce|^gloo:", re.IGNORECASE)
_DISPATCH_US = 25.0  # A CPU op that is shorter spends most of its time on being called.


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
    kernels = [_span(kernel) for timing in timings for kernel in timing.kernels]
    start = min(timing.start_us for timing in timings)
    end = max([*(timing.start_us + timing.host_us for timing in timings), *(end for _, end in kernels)])
    if kernels and trace.baseline and (busy_until := trace.baseline.busy_until(start)):
        start = max(start, min(busy_until, min(kernels)[0]))
    return start, end


def activity(trace: Trace, graph: Graph) -> Activity | None:
    """Where the original's step went, or None if no profile shows when its work ran."""
    intervals, work = step_intervals(trace, graph), _work(graph)
    step_us = union_us(intervals)
    if not (graph.has_timeline and step_us and work):
        return None
    kernels = {kernel: each for each in work for kernel in each.timing.kernels}
    transfers = {kernel for kernel, each in kernels.items() if _communicates(kernel, each)}
    on_gpu = any(kernel.stream is not None for kernel in kernels)
    if on_gpu:
        computing, calling_us = [_span(kernel) for kernel in kernels.keys() - transfers], 0.0
    elif any(op.uses_gpu for op in graph.ops) or trace.accelerator:
        return None
    else:
        computing = [(each.timing.start_us, each.timing.start_us + each.timing.host_us) for each in work]
        calling_us = sum(end - start for start, end in computing if end - start < _DISPATCH_US)

    def within_step_us(spans: list[Interval]) -> float:
        return union_us(spans) + step_us - union_us([*spans, *intervals])

    communicating = list(map(_span, transfers))
    compute_us, busy_us = within_step_us(computing), within_step_us(computing + communicating)
    exposed_us, idle_us = busy_us - compute_us, step_us - busy_us
    parts_us = compute_us, exposed_us, idle_us, within_step_us(communicating) - exposed_us
    compute_ms, exposed_ms, idle_ms, overlapped_ms = (max(round(us, 3), 0.0) / 1e3 for us in parts_us)
    found = Activity(on_gpu, step_us / 1e3, compute_ms, exposed_ms, idle_ms, overlapped_ms, "compute")
    longest_us, found.longest_host_work = _longest_host_work(work, intervals, with_ops=on_gpu)
    found.longest_host_ms = longest_us / 1e3
    if idle_us + calling_us > max(compute_us - calling_us, exposed_us):
        found.bound = "host"
    elif exposed_us > compute_us:
        found.bound = "communication"
    return found


def _longest_host_work(work: list[_Work], intervals: list[Interval], with_ops: bool) -> tuple[float, str]:
    found, reached = [(0.0, "")], intervals[0][0]
    for name, timing, op in sorted(work, key=lambda each: each.timing.start_us):
        where = (
            f"{name}, node {op.id}{describe_site(op.node.site.module_path, op.node.site.source)}"
            if op
            else ""
        )
        if op and len(intervals) == 1:
            found.append((timing.start_us - reached, f"before {where}"))
        if op and with_ops:
            found.append((timing.host_us, f"inside {where}"))
        reached = max(reached, timing.start_us + timing.host_us) if op else reached
    return max(found)


def op_costs(graph: Graph) -> list[OpCost]:
    """The costliest first. Beside a GPU's kernels the host's times are left out, since the two overlap."""
    timed = [(op.name, op.shapes, *op.original_time, _flops(op)) for op in graph.ops]
    timed += [(each.name, "", *each.original_time, None) for each in graph.missing]
    clock = "device" if any(time_us and clock == "device" for _, _, time_us, clock, _ in timed) else "host"
    calls: dict[tuple[str, str], list[tuple[float, int | None]]] = defaultdict(list)
    for name, shapes, time_us, own_clock, count in timed:
        if time_us and own_clock == clock:
            calls[name, shapes].append((time_us, count))
    costs = [OpCost(*key, len(own), sum(us for us, _ in own), _rate(own)) for key, own in calls.items()]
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
    launched_by = launches[max(launches, key=lambda kernel: kernel.duration_us)].name
    row = KernelRow(rank, name, launched_by, len(launches), sum(kernel.duration_us for kernel in launches))
    if launched_by in (name, excerpt(name)):
        row.launched_by = ""
    # A kernel that transposes an op's input, or reduces its result, has no share in its FLOPs.
    if all(2 * kernel.duration_us > (work.timing.device_us or inf) for kernel, work in launches.items()):
        row.flops_per_s = _rate((k.duration_us, _flops(work.op)) for k, work in launches.items())
    return row


def _work(graph: Graph) -> list[_Work]:
    found = [_Work(op.name, op.timing, op) for op in graph.ops if op.timing]
    return found + [_Work(each.name, each.timing) for each in graph.missing if each.timing]


def _span(kernel: Kernel) -> Interval:
    return kernel.start_us, kernel.start_us + kernel.duration_us


def _communicates(kernel: Kernel, work: _Work) -> bool:
    return bool((work.op and work.op.collective) or COMMUNICATION.search(kernel.name))


def _flops(op: Op | None) -> int | None:
    return op_flops(op) if op else None


def _rate(calls: Iterable[tuple[float, int | None]]) -> float | None:
    """FLOP/s, from the microseconds and FLOPs of those calls that have both."""
    known = [(time_us, count) for time_us, count in calls if time_us and count]
    return sum(count for _, count in known) / sum(us for us, _ in known) * 1e6 if known else None
