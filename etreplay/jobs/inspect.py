"""Describing a job, and finding what stands in the way of replaying it, without running an op."""

from collections import Counter

from etreplay.errors import InputError
from etreplay.graph.agreement import agree
from etreplay.graph.build import graph_for, require_ops
from etreplay.graph.model import Graph
from etreplay.graph.schedule import schedule_of
from etreplay.jobs.source import JobSource
from etreplay.options import Options
from etreplay.program.build import STAND_IN_COLLECTIVE, build_program, with_collectives
from etreplay.program.lifetimes import plan_memory
from etreplay.program.placement import recorded_devices
from etreplay.progress import progress
from etreplay.results.inspection import Inspection, Obstacle, PlannedSubstitution, RankInspection
from etreplay.runtime import describe, machine, plugins


def inspect_job(source: JobSource, options: Options) -> Inspection:
    plugins.load_modules(options.imports)
    inspection = Inspection(source.name, "", warnings=list(source.warnings))
    schedules = {}
    for rank in progress(source.ranks if options.rank is None else [options.rank], "Inspecting", unit="rank"):
        trace = source.read(rank)
        graph = graph_for(trace, options)
        inspection.schema, inspection.world_size = trace.schema, max(inspection.world_size, trace.world_size)
        inspection.ranks.append(_inspect_rank(rank, graph, options, inspection))
        schedules[rank] = schedule_of(graph)
    if len(schedules) > 1:
        try:
            inspection.warnings += agree(schedules, str(source.path)).warnings
        except InputError as problem:
            inspection.problems.append(str(problem))
    inspection.warnings = list(dict.fromkeys(inspection.warnings))
    return inspection


def _inspect_rank(rank: int, graph: Graph, options: Options, inspection: Inspection) -> RankInspection:
    program = build_program(graph, machine.place(graph, options))
    memory, target = plan_memory(with_collectives(program)), program.placement.target
    try:
        require_ops(graph)
        machine.check_device(options)
        machine.check_fits(program, memory)
    except InputError as problem:
        inspection.problems.append(str(problem))
    inspection.warnings += [*graph.trace.warnings, *graph.warnings, *program.warnings]
    obstacles: dict[tuple[str, str], Obstacle] = {}
    for skip in describe.coverage(program).skipped:
        obstacles.setdefault(
            (skip.name, skip.reason), Obstacle(skip.name, 0, skip.node, skip.reason)
        ).count += 1
    substitutions = Counter(
        (op.name, by) for op, by in program.substituted.items() if by != STAND_IN_COLLECTIVE
    )
    collectives = Counter(op.collective.kind for op in graph.ops if op.collective)
    return RankInspection(
        rank,
        nodes=len(graph.trace.nodes),
        ops=len(graph.ops) + len(graph.missing),
        collectives=collectives.total(),
        steps=graph.steps,
        step=graph.step,
        devices=recorded_devices(graph),
        op_mix=dict(Counter(op.name for op in graph.ops).most_common()),
        collective_mix=dict(collectives.most_common()),
        estimated_peak_bytes=memory.peak[target],
        input_bytes=memory.inputs[target],
        original=describe.original(graph),
        obstacles=list(obstacles.values()),
        substitutions=[PlannedSubstitution(name, count, by) for (name, by), count in substitutions.items()],
    )
