"""pandas tables."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from etreplay.analysis.breakdown.bandwidth import Throughput, throughput
from etreplay.analysis.breakdown.differences import costliest, differences
from etreplay.analysis.breakdown.lanes import critical_ops
from etreplay.analysis.breakdown.modules import module_tree
from etreplay.analysis.breakdown.parts import leading_rank
from etreplay.core.errors import InputError
from etreplay.report.notebook import require
from etreplay.report.spreadsheet import op_columns, op_values
from etreplay.results.explanation import Activity
from etreplay.results.inspection import Inspection
from etreplay.results.model import CollectiveRow, LiveTensor, OpRow, Result

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


def result_table(result: Result, name: str = "ops", *, by: str = "operator") -> "pd.DataFrame":
    """One of: ops, differences, costliest, throughput, critical_path, collectives, steps, modules, memory.

    `by` groups the differences and the costliest: phase, annotation, call, module, source, operator,
    shape or op.
    """
    tables: dict[str, Callable[[], pd.DataFrame]] = {
        "ops": lambda: _ops(result.ops),
        "differences": lambda: _groups(differences(result, by), by, ["delta_us"]),
        "costliest": lambda: _costliest(result, by),
        "throughput": lambda: _records(throughput(result), [field.name for field in fields(Throughput)]),
        "critical_path": lambda: _ops(critical_ops(result, leading_rank(result))),
        "collectives": lambda: _records(result.collectives, [field.name for field in fields(CollectiveRow)]),
        "steps": lambda: _steps(result),
        "modules": lambda: _modules(result),
        "memory": lambda: _records(result.memory.largest, [field.name for field in fields(LiveTensor)]),
    }
    if name not in tables:
        raise InputError(f"a result has no table {name!r}. Choose from {', '.join(tables)}.")
    return tables[name]()


def inspection_table(inspection: Inspection) -> "pd.DataFrame":
    """The op mix: calls of each operator on each rank."""
    rows = [[rank.rank, name, calls] for rank in inspection.ranks for name, calls in rank.op_mix.items()]
    return _frame(sorted(rows, key=lambda row: row[2], reverse=True), ["rank", "name", "calls"])


def activity_table(activities: list[Activity]) -> "pd.DataFrame":
    names = [field.name for field in fields(Activity) if field.name not in ("rank", "critical", "periods_ms")]
    return _records(activities, ["rank", *names])


def graph_table(graph: "nx.DiGraph") -> "pd.DataFrame":
    """A row for each op, indexed by node id."""
    rows = [{"node": node, **op, "after": sorted(graph.pred[node])} for node, op in graph.nodes(data=True)]
    return require("pandas").DataFrame(rows, columns=None if rows else ["node"]).set_index("node")


def _ops(ops: list[OpRow]) -> "pd.DataFrame":
    columns = op_columns()
    return _frame([op_values(op, columns) for op in ops], columns)


def _modules(result: Result) -> "pd.DataFrame":
    """The tree, depth first. A row includes those below it."""
    tree, figures = module_tree(result), ["replay_us", "original_us", "peak_bytes"]
    rows = [
        [each.path or each.name, each.module_class, each.count, depth, each.source]
        + [each.totals[name] if tree.totals[name] else None for name in figures]
        for each, depth in (tree.walk() if tree else ())
        if tree and depth
    ]
    return _frame(rows, ["module", "module_class", "count", "depth", "source", *figures])


def _steps(result: Result) -> "pd.DataFrame":
    """`whole_ms` is from the whole step of the same number, which was timed in the same turn."""
    whole = result.whole_step.samples_ms if result.whole_step else []
    whole_ms = {(repeat, step): ms for repeat, own in enumerate(whole) for step, ms in enumerate(own)}
    rows = [
        [repeat, step, time_ms, whole_ms.get((repeat, step))]
        for repeat, samples in enumerate(result.step.samples_ms)
        for step, time_ms in enumerate(samples)
    ]
    return _frame(rows, ["repeat", "step", "time_ms", "whole_ms"])


def _costliest(result: Result, by: str) -> "pd.DataFrame":
    """The costliest groups, each with its `share` of all op time on the same clock."""
    frame, whole = _groups(costliest(result, by), by, []), _groups(costliest(result), "operator", [])
    cost = "replay_us" if whole.replay_us.notna().any() else "original_us"
    clock = {name: name.split()[0] for name in {*whole.clock, *frame.clock}}
    totals = whole[cost].groupby(whole.clock.map(clock)).sum()
    return frame.assign(share=frame[cost] / frame.clock.map(clock).map(totals).astype(float))


def _groups(groups: Iterable[object], by: str, extra: list[str]) -> "pd.DataFrame":
    labels = {"op": ["rank", "node", "name", "shapes"], "shape": ["name", "shapes"]}.get(by, ["name"])
    return _records(groups, [*labels, "clock", "calls", "replay_us", "original_us", *extra])


def _records(records: Iterable[object], columns: list[str]) -> "pd.DataFrame":
    return _frame([[getattr(record, name) for name in columns] for record in records], columns)


def _frame(rows: list[list[Any]], columns: list[str]) -> "pd.DataFrame":
    """A DataFrame whose times and rates are floats even if all are None, so that arithmetic works."""
    measures = [name for name in columns if name.endswith(("_us", "_ms", "_gbps", "_per_s"))]
    frame = require("pandas").DataFrame(rows, columns=columns)
    return frame.astype({name: float for name in measures if name != "repeats_us"})
