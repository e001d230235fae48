"""From one rank's recordings to its Trace at any size."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import zip_longest

from etreplay.core.collector import long_lived
from etreplay.core.errors import InputError, checked
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.recorded import TensorRef, leaves
from etreplay.core.text import printable
from etreplay.graph.allocations import link_allocations
from etreplay.graph.build import build_graph
from etreplay.graph.model import Graph, Op
from etreplay.operators.resolve import Operator, Operators
from etreplay.trace.model import Baseline, Node, ResizedFrom, Trace, is_marker, walk
from etreplay.transforms.infer.results import FakeResults
from etreplay.transforms.resize.alignment import AlignedCall, align
from etreplay.transforms.resize.calls import Calls, ResizedCall
from etreplay.transforms.resize.integers import Integers, NoFitError, integers_from_data
from etreplay.transforms.resize.memory import heap_faults, resized_memory
from etreplay.transforms.resize.polynomials import Series
from etreplay.transforms.resize.refusals import check_one_size, first_limit

# They are still true of the new trace, which would not give them by itself.
_INHERITED = ("kineto_only", "no_kernels", "salvaged", "short_recording")


class SizeError(InputError):
    """The recordings agree, but do not give a trace at this size. Another size may do."""


class Resizer:
    """Making one raises InputError unless the traces are of one program at the given sizes, which rise."""

    def __init__(self, traces: list[Trace], sizes: Series) -> None:
        self._aligned = align(traces, sizes)
        self._from_data = integers_from_data(self._aligned)
        check_one_size(self._aligned, self._from_data)
        self._fakes, self._operators = FakeResults(), Operators()

    @long_lived()
    def at(self, size: int) -> tuple[Trace, Graph]:
        """Raises SizeError."""
        aligned, recorded = self._aligned, self._aligned.traces[-1]
        integers = Integers(aligned.sizes, size, self._from_data)
        calls, estimated = self._calls(integers)
        trace = with_calls(recorded, aligned.graph, calls)
        trace.resized, trace.knows = ResizedFrom(size, aligned.sizes), replace(trace.knows, own_run=False)
        trace.warnings = self._warnings(estimated)
        graph = build_graph(trace, Options(), aligned.opened)
        for old, new in zip_longest(aligned.graph.ops, graph.ops):
            if not (old and new and old.name == new.name):
                raise self._refusal(
                    old or new, size, "would not be replayed as it is in the recordings. Please report this"
                )
        if limit := first_limit(aligned.graph, graph):
            raise self._refusal(limit[0], size, limit[1])
        if trace.recording:
            memory = resized_memory(aligned, graph, integers)
            faults = heap_faults([each.recording for each in aligned.traces], memory.get("cpu"))
            trace.recording = replace(trace.recording, memory=memory, page_faults=faults)
            graph = replace(graph, memory=link_allocations(trace, graph))
        return checked(trace), graph

    def _calls(self, integers: Integers) -> tuple[dict[int, ResizedCall], list[Op]]:
        """The resized calls by node id, and the ops whose shapes are estimates."""
        calls, resized, estimated = Calls(integers, self._fakes), dict[int, ResizedCall](), list[Op]()
        for op, call in self._aligned.ops:
            estimates = integers.estimates
            try:
                resized[op.id] = calls.resize(call, self._operator(call))
            except NoFitError as error:
                cause = (
                    f". It may be that the shapes of {estimated[0].describe()} depend on data"
                    if estimated
                    else ""
                )
                raise self._refusal(op, integers.size, f"{error}{cause}") from None
            estimated += [op] if integers.estimates > estimates else []
            resized |= self._inner_calls(call, calls.apart()) if call.inner else {}
        for call in self._aligned.around:
            with suppress(NoFitError):
                resized.setdefault(call.node.id, calls.apart().resize(call, None))
        return resized, estimated

    def _inner_calls(self, outermost: AlignedCall, calls: Calls) -> dict[int, ResizedCall]:
        """A replay does not make them, so those of one call are left out together if any does not fit."""
        found: dict[int, ResizedCall] = {}
        pending = [outermost]
        while pending:
            inner = pending.pop().inner
            with suppress(NoFitError):
                found |= {each.node.id: calls.resize(each, self._operator(each)) for each in inner}
                pending += inner[::-1]
        return found

    def _operator(self, call: AlignedCall) -> Operator | None:
        return self._operators[call.node.schema] if call.node.schema else None

    def _refusal(self, op: Op, size: int, problem: str) -> SizeError:
        paths = ", ".join(printable(trace.path) for trace in self._aligned.traces)
        return SizeError(f"{paths}: at size {size:,}, {op.describe()} {problem}.")

    def _warnings(self, estimated: list[Op]) -> list[Notice]:
        warnings = []
        if estimated:
            message = (
                f"{len(estimated):,} op(s) have shapes that depend on data or on a library, first "
                f"{estimated[0].describe()}. Those were scaled, so they and all that follows are estimates."
            )
            warnings.append(Notice("estimated_shapes", message))
        return warnings + [
            notice for notice in self._aligned.traces[-1].warnings if notice.code in _INHERITED
        ]


def with_calls(trace: Trace, graph: Graph, calls: Mapping[int, ResizedCall]) -> Trace:
    """A trace of only the step of `graph`, with `calls` by node id. Other calls are left out."""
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
        recording=trace.recording
        and replace(trace.recording, step_ms=[], settled=None, page_faults=None, memory={}),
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
    new.attrs.pop("lengths", None)  # They are those of the recorded size.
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
    """The original's times for the copied nodes. They give the host's time, streams and unseen work."""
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
