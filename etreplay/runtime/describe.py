"""The parts of a result that follow from the program and the trace, with nothing run."""

from __future__ import annotations

from statistics import median

from etreplay.graph.model import Graph, Op, Value, leaves, total_bytes
from etreplay.operators.flops import flops
from etreplay.program.lifetimes import MemoryPlan
from etreplay.program.model import Program
from etreplay.results.model import Coverage, OpRow, Original, Skip, Substitution
from etreplay.results.notice import Notice
from etreplay.trace.model import Timing


def coverage(program: Program) -> Coverage:
    graph = program.graph
    rank = graph.trace.rank or 0
    return Coverage(
        len(graph.ops) + len(graph.missing),
        len(graph.ops) - len(program.skipped),
        len(program.substituted),
        [Skip(rank, op.id, op.name, reason) for op, reason in program.skipped.items()]
        + [Skip(rank, each.node, each.name, each.reason) for each in graph.missing],
        [Substitution(rank, op.id, op.name, by) for op, by in program.substituted.items()],
        dict(graph.outside),
    )


def missing_rows(graph: Graph) -> list[OpRow]:
    rows = []
    for each in graph.missing:
        row = OpRow(graph.trace.rank or 0, each.node, each.name, status="skipped", phase=each.context.phase)
        row.original_us, row.original_clock = each.original_time
        row.scope, row.original_host_us = (
            list(each.context.scope),
            each.timing.host_us if each.timing else None,
        )
        rows.append(row)
    return rows


def original(graph: Graph) -> Original:
    trace = graph.trace
    found = Original()
    timings = [op.node.timing for op in graph.ops if op.node.timing]
    if trace.baseline and timings:
        found.source = found.op_source = trace.baseline.source
        found.linked = len(timings) / len(graph.ops)
        found.device, found.steps = trace.baseline.device, trace.baseline.steps
        if trace.baseline.has_timeline:
            found.step_ms = found.profiled_step_ms = _profiled_us(graph, timings) / 1e3
    if trace.recording:
        saved = trace.recording.environment
        found.device = saved["device"] if isinstance(saved.get("device"), str) else found.device
        found.threads = saved["threads"] if type(saved.get("threads")) is int else None
        if trace.recording.step_ms and graph.selection.subgraph is None:
            found.step_ms, found.steps = median(trace.recording.step_ms), len(trace.recording.step_ms)
            found.source, found.page_faults = "unprofiled", trace.recording.page_faults
    return found


def _profiled_us(graph: Graph, timings: list[Timing]) -> float:
    """From the start of the selection's labels, or else of its ops, to the end of their last kernel."""
    labels = [label.timing for label in graph.spans if label.timing]
    if len(graph.spans) > 1 and labels:
        return sum(_end_us(label) - label.start_us for label in labels)
    return max(map(_end_us, labels + timings)) - min(timing.start_us for timing in labels + timings)


def _end_us(timing: Timing) -> float:
    kernel_ends = (kernel.start_us + kernel.duration_us for kernel in timing.kernels)
    return max(timing.start_us + timing.host_us, *kernel_ends, 0.0)


def selection_notices(graph: Graph) -> list[Notice]:
    if not graph.left_out:
        return []
    message = (
        f"--ops and --skip left out {graph.left_out:,} op(s). The original's step time still includes them."
    )
    return [Notice("partial_selection", message)]


def op_rows(program: Program, memory: MemoryPlan) -> list[OpRow]:
    graph = program.graph
    timed = [node.timing.start_us for node in (*graph.spans, *(op.node for op in graph.ops)) if node.timing]
    origin_us = min(timed, default=0.0)
    return [_op_row(program, op, origin_us, memory.live.get(op.id)) for op in graph.ops]


def _op_row(program: Program, op: Op, origin_us: float, live_bytes: int | None) -> OpRow:
    row = OpRow(
        program.graph.trace.rank or 0,
        op.id,
        op.name,
        status="skipped"
        if op in program.skipped
        else "substituted"
        if op in program.substituted
        else "replayed",
        kind=op.reported_kind,
        shapes=op.shapes,
        phase=op.context.phase,
        scope=list(op.context.scope),
        stream=op.stream,
        after=[earlier.id for earlier in op.after],
        live_bytes=live_bytes,
    )
    if not op.only_aliases:
        tensors = (
            *(dict.fromkeys(op.reads) if op.collective else op.reads),  # One in place is on both its sides.
            *(value for value in leaves(op.results, Value) if value.producer is op),
            *op.writes,
        )
        row.bytes = total_bytes(tensors)
        row.flops = flops(op.operator.name, op.call(), op.results)
    if timing := op.node.timing:
        baseline = program.graph.trace.baseline
        row.original_start_us = timing.start_us - origin_us if baseline and baseline.has_timeline else None
        row.original_host_us = timing.host_us
        row.original_us, row.original_clock = op.original_time
    return row
