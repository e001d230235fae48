"""Describing a job, and finding what stands in the way of replaying it, without running an op."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace

from etreplay.analysis.breakdown.original import skipped_shares
from etreplay.core.errors import InputError
from etreplay.core.notice import first_of_each, once_each
from etreplay.core.options import Options
from etreplay.graph.build import build_graph, require_ops
from etreplay.graph.collectives.agreement import agree
from etreplay.graph.collectives.schedule import schedule_of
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
from etreplay.timeline.meetings import is_transfer
from etreplay.timeline.model import RankProfile
from etreplay.timeline.network import NetworkTimes
from etreplay.timeline.what_if import CollectiveTimes
from etreplay.trace.job import Job
from etreplay.trace.model import Trace, walk
from etreplay.transforms.infer.trace import open_trace, why_not_replayable


def inspect_job(
    job: Job, options: Options, factors: Mapping[str, float] | None = None, with_spans: bool = True
) -> Inspection:
    """`factors` are those of a what-if."""
    plugins.load_modules(options.imports)
    inspection = Inspection(job.name, "", warnings=list(job.warnings))
    schedules, profiles = {}, list[RankProfile]()
    network = None if options.network is None else NetworkTimes(options.network)
    calls: dict[tuple[int, int], tuple[int, float]] = {}

    def add(rank: int) -> None:
        trace = open_trace(job, rank, needs_shapes=False)
        graph = build_graph(trace, options)
        inspection.schema, inspection.world_size = trace.schema, max(inspection.world_size, trace.world_size)
        inspection.warnings += [*trace.warnings, *graph.warnings, *gap_notices(trace, graph)]
        inspection.ranks.append(_described(rank, trace, graph))
        profiles.extend(filter(None, [profile_of(trace, graph, options, rank)]))
        inspection.shared, inspection.resized_to = not trace.knows.names, trace.resized and trace.resized.size
        if problem := why_not_replayable(trace):
            inspection.problems.append(problem)
        else:
            inspection.inferred_dataflow = graph.inferred_dataflow
            _add_plan(inspection, graph, options)
            schedules[rank] = schedule_of(graph)
            if network:
                every_step = build_graph(trace, replace(options, step="all"))
                inspection.warnings += network.notices(collective_rows(every_step, None))
                calls.update(_times_on(network, trace, every_step, rank))

    job.for_each_rank(add, "Inspecting", [] if options.rank is None else [options.rank])
    if len(schedules) > 1:
        try:
            inspection.warnings += agree(schedules, str(job.path)).warnings
        except InputError as problem:
            inspection.problems.append(str(problem))
    times = CollectiveTimes(options.network, calls) if options.network else None
    _add_timeline(inspection, explain(profiles, factors, str(job.path), times, with_spans))
    inspection.warnings, inspection.problems = (
        once_each(inspection.warnings),
        first_of_each(inspection.problems),
    )
    return inspection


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


def _add_plan(inspection: Inspection, graph: Graph, options: Options) -> None:
    """Add what a replay of the latest rank would need, skip and substitute."""
    program, found = lower(graph, place(graph, options)), inspection.ranks[-1]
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
