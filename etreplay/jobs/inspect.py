"""Describing a job, and finding what stands in the way of replaying it, without running an op."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial

import torch

from etreplay.analysis.breakdown.original import skipped_shares
from etreplay.core.errors import InputError
from etreplay.core.notice import first_of_each, once_each
from etreplay.core.options import Options
from etreplay.core.recorded import is_transfer
from etreplay.graph.build import build_graph, require_ops
from etreplay.graph.collectives.agreement import agree
from etreplay.graph.collectives.schedule import Schedule, schedule_of
from etreplay.graph.model import Graph
from etreplay.graph.original_costs import kernel_rows, op_costs
from etreplay.measure.describe import collective_rows, coverage
from etreplay.measure.host_time.original import gap_notices
from etreplay.measure.original import original, profile_of, set_period
from etreplay.measure.settings import place
from etreplay.measure.trial import made_to_fit
from etreplay.memory.parts import estimate_memory
from etreplay.operators import traits
from etreplay.program.lowering.builder import Fixes
from etreplay.program.lowering.lower import lower
from etreplay.results.explanation import JobFindings
from etreplay.results.inspection import Inspection, Obstacle, PlannedSubstitution, RankInspection
from etreplay.runtime import machine, plugins
from etreplay.timeline.explain import Explained, explain
from etreplay.timeline.model import RankProfile
from etreplay.timeline.network import NetworkTimes
from etreplay.timeline.what_if import CollectiveTimes
from etreplay.trace.job import Job
from etreplay.trace.model import Trace, walk
from etreplay.transforms.infer.dataflow import DistinctCalls
from etreplay.transforms.infer.trace import open_trace, why_not_replayable


@dataclass
class _Rank:
    """All that is found of one rank."""

    found: RankInspection
    profile: RankProfile | None
    of_job: Inspection  # What it says of the whole job, without `ranks`.
    schedule: Schedule | None = None
    calls: dict[tuple[int, int], tuple[int, float]] = field(default_factory=dict)  # For `CollectiveTimes`.


def inspect_job(
    job: Job, options: Options, factors: Mapping[str, float] | None = None, with_spans: bool = True
) -> Inspection:
    """`factors` are those of a what-if."""
    plugins.load_modules(options.imports)
    network = None if options.network is None else NetworkTimes(options.network)
    ranks = job.for_each_rank(
        partial(_inspect_rank, job, options, network, DistinctCalls()),
        "Inspecting",
        [] if options.rank is None else [options.rank],
        may_fork=not (options.imports or torch.cuda.is_available()),  # A driver does not survive a fork.
    )
    inspection = replace(
        ranks[-1].of_job,
        ranks=[each.found for each in ranks],
        world_size=max(each.of_job.world_size for each in ranks),
        inferred_dataflow=any(each.of_job.inferred_dataflow for each in ranks),
        warnings=[*job.warnings, *(notice for each in ranks for notice in each.of_job.warnings)],
        problems=[problem for each in ranks for problem in each.of_job.problems],
    )
    if len(schedules := {each.found.rank: each.schedule for each in ranks if each.schedule is not None}) > 1:
        try:
            inspection.warnings += agree(schedules, str(job.path)).warnings
        except InputError as problem:
            inspection.problems.append(str(problem))
    calls = {key: call for each in ranks for key, call in each.calls.items()}
    times = CollectiveTimes(options.network, calls) if options.network else None
    profiles = [each.profile for each in ranks if each.profile]
    _add_timeline(inspection, explain(profiles, factors, str(job.path), times, with_spans))
    inspection.warnings = once_each(inspection.warnings)
    inspection.problems = first_of_each(inspection.problems)
    return inspection


def _inspect_rank(
    job: Job, options: Options, network: NetworkTimes | None, known: DistinctCalls, rank: int
) -> _Rank:
    trace = open_trace(job, rank, "all" if network else options.step, needs_shapes=False, known=known)
    graph = build_graph(trace, options)
    of_job = Inspection(job.name, trace.schema, world_size=trace.world_size, shared=not trace.knows.names)
    of_job.resized_to = trace.resized and trace.resized.size
    of_job.warnings = [*trace.warnings, *graph.warnings, *gap_notices(trace, graph)]
    inspected = _Rank(_described(rank, trace, graph), profile_of(trace, graph, options, rank), of_job)
    if problem := why_not_replayable(trace):
        of_job.problems.append(problem)
        return inspected
    of_job.inferred_dataflow, inspected.schedule = graph.inferred_dataflow, schedule_of(graph)
    _add_plan(of_job, inspected.found, graph, options)
    if network:
        every_step = build_graph(trace, replace(options, step="all"))
        of_job.warnings += network.notices(collective_rows(every_step, None))
        inspected.calls = _times_on(network, trace, every_step, rank)
    return inspected


def _times_on(
    network: NetworkTimes, trace: Trace, graph: Graph, rank: int
) -> dict[tuple[int, int], tuple[int, float]]:
    """By the node that launched a kernel: one within its collective, or the record that ends a batch."""
    times_us = {row.node: network.time_us(row) for row in collective_rows(graph, None)}
    ops = {node: op for op in graph.ops if op.collective for node in walk([op.node])}
    found, batch_us = {}, 0.0
    for node in trace.nodes:
        if op := ops.get(node):
            found[rank, node.id] = op.id, times_us[op.id]
            batch_us = 0.0 if op.kernels else max(batch_us, times_us[op.id])
        elif batch_us and node.timing and any(is_transfer(kernel.name) for kernel in node.timing.kernels):
            found |= {(rank, each.id): (node.id, batch_us) for each in walk([node])}
            batch_us = 0.0
    return found


def _add_timeline(inspection: Inspection, explained: Explained) -> None:
    explanation, chosen, warnings = explained
    activities = {each.rank: each for each in explanation.activities} if explanation else {}
    for rank in inspection.ranks:
        rank.activity = activities.get(rank.rank)
        set_period(rank.original, chosen.get(rank.rank))
    for each in fields(JobFindings) if explanation else ():
        setattr(inspection, each.name, getattr(explanation, each.name))
    inspection.warnings += warnings


def _described(rank: int, trace: Trace, graph: Graph) -> RankInspection:
    collectives = Counter(op.collective.kind for op in graph.ops if op.collective)
    # Without shapes a collective has only its name.
    collectives.update(op.name for op in graph.ops if op.name.startswith(traits.C10D) and not op.collective)
    return RankInspection(
        rank,
        nodes=len(trace.nodes),
        ops=len(graph.ops) + len(graph.missing),
        collectives=collectives.total(),
        steps=graph.steps,
        step=graph.step,
        chosen=list(graph.chosen) if graph.step_count > 1 else [],
        devices=graph.devices or ([trace.accelerator] if trace.accelerator else []),
        op_mix=dict(Counter(op.name for op in graph.ops).most_common()),
        collective_mix=dict(collectives.most_common()),
        original=original(trace, graph),
        op_costs=op_costs(graph),
        kernels=kernel_rows(graph),
    )


def _add_plan(inspection: Inspection, found: RankInspection, graph: Graph, options: Options) -> None:
    """Add what a replay of the rank would need, skip and substitute."""
    program = lower(graph, place(graph, options))
    try:
        require_ops(graph)
        machine.check_device(options)
        program, _ = made_to_fit(graph, program, Fixes())
    except InputError as problem:
        inspection.problems.append(str(problem))
    memory, covered = estimate_memory(program), coverage(graph, program)
    inspection.warnings += program.warnings
    found.estimated_peak_bytes, found.input_bytes = memory.estimated_peak_bytes or 0, memory.input_bytes or 0
    found.lower_bound = memory.lower_bound
    obstacles: dict[tuple[str, str], Obstacle] = {}
    sites = {each.node: each.site for each in graph.missing} | {op.id: op.node.site for op in graph.ops}
    for skip in covered.skipped:
        site = sites[skip.node]
        first = Obstacle(skip.name, 0, skip.node, skip.reason, site.module_path, site.source)
        obstacles.setdefault((skip.name, skip.reason), first).count += 1
    timed = [(op.id, op.name, *op.original_time) for op in graph.ops]
    timed += [(each.node, each.name, *each.original_time) for each in graph.missing]
    for key, share in skipped_shares(covered.skipped, ((graph.rank, *each) for each in timed)).items():
        obstacles[key].share = share
    found.obstacles, found.skipped_kernels = list(obstacles.values()), covered.skipped_kernels
    collective_nodes = {op.id for op in graph.ops if op.collective}
    substitutions = Counter(
        (each.name, each.by) for each in covered.substitutions if each.node not in collective_nodes
    )
    found.substitutions = [
        PlannedSubstitution(name, count, by) for (name, by), count in substitutions.items()
    ]
