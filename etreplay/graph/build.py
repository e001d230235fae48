"""From a trace to the DAG of one step."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from etreplay.errors import InputError
from etreplay.graph import nesting, steps
from etreplay.graph.balance import balance
from etreplay.graph.compile_time import compile_time_ops
from etreplay.graph.dataflow import Dataflow
from etreplay.graph.hidden_work import hidden_work
from etreplay.graph.loader_threads import loader_work
from etreplay.graph.model import COLLECTIVE, WAIT, Graph, Op, Selection
from etreplay.graph.phases import correct_phases
from etreplay.graph.pinned import mark_pinned
from etreplay.graph.raised import restore_raised_ops
from etreplay.graph.saved_copies import with_saved_copies
from etreplay.graph.select import Selector, outline
from etreplay.graph.streams import add_streams
from etreplay.graph.unused_rules import unused_rules
from etreplay.graph.waits import Pending
from etreplay.graph.worker_threads import worker_ops
from etreplay.operators import substitutes, valid_inputs  # noqa: F401 - importing registers their rules.
from etreplay.options import Options
from etreplay.results.collector import long_lived
from etreplay.results.notice import Notice
from etreplay.trace.model import Node, Trace

_FAILED_HERE = (
    "it failed here or gave other results than were recorded. If it needs structured inputs, describe them "
    "with `rules.inputs` in a module for --import"
)


@long_lived()
def graph_for(trace: Trace, options: Options, opened: Iterable[int] = ()) -> Graph:
    """`opened` names further nodes to replay through their children."""
    selection = Selection(options.step, options.subgraph, options.ops, options.skip, options.trust_kernels)
    nesting.renest(trace)
    restore_raised_ops(trace)
    top = outline(trace)
    compiling = compile_time_ops(top.work, top.labels) | {label.id for label in top.compilations}
    excluded = dict.fromkeys(worker_ops(trace, top.work), "another thread ran them on behalf of an op")
    excluded |= dict.fromkeys(loader_work(top.work), "a DataLoader's thread ran them beside the step")
    excluded |= dict.fromkeys(compiling, "torch.compile ran them while it compiled")
    work = [node for node in top.work if node.id not in excluded]

    found = steps.find_steps(trace, top.labels, work)
    step = steps.choose_step(trace, found, work, selection.step)
    spans = [steps.EVERYTHING if step is None else found[step]]
    if selection.subgraph is not None:
        spans = steps.subgraph_spans(trace, top.labels, spans[0], selection.subgraph)
    hull = steps.Span(spans[0].start, spans[-1].end)

    selector = Selector(trace, selection, opened)
    labels = _within(top.labels, hull)
    candidates = with_saved_copies(selector.select(_within(work, hull), top.contexts))
    correct_phases(trace, selector.ops, labels)
    graph = Graph(trace, selection, [], list(found), step, [span.label for span in spans if span.label])
    graph.excluded = excluded | selector.excluded
    _connect(graph, candidates, spans)
    if trace.baseline:
        add_streams(graph)
    mark_pinned(graph)
    missing, graph.outside = balance(graph, lambda node: any(s.start <= node.id < s.end for s in spans))
    graph.missing = [each._replace(context=top.contexts.get(each.node, each.context)) for each in missing]

    if any(hull.start <= id < hull.end for id in compiling):
        message = "torch.compile compiled during this step; its own ops are left out. Record after warm-up."
        graph.warnings.append(Notice("compile_time", message))
    graph.warnings += hidden_work(graph) + unused_rules(trace, bool(options.imports))
    if selection.step is None:
        graph.warnings += steps.guessed_steps(found, step, work)
    for operator, count in selector.not_run.items():
        cause = operator.problem or _FAILED_HERE
        message = f"{operator.name} ({count}x) ran as the ops recorded inside it, because {cause}."
        graph.warnings.append(Notice("ran_as_children", message))
    return graph


def require_ops(graph: Graph) -> None:
    if not (graph.ops or graph.left_out) and graph.missing:
        raise InputError(f"{graph.trace.path}: nothing to replay: {graph.missing[0].reason}.")
    if not graph.ops:
        cause = "--ops or --skip leave nothing" if graph.left_out else "it holds no operator calls"
        advice = (
            "Widen the selection" if graph.left_out else "Check that the observer ran while the model did"
        )
        raise InputError(f"{graph.trace.path}: nothing to replay: {cause}. {advice}.")


def _within(nodes: list[Node], span: steps.Span) -> list[Node]:
    return [node for node in nodes if span.start <= node.id < span.end]


def _connect(graph: Graph, candidates: list[Op], spans: list[steps.Span]) -> None:
    flow, pending = Dataflow(), Pending()
    selection = graph.selection
    filtered = selection.ops != "all" or bool(selection.skip)
    remaining = iter(spans)
    span = next(remaining)
    for op in candidates:
        while op.node.id >= span.end and span is not spans[-1]:
            span = next(remaining)
        if op.node.id < span.start:
            flow.leave_out(op)
        elif filtered and not _is_selected(op, selection):
            flow.leave_out(op)
            graph.left_out += 1
            graph.excluded[op.id] = "--ops or --skip left them out"
        elif op.kind == WAIT:
            op.args = flow.resolve(op, op.args)
            if pending.recorded_wait(op):
                graph.ops.append(op)
            else:
                graph.excluded[op.id] = "they wait for a collective that is not in flight"
        else:
            flow.add(op)
            if pending.ops:
                pending.settle_before(op)
            if op.kind == COLLECTIVE:
                pending.issue(op)
            graph.ops.append(op)
    graph.final_waits = pending.ops


def _is_selected(op: Op, selection: Selection) -> bool:
    communicates = op.kind in (COLLECTIVE, WAIT)
    if selection.ops == ("compute" if communicates else "comms"):
        return False
    names = [op.name]
    ancestor = op.node.parent if selection.skip else None
    while ancestor is not None and (ancestor.schema or (ancestor.parent and ancestor.parent.schema)):
        names.append(ancestor.name)
        ancestor = ancestor.parent
    return not any(fnmatchcase(name, pattern) for pattern in selection.skip for name in names)
