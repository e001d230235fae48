"""The parts of a result that need no timing."""

from dataclasses import replace
from typing import cast

import torch

from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.graph.model import Graph
from etreplay.measure import rows
from etreplay.measure.peers import Peers
from etreplay.measure.settings import setting_notices
from etreplay.measure.trial import Trial
from etreplay.memory.parts import estimate_memory
from etreplay.operators.domains import Saved
from etreplay.program.lowering.lower import for_planning, lower
from etreplay.program.model import Program
from etreplay.program.placement import Placement
from etreplay.results.model import (
    Coverage,
    InputCounts,
    Result,
    Settings,
    Skip,
    Substitution,
    Verification,
    describe_row,
)
from etreplay.runtime.machine import environment
from etreplay.runtime.runner import dry_plan
from etreplay.timeline.activity import kernel_rows
from etreplay.trace.model import Trace


def describe(trace: Trace, trial: Trial, options: Options, peers: Peers) -> Result:
    graph, program, target = trial.graph, trial.program, trial.program.placement.target
    settings = options.settings() | {
        "device": target.type,
        "verify": options.verify,
        "dry_run": options.dry_run,
    }
    as_run = [op.with_number() if op.id in program.took_number else op for op in graph.ops]
    result = Result(
        rows.trace_info(trace, graph),
        environment(target),
        cast(Settings, settings),
        coverage(graph, program),
        original=rows.original(trace, graph),
        inputs=_input_counts(program),
        ops=rows.op_rows(replace(graph, ops=as_run)),
        collectives=rows.collective_rows(graph, peers.groups),
        verification=_verification(trace, trial, options) if options.verify else None,
        modules=rows.module_rows(graph),
    )
    for row in result.ops:
        if row.node in program.skipped:
            row.status = "skipped"
        elif row.node in program.substituted:
            row.status = "substituted"
    _add_memory_estimate(result, program)
    result.ops += rows.missing_rows(graph)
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
    """Add the memory and the plan that a real run would have, in which collectives have their buffers."""
    graph, program = trial.graph, trial.program
    if any(op.collective for op in graph.ops):
        program = lower(graph, program.placement, trial.fixes, for_planning)
        _add_memory_estimate(result, program)
    if options.captures and not program.on_gpu:
        program = lower(graph, Placement(graph.devices, torch.device("cuda", 0)), issuer=for_planning)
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


def _add_memory_estimate(result: Result, program: Program) -> None:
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
