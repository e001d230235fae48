"""Coverage: every op in the file, and all work in the profile, is replayed or has a reason not to be.

This takes from the code that selects only its outcome, the ops and the exclusions that it names. It walks the
tree anew and finds the step's bounds by other evidence, so that a fault there shows here as missing work.
"""

from collections import Counter
from collections.abc import Callable

from etreplay.collectives import POINT_TO_POINT
from etreplay.graph.model import Graph, Missing
from etreplay.graph.profiled_work import missing_from_profile
from etreplay.graph.triton import is_kernel
from etreplay.trace.model import PARAM_COMMS, SCOPE_USER, STEP_LABEL, Node, Trace, has_root
from etreplay.trace.nesting import has_end_order

OTHER_STEP = "they ran outside the replayed step"
LOST_ENDING = "the rest of the step"
_UNACCOUNTED = "it ran in the step, but etreplay found no place for it; please report this"


def find_missing(
    trace: Trace, graph: Graph, excluded: dict[int, str], by_optimizer: Callable[[Node], bool]
) -> tuple[list[Missing], dict[str, int]]:
    """What is missing, and how many outermost ops each cause keeps outside the step.

    `excluded` has the nodes that were left out on purpose, with the causes.
    `by_optimizer` bounds a step that has no label, and was told from the optimizer's calls.
    """
    selected = {op.id for op in graph.ops}
    # gloo files the caller's later ops under a pending send or receive.
    pending = {
        op.id
        for op in graph.ops
        if op.collective and op.collective.kind in POINT_TO_POINT and not op.collective.work
    }
    opened = _ancestors(trace, selected | excluded.keys())
    in_step = _bounds(trace, graph) or by_optimizer

    missing, labels = [], []
    outside: Counter[str] = Counter()
    stack: list[tuple[Node, str | None]] = [(root, None) for root in trace.roots]
    while stack:
        node, cause = stack.pop()
        cause = cause or excluded.get(node.id)
        if node.id in selected:
            below = node.children if node.id in pending else []
        elif not _is_operator(node) or (node.id in opened and not cause):
            below = node.children
            labels += [node] if not cause and in_step(node) else []
        else:
            below = []
            if cause or not in_step(node):
                outside[cause if cause and in_step(node) else OTHER_STEP] += 1
            else:
                missing.append(Missing(node.id, node.name, _UNACCOUNTED, node.timing))
        stack += [(child, cause) for child in below]

    if graph.op_kinds != "comms":
        missing += missing_from_profile(trace, graph, labels)
    missing += _lost_ending(trace, graph)
    return sorted(missing, key=lambda each: each.node), dict(outside)


def _lost_ending(trace: Trace, graph: Graph) -> list[Missing]:
    """Of a file that was cut off. A step whose end it holds is whole."""
    is_salvaged = any(notice.code == "salvaged" for notice in trace.warnings)
    if graph.step is not None or not is_salvaged or has_root(trace):
        return []
    return [Missing(0, LOST_ENDING, "the trace was cut off; record it again", None)]


def _is_operator(node: Node) -> bool:
    lacks_schema = node.name.startswith("aten::") and node.scope != SCOPE_USER and not node.children
    return bool(
        node.schema or node.name == PARAM_COMMS or node.attr("chakra_type") or is_kernel(node) or lacks_schema
    )


def _ancestors(trace: Trace, ids: set[int]) -> set[int]:
    found: set[int] = set()
    for node in (node for node in trace.nodes if node.id in ids):
        parent = node.parent
        while parent and parent.id not in found:
            found.add(parent.id)
            parent = parent.parent
    return found


def _bounds(trace: Trace, graph: Graph) -> Callable[[Node], bool] | None:
    """By the order of the file, which no wrong parent disturbs. None if no label marks the step."""
    labels = graph.spans
    if not labels:
        return None if graph.step is not None or graph.subgraph is not None else lambda node: True
    if not has_end_order(trace):
        if graph.subgraph is not None:
            return None
        later = (
            node.id for node in trace.nodes if node.id > labels[0].id and node.name.startswith(STEP_LABEL)
        )
        end = next(later, float("inf"))
        return lambda node: labels[0].id <= node.id < end
    return lambda node: any(label.id <= node.id and node.end_order <= label.end_order for label in labels)
