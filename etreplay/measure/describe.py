"""The parts of a result that need no timing."""

from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import cast

import torch

from etreplay.core.collector import long_lived
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.recorded import CallSite, Group, with_ancestors
from etreplay.core.variation import Variation
from etreplay.graph.collectives.schedule import sides
from etreplay.graph.model import Graph, Op, total_bytes
from etreplay.graph.original_costs import kernel_rows
from etreplay.graph.work import bytes_moved, op_flops, synchronised
from etreplay.measure.original import original
from etreplay.measure.peers import Peers
from etreplay.measure.settings import setting_notices
from etreplay.measure.trial import Trial
from etreplay.memory.parts import estimate_memory
from etreplay.operators.domains import Saved
from etreplay.operators.flops import has_known_cost
from etreplay.program.lowering.lower import lower
from etreplay.program.model import Program
from etreplay.program.placement import Placement
from etreplay.results.model import (
    WITHHELD,
    CollectiveRow,
    Coverage,
    InputCounts,
    ModuleRow,
    OpRow,
    OuterCall,
    Result,
    Settings,
    Skip,
    Substitution,
    TraceInfo,
    Verification,
    describe_row,
)
from etreplay.runtime.machine import environment
from etreplay.runtime.runner import dry_plan
from etreplay.trace.loop import variation_of
from etreplay.trace.model import Node, Trace
from etreplay.trace.steps import outermost_ops


@long_lived()
def describe(trace: Trace, trial: Trial, options: Options, peers: Peers) -> Result:
    graph, program, target = trial.graph, trial.program, trial.program.placement.target
    settings = options.settings() | {
        "device": target.type,
        "verify": options.verify,
        "dry_run": options.dry_run,
    }
    as_run = [op.with_number() if op.id in program.took_number else op for op in graph.ops]
    result = Result(
        trace_info(trace, graph),
        environment(target),
        cast(Settings, settings),
        coverage(graph, program),
        original=original(trace, graph),
        inputs=_input_counts(program),
        ops=op_rows(replace(graph, ops=as_run)),
        collectives=collective_rows(graph, peers.groups),
        verification=_verification(trace, trial, options) if options.verify else None,
        modules=module_rows(graph),
    )
    for row in result.ops:
        if row.node in program.skipped:
            row.status = "skipped"
        elif row.node in program.substituted:
            row.status = "substituted"
    _add_outer_calls(result.ops, graph, trace)
    result.kernels = kernel_rows(graph)
    _add_memory_estimate(result, trial)
    result.ops += missing_rows(graph)
    for row in result.ops if graph.step_count > 1 else ():
        row.step = graph.step_of(row.node)
    result.warnings += [*trace.warnings, *graph.warnings, *program.warnings, *peers.notices(graph)]
    result.warnings += setting_notices(trace, options, program.placement)
    if (differing := trial.fixes.mismatches) and not options.verify:
        first = differing[0]
        message = (
            f"{len(differing)} result(s) had another shape or dtype than recorded, first at "
            f"{describe_row(result, first)}; made-up tensors stood in. --verify lists them."
        )
        result.warnings.append(Notice("results_differ", message))
    return result


def with_dry_run(result: Result, trial: Trial, options: Options) -> Result:
    """Add the plan that a real run would have."""
    graph, program = trial.graph, trial.program
    if options.captures and not program.on_gpu:
        program = lower(graph, Placement(graph.devices, torch.device("cuda", 0)))
    result.plan = dry_plan(program, options.mode)
    return result


def coverage(graph: Graph, program: Program) -> Coverage:
    rank, reasons, by = graph.rank, program.skipped, program.substituted
    skipped = [Skip(rank, op.id, op.name, reasons[op.id]) for op in graph.ops if op.id in reasons]
    skipped += [Skip(rank, each.node, each.name, each.reason) for each in graph.missing]
    substitutions = [Substitution(rank, op.id, op.name, by[op.id]) for op in graph.ops if op.id in by]
    found = Coverage.of(len(graph.ops) + len(graph.missing), skipped, substitutions)
    found = replace(found, partial=bool(graph.left_out), hidden_work=graph.has_hidden_work)
    return replace(found, outside=dict(graph.outside), skipped_kernels=kernel_rows(graph, reasons))


def _add_outer_calls(rows: list[OpRow], graph: Graph, trace: Trace) -> None:
    """A profile is compared by its outermost ops, so a result must be able to show the same."""
    calls = {call.node: call for call in outermost_ops(trace.baseline.events.calls)} if trace.baseline else {}

    def outer_of(pair: tuple[Op, OpRow]) -> Node | None:
        node = pair[0].node.parent
        while node and node.id not in calls:
            node = node.parent
        return node

    for node, pairs in groupby(zip(graph.ops, rows, strict=True), outer_of) if calls else ():
        if node and node.timing:
            own = [row for _, row in pairs]
            own[0].outer = OuterCall(node.name, calls[node.id].shapes, len(own), node.timing.host_us)


def _add_memory_estimate(result: Result, trial: Trial) -> None:
    """A gate judges it, so it must not depend on trust or on having a GPU."""
    program = trial.program
    if any(reason.startswith(WITHHELD) for reason in program.skipped.values()):
        program = lower(trial.graph, program.placement, replace(trial.fixes, is_for_counting=True))
    result.memory = estimate_memory(program, result.ops)
    result.memory.lower_bound &= not result.trace.inferred_dataflow  # A wrong guess can raise it too.


def _input_counts(program: Program) -> InputCounts:
    counts = InputCounts(lost_numbers=program.lost_numbers)
    for storage in program.input_storages:
        if isinstance(storage.need, Saved):
            counts.recorded += 1
        elif storage.recorded_range:
            counts.in_recorded_range += 1
        else:
            counts.made_up += 1
    return counts


def _verification(trace: Trace, trial: Trial, options: Options) -> Verification:
    checks, mismatches = ["shapes", "dtypes"], [*trial.fixes.mismatches, *trial.findings.mismatches]
    if trial.graph.inferred_dataflow:  # The results' strides are not the original's, but a guess.
        mismatches = [each for each in mismatches if each.what != "strides"]
    if not trace.knows.own_run:  # Its scalars are those of another size.
        mismatches = [each for each in mismatches if each.what != "scalar"]
    if not options.dry_run:
        has_strides = any(value.strides for op in trial.graph.ops for value in op.tensors)
        if has_strides and trial.program.placement.as_recorded and not trial.graph.inferred_dataflow:
            checks.append("strides")
        checks += ["scalars"] if trace.knows.own_run else []
    return Verification(mismatches, trial.findings.scalars if trace.knows.own_run else [], checks)


def trace_info(trace: Trace, graph: Graph) -> TraceInfo:
    info = TraceInfo(trace.name, trace.digest, trace.world_size, graph.step, graph.inferred_dataflow)
    info.salvaged, info.shared = not trace.knows.all_calls, not trace.knows.names
    info.resized_to = trace.resized.size if trace.resized else None
    info.fake_ranks, info.steps = trace.has_fake_ranks, list(graph.chosen) if graph.step_count > 1 else []
    info.varies = variation_of(trace) == Variation(period=None)
    return info


def op_rows(graph: Graph) -> list[OpRow]:
    timed = [node.timing.start_us for node in (*graph.spans, *(op.node for op in graph.ops)) if node.timing]
    origin_us = min(timed, default=0.0) if graph.has_timeline else None
    return [op_row(op, graph.rank, origin_us) for op in graph.ops]


def op_row(op: Op, rank: int, origin_us: float | None = None) -> OpRow:
    """`origin_us` is when the original's step began."""
    row = OpRow(
        rank,
        op.id,
        op.name,
        kind=op.reported_kind,
        shapes=op.shapes,
        phase=op.context.phase,
        scope=list(op.context.scope),
        stream=op.stream,
        after=[earlier.id for earlier in op.after],
    )
    _add_site(row, op.node.site)
    row.flops, row.bytes, row.syncs = op_flops(op), bytes_moved(op), synchronised(op)
    is_known = op.operator.live is not None and has_known_cost(op.name)
    row.unknown_cost = row.kind == "compute" and bool(row.bytes) and not is_known
    if timing := op.timing:
        row.original_start_us = None if origin_us is None else timing.start_us - origin_us
        row.original_host_us = timing.host_us
        row.original_us, row.original_clock = op.original_time
    return row


def missing_rows(graph: Graph) -> list[OpRow]:
    rows = []
    for each in graph.missing:
        row = OpRow(graph.rank, each.node, each.name, status="skipped", phase=each.context.phase)
        row.original_us, row.original_clock = each.original_time
        row.scope, row.unknown_cost = list(each.context.scope), True
        row.original_host_us = each.timing.host_us if each.timing else None
        _add_site(row, each.site)
        rows.append(row)
    return rows


def _add_site(row: OpRow, site: CallSite) -> None:
    row.source = site.source
    if site.module:
        row.module, row.module_class = site.module.path, site.module.type


def module_rows(graph: Graph) -> list[ModuleRow]:
    """The modules that the ops ran in, each after its parent."""
    sites = [*(op.node.site for op in graph.ops), *(each.site for each in graph.missing)]
    modules = with_ancestors(site.module for site in sites)
    return [ModuleRow(each.path, each.type, each.parent.path if each.parent else None) for each in modules]


def collective_rows(graph: Graph, groups: dict[int, Group] | None) -> list[CollectiveRow]:
    """`groups` has the group of each node, where the ranks have agreed on them."""
    return [
        _collective_row(op, graph.rank, (groups[op.id] if groups else op.collective.groups[0]).ranks)
        for op in graph.ops
        if op.collective
    ]


def _collective_row(op: Op, rank: int, members: tuple[int, ...]) -> CollectiveRow:
    assert op.collective is not None
    inputs, outputs = sides(op)
    kind = op.collective.kind
    size = total_bytes(inputs if kind == "all_to_all" else max(inputs, outputs, key=total_bytes))
    if kind in ("gather", "scatter") and not (inputs and outputs):
        size *= len(members)
    dtype = next((value.dtype for value in inputs + outputs), None)
    row = CollectiveRow(rank, op.id, kind, _listed(members), size, dtype=dtype)
    if kind == "all_to_all" and rank in members:
        row.sent_bytes = size - _own_share(op, members.index(rank), len(members))
    if timing := op.timing:
        row.original_us = sum(kernel.duration_us for kernel in timing.kernels) or None
    return row


@lru_cache(maxsize=64)
def _listed(members: tuple[int, ...]) -> list[int]:
    """The rows of a group share one list, or a job's would grow with the square of its ranks."""
    return list(members)


def _own_share(op: Op, position: int, members: int) -> int:
    assert op.collective is not None
    inputs, splits = op.args[0], op.collective.input_splits
    if op.collective.form == "all_to_all":
        return total_bytes(inputs[position : position + 1])
    if not splits:
        return total_bytes(inputs) // members
    return total_bytes(inputs) * sum(splits[position : position + 1]) // max(sum(splits), 1)
