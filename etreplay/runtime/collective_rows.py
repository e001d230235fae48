"""What a result says of each collective before anything is timed."""

from __future__ import annotations

from etreplay.graph.model import Graph, Op, total_bytes
from etreplay.graph.schedule import sides
from etreplay.results.model import CollectiveRow
from etreplay.trace.model import Group


def collective_rows(graph: Graph, groups: dict[int, Group] | None) -> list[CollectiveRow]:
    """`groups` has the group of each node, where the ranks have agreed on them."""
    return [
        _row(op, graph.trace.rank or 0, (groups[op.id] if groups else op.collective.groups[0]).ranks)
        for op in graph.ops
        if op.collective
    ]


def _row(op: Op, rank: int, members: tuple[int, ...]) -> CollectiveRow:
    assert op.collective is not None
    inputs, outputs = sides(op)
    kind = op.collective.kind
    size = total_bytes(inputs if kind == "all_to_all" else max(inputs, outputs, key=total_bytes))
    if kind in ("gather", "scatter") and not (inputs and outputs):
        size *= len(members)
    dtype = next((value.dtype for value in inputs + outputs), None)
    row = CollectiveRow(rank, op.id, kind, list(members), size, dtype=dtype)
    if kind == "all_to_all" and rank in members:
        row.sent_bytes = size - _own_share(op, members.index(rank), len(members))
    if timing := op.node.timing:
        row.original_us = sum(kernel.duration_us for kernel in timing.kernels) or None
    return row


def _own_share(op: Op, position: int, members: int) -> int:
    assert op.collective is not None
    inputs, splits = op.args[0], op.collective.input_splits
    if op.collective.form == "all_to_all":
        return total_bytes(inputs[position : position + 1])
    if not splits:
        return total_bytes(inputs) // members
    return total_bytes(inputs) * sum(splits[position : position + 1]) // max(sum(splits), 1)
