"""From a trace to the graph of one step."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from etreplay.core.collector import long_lived
from etreplay.core.dtypes import is_inexact
from etreplay.core.errors import InputError, checked
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.graph.allocations import link_allocations, renewals
from etreplay.graph.collectives.waits import Pending, SizedReceives
from etreplay.graph.coverage import find_missing
from etreplay.graph.dataflow import Dataflow
from etreplay.graph.gpu_profile import add_streams, early_streams, mark_pinned
from etreplay.graph.model import COLLECTIVE, WAIT, Graph, Op
from etreplay.graph.notices import hidden_work, unused_rules
from etreplay.graph.select import steps
from etreplay.graph.select.descent import with_saved_copies
from etreplay.graph.select.foreign_ops import compile_time_ops, loader_work, worker_ops
from etreplay.graph.select.ops import Selector, outline
from etreplay.graph.select.raised import with_raised_ops
from etreplay.graph.select.steps import subgraph_spans
from etreplay.operators import substitutes, valid_inputs  # noqa: F401 - importing registers their rules.
from etreplay.trace.model import Node, Trace

_FAILED_HERE = (
    "it failed here or gave other results than were recorded. If it needs structured inputs, describe them "
    "with `rules.inputs` in a module for --import"
)
_FILTERED = "--ops or --skip left them out"


@long_lived()
def build_graph(trace: Trace, options: Options, opened: Iterable[int] = ()) -> Graph:
    """The step that `options` select. The nodes in `opened` are replayed through their children."""
    trace = with_raised_ops(trace)
    top = outline(trace)
    compiling = compile_time_ops(top.work, top.labels) | {label.id for label in top.compilations}
    excluded = dict.fromkeys(worker_ops(trace, top.work), "another thread ran them on behalf of an op")
    excluded |= dict.fromkeys(loader_work(top.work), "a DataLoader's thread ran them beside the step")
    excluded |= dict.fromkeys(compiling, "torch.compile ran them while it compiled")
    work = [node for node in top.work if node.id not in excluded]

    found = steps.find_steps(trace, top.labels, work)
    chosen = steps.choose_steps(trace, found, work, options.step)
    spans = [found[number] for number in chosen] or [steps.EVERYTHING]
    if options.subgraph is not None:
        whole = steps.Span(spans[0].start, spans[-1].end)
        spans = subgraph_spans(trace, _within(top.labels, whole), _within(work, whole), options.subgraph)
    hull = steps.Span(spans[0].start, spans[-1].end)

    selector = Selector(trace, options, opened)
    candidates = with_saved_copies(selector.select(_within(work, hull), top.contexts))
    steps.correct_phases(trace, selector.ops, _within(top.labels, hull))
    ops, final_waits, dropped = _connect(
        candidates, spans, options, selector.receives, Dataflow(renewals(trace))
    )
    if trace.baseline:
        add_streams(ops)
    mark_pinned(ops)
    if trace.recording:
        _add_magnitudes(ops, trace.recording.magnitudes)
    graph = Graph(
        name=trace.name,
        path=trace.path,
        rank=trace.rank or 0,
        world_size=trace.world_size,
        groups=trace.groups,
        device=trace.baseline.device if trace.baseline else None,
        has_timeline=trace.baseline is not None and trace.baseline.has_timeline,
        steps=list(found),
        chosen={number: found[number].start for number in chosen},
        subgraph=options.subgraph,
        op_kinds=options.ops,
        spans=[span.label for span in spans if span.label],
        ops=ops,
        final_waits=final_waits,
        left_out=list(dropped.values()).count(_FILTERED),
        inferred_dataflow=not trace.knows.true_dataflow,
        stretches=[span.members for span in spans if span.members],
    )

    excluded |= selector.excluded | dropped
    missing, outside = find_missing(
        trace, graph, excluded, lambda node: any(span.start <= node.id < span.end for span in spans)
    )
    sites = {node.id: node.site for node in trace.nodes} if missing else {}
    missing = [
        each._replace(context=top.contexts.get(each.node, each.context), site=sites.get(each.node, each.site))
        for each in missing
    ]
    missing = missing if trace.knows.own_run else [each._replace(timing=None) for each in missing]
    graph = replace(graph, missing=missing, outside=outside, memory=link_allocations(trace, graph))
    graph = replace(graph, early_streams=early_streams(trace, graph))

    warnings = []
    if any(hull.start <= id < hull.end for id in compiling):
        message = "torch.compile compiled during this step; its own ops are left out. Record after warm-up."
        warnings.append(Notice("compile_time", message))
    hidden = hidden_work(trace, graph)
    warnings += hidden + unused_rules(trace, bool(options.imports))
    if options.step is None:
        warnings += steps.guessed_steps(found, graph.step, work)
    return checked(
        replace(graph, warnings=warnings + _ran_as_children(selector), has_hidden_work=bool(hidden))
    )


def require_ops(graph: Graph) -> None:
    if not (graph.ops or graph.left_out) and graph.missing:
        raise InputError(f"{graph.path}: nothing to replay: {graph.missing[0].reason}.")
    if not graph.ops:
        cause = "--ops or --skip leave nothing" if graph.left_out else "it holds no operator calls"
        advice = (
            "Widen the selection" if graph.left_out else "Check that the observer ran while the model did"
        )
        raise InputError(f"{graph.path}: nothing to replay: {cause}. {advice}.")


def refuse_outside_access(graph: Graph) -> None:
    for op in graph.ops:
        if op.operator.refused:
            raise InputError(
                f"{graph.path}: {op.describe()} is refused: {op.operator.problem}. "
                f"Replay the rest with --skip '{op.name}'."
            )


def _add_magnitudes(ops: list[Op], by_storage: dict[int, float]) -> None:
    for value in (value for op in ops for value in op.reads) if by_storage else ():
        if value.buffer.producer is None and value.numel == 1 and is_inexact(value.dtype):
            value.buffer.magnitude = by_storage.get(value.ref.storage)


def _within(nodes: list[Node], span: steps.Span) -> list[Node]:
    return [node for node in nodes if span.start <= node.id < span.end]


def _connect(
    candidates: list[Op], spans: list[steps.Span], options: Options, receives: SizedReceives, flow: Dataflow
) -> tuple[list[Op], list[Op], dict[int, str]]:
    """The selected ops with their edges; the collectives left in flight; why each other op is out."""
    pending = Pending(flow.hazards, receives)
    ops, excluded = [], {}
    is_filtered = options.ops != "all" or bool(options.skip)
    remaining = iter(spans)
    span = next(remaining)
    for op in candidates:
        while op.node.id >= span.end and span is not spans[-1]:
            span = next(remaining)
        if op.node.id < span.start:
            flow.leave_out(op)
        elif is_filtered and not _is_selected(op, options):
            flow.leave_out(op)
            excluded[op.id] = _FILTERED
        elif op.kind == WAIT:
            op.args = flow.resolve(op, op.args)
            if pending.recorded_wait(op):
                ops.append(op)
            else:
                excluded[op.id] = "they wait for a collective that is not in flight"
        else:
            flow.add(op)
            if pending.ops:
                pending.add_waits_before(op)
            if op.kind == COLLECTIVE:
                pending.issue(op)
            ops.append(op)
    return ops, pending.ops, excluded


def _is_selected(op: Op, options: Options) -> bool:
    communicates = op.kind in (COLLECTIVE, WAIT)
    if options.ops == ("compute" if communicates else "comms"):
        return False
    names = [op.name]
    ancestor = op.node.parent if options.skip else None
    while ancestor is not None and (ancestor.schema or (ancestor.parent and ancestor.parent.schema)):
        names.append(ancestor.name)
        ancestor = ancestor.parent
    return not any(fnmatchcase(name, pattern) for pattern in options.skip for name in names)


def _ran_as_children(selector: Selector) -> list[Notice]:
    notices = []
    for operator, count in selector.not_run.items():
        cause = operator.problem or _FAILED_HERE
        message = f"{operator.name} ({count}x) ran as the ops recorded inside it, because {cause}."
        notices.append(Notice("ran_as_children", message))
    return notices
