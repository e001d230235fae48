"""Held work in a result. It counts as skipped, whatever time it was given."""

from etreplay.graph.model import Graph
from etreplay.graph.original_costs import kernel_rows
from etreplay.measure.held.plan import Held
from etreplay.program.lowering.lower import STAND_IN_COLLECTIVE
from etreplay.results.model import HELD_ALONE, Result, Skip


def add_held(result: Result, graph: Graph, held: Held) -> None:
    if not (held.holds and result.whole_step):
        return
    result.whole_step.held_ms = held.part_of(result.whole_step.median_ms, result.step.median_ms or 0.0)
    for row in result.ops[: len(graph.ops)]:
        row.held_us = held.op_us.get(row.node)
    for at, row in enumerate(result.ops[len(graph.ops) :]):
        row.held_us = held.missing_us.get(at)

    coverage = result.coverage
    alone = [each for each in coverage.substitutions if each.by == STAND_IN_COLLECTIVE]
    nodes = {each.node for each in alone}
    coverage.substitutions = [each for each in coverage.substitutions if each.node not in nodes]
    coverage.skipped += [Skip(each.rank, each.node, each.name, HELD_ALONE) for each in alone]
    coverage.replayed, coverage.substituted = (
        coverage.replayed - len(alone),
        coverage.substituted - len(alone),
    )
    for row in (row for row in result.ops[: len(graph.ops)] if row.node in nodes):
        row.status, row.replay_us = "skipped", None
    coverage.skipped_kernels = kernel_rows(graph, {row.node for row in result.ops if row.status == "skipped"})
    if any(held.op_us.get(node) for node in nodes):
        result.warnings = [each for each in result.warnings if each.code != "communication_not_timed"]
