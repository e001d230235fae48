"""Putting a new Trace together from the largest recording's tree and the resized calls."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace

from etreplay.graph.model import Graph
from etreplay.recorded import TensorRef, leaves
from etreplay.resizing.calls import ResizedCall
from etreplay.trace.model import Baseline, Node, Trace, is_marker, walk


def with_calls(trace: Trace, graph: Graph, calls: Mapping[int, ResizedCall]) -> Trace:
    """Only the step of `graph`, with `calls` by node id. Other calls have the old size, and are left out."""
    kept = _kept(trace, graph, calls)
    copies = {node: _copy(node, calls.get(node.id)) for node in trace.nodes if node in kept}
    dropped = {node.id for node in trace.nodes if node not in kept}
    for node, new in copies.items():
        new.parent = node.parent and copies[node.parent]
        new.children = [copies[child] for child in node.children if child in kept]
        if new.parent and node.parent_id in dropped:
            new.parent_id = new.parent.id
    by_id = {node.id: node for node in copies.values()}
    for op in graph.ops:
        # A profile shows which copies were pinned only by their sizes.
        if (pinned := [value.ref.storage for value in op.tensors if value.buffer.pinned]) and op.id in by_id:
            by_id[op.id].attrs["pinned"] = pinned
    return replace(
        trace,
        nodes=list(copies.values()),
        roots=[copies[root] for root in trace.roots if root in kept],
        baseline=trace.baseline and _baseline(trace.baseline, copies),
        recording=trace.recording and replace(trace.recording, step_ms=[], page_faults=None, memory={}),
    )


def _kept(trace: Trace, graph: Graph, calls: Mapping[int, ResizedCall]) -> set[Node]:
    step = {node.id for node in walk(graph.spans)} | {op.id for op in graph.ops}
    first, last = min(step), max(step)
    kept: set[Node] = set()
    for node in trace.nodes:
        if node.id in calls or is_marker(node):
            ancestor: Node | None = node
            while ancestor and ancestor not in kept:
                kept.add(ancestor)
                ancestor = ancestor.parent
        elif not node.schema and first <= node.id <= last and (node.parent is None or node.parent in kept):
            kept.add(node)
    return kept


def _copy(node: Node, call: ResizedCall | None) -> Node:
    new = Node(node.id, node.name, node.parent_id, node.record_id, node.sequence, node.scope, node.thread)
    new.schema, new.end_order, new.site = node.schema, node.end_order, node.site
    new.attrs.update(node.attrs)
    if node.timing:
        new.timing = copy(node.timing)
        new.timing.other_size = True
    if call:
        new.inputs, new.outputs = call.inputs, call.outputs
        new.attrs.update(call.attrs)
    elif not leaves([node.inputs, node.outputs], TensorRef):
        new.inputs, new.outputs = node.inputs, node.outputs
    return new


def _baseline(baseline: Baseline, copies: Mapping[Node, Node]) -> Baseline:
    """It still gives the host's time between ops, the streams, and the work that has no op."""
    return replace(
        baseline,
        launches=[
            each._replace(node=each.node and copies[each.node])
            for each in baseline.launches
            if each.node is None or each.node in copies
        ],
        untraced=[
            each._replace(node=each.node and copies[each.node])
            for each in baseline.untraced
            if each.node is None or each.node in copies
        ],
    )
