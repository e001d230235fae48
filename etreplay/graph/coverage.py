"""Coverage: every op in the file, and all work in the profile, is replayed or has a reason not to be.

This takes from the code that selects only its outcome, the ops and the exclusions that it names. It walks the
tree anew and finds the step's bounds by other evidence, so that a fault there shows here as missing work.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from etreplay.core.collectives import POINT_TO_POINT
from etreplay.core.recorded import Kernel, Timing
from etreplay.core.text import excerpt
from etreplay.graph.model import Graph, Missing
from etreplay.operators import traits
from etreplay.torch_private import dispatcher
from etreplay.trace.model import (
    COMPILED_LABELS,
    INDUCTOR_LABEL,
    PARAM_COMMS,
    SCOPE_BACKWARD,
    SCOPE_USER,
    STEP_LABEL,
    Node,
    Trace,
    has_root,
    inner_ops,
    is_kernel,
    is_marker,
    walk,
)
from etreplay.trace.nesting import has_end_order, may_have_raised, ops_by_sequence

OTHER_STEP = "they ran outside the replayed step"
LOST_ENDING = "the rest of the step"
_UNACCOUNTED = "it ran in the step, but etreplay found no place for it; please report this"
GRAPH_LAUNCH, COMPILED_REGION = "CUDA graph launch", "compiled region"
_REASONS = {
    GRAPH_LAUNCH: "the trace lacks its capture; `etreplay record` keeps that",
    COMPILED_REGION: "Inductor's fused kernels left no node in the trace; record it with `etreplay record`",
}
_NO_OPERATOR = "no operator launched its kernels; register such code with torch.library, and record again"
_NO_NODE = "the profile shows this op, but the trace has no node for it"

_InStep = Callable[[Node | None, float], bool]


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
    """The work that a cut-off file lacks. A step whose label was closed lacks none."""
    if graph.step is not None or trace.knows.all_calls or has_root(trace):
        return []
    return [Missing(0, LOST_ENDING, "the trace was cut off; record it again", None)]


def _is_operator(node: Node) -> bool:
    lacks_schema = node.name.startswith(traits.ATEN) and node.scope != SCOPE_USER and not node.children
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
    """A test for being within the step, or None if no label marks it.

    It goes by the order of the file, which no wrong parent disturbs.
    """
    labels = graph.spans
    if not labels:
        return None if graph.step is not None or graph.subgraph is not None else lambda node: True
    if not has_end_order(trace):
        if graph.subgraph is not None:
            return None
        later = (
            node.id for node in trace.nodes if node.id > labels[-1].id and node.name.startswith(STEP_LABEL)
        )
        end = next(later, float("inf"))
        return lambda node: labels[0].id <= node.id < end
    return lambda node: any(label.id <= node.id and node.end_order <= label.end_order for label in labels)


def missing_from_profile(trace: Trace, graph: Graph, labels: list[Node]) -> list[Missing]:
    """`labels` has the step's nodes that are not replayed themselves, but whose children may be."""
    in_step = _step_test(graph, set(labels))
    # In a GPU recording, each kernel has a node or else a row of its own.
    is_seen = trace.recording and trace.baseline and trace.baseline.launches
    fused = [] if is_seen else _fused_code(labels)
    return _launches(trace, graph, in_step) + _untraced_ops(trace, in_step) + fused


def _step_test(graph: Graph, labels: set[Node]) -> _InStep:
    """Work belongs to the step by the node around it or, if there is none, by its time."""
    timings = [op.node.timing for op in graph.ops if op.node.timing]

    def in_step(node: Node | None, at_us: float) -> bool:
        if node is not None and not is_marker(node):
            return node in labels
        if graph.step is None and graph.subgraph is None:
            return True
        return bool(timings) and timings[0].start_us <= at_us <= timings[-1].start_us + timings[-1].host_us

    return in_step


def _launches(trace: Trace, graph: Graph, in_step: _InStep) -> list[Missing]:
    """A row for each launch of a graph, each op's backward, and each other kernel under each label."""
    baseline = trace.baseline
    launches = [each for each in baseline.launches if in_step(each.node, each.at_us)] if baseline else []
    numbered = ops_by_sequence(trace) if launches else {}
    rows: dict[tuple[int, str, float], list[Kernel]] = defaultdict(list)
    for node, at_us, kernels, is_graph in launches:
        if is_graph:
            rows[node.id if node else 0, GRAPH_LAUNCH, at_us] += kernels
        elif node and (op := _custom_op(node, numbered, graph)):
            rows[node.id, f"{op.name} (backward)", 0] += kernels
        elif not kernels[0].name.startswith("nccl"):  # A batch of sends is launched after its ops return.
            rows[node.id if node else 0, excerpt(kernels[0].name), 0] += kernels
    return [
        Missing(node, name, _REASONS.get(name, _NO_OPERATOR), _timing(kernels))
        for (node, name, _), kernels in rows.items()
    ]


def _custom_op(backward: Node, numbered: dict[int, list[Node]], graph: Graph) -> Node | None:
    """The custom operator during which autograd's counter went past this backward function's number."""
    before, after = numbered.get(backward.sequence), numbered.get(backward.sequence + 1)
    if backward.scope != SCOPE_BACKWARD or not (before and after):
        return None
    ops = [op.node for op in graph.ops if op.id <= after[0].id and not op.name.startswith(traits.ATEN)]
    return ops[-1] if ops and ops[-1].end_order >= before[-1].end_order else None


def _timing(kernels: list[Kernel]) -> Timing:
    return Timing(kernels[0].start_us, 0.0, sum(each.duration_us for each in kernels), tuple(kernels))


def _untraced_ops(trace: Trace, in_step: _InStep) -> list[Missing]:
    baseline = trace.baseline
    if not (baseline and baseline.untraced):
        return []
    unlinked = Counter(node.name for node in trace.nodes if node.schema and not node.timing)
    raised = may_have_raised(trace)  # An op that raised did no work that could be replayed.
    missing = []
    for node, (name, *_), timing in baseline.untraced:
        if unlinked[name]:  # It does have a node, to which it could not be linked.
            unlinked[name] -= 1
        elif in_step(node, timing.start_us) and (timing.kernels or (not raised and _does_work(name))):
            missing.append(Missing(node.id if node else 0, name, _NO_NODE, timing))
    return missing


def _does_work(name: str) -> bool:
    return not (dispatcher.is_view(name) or name.startswith(traits.PROFILER))


def _fused_code(labels: list[Node]) -> list[Missing]:
    """Inductor's C++ kernels are no nodes, nor are its Triton kernels unless a profiler ran."""
    regions = [label for label in labels if label.name.startswith(INDUCTOR_LABEL)]
    if not regions:  # Only a profiler adds that label. Without it, the ops tell the backend.
        compiled = [label for label in labels if label.name.startswith(COMPILED_LABELS)]
        innermost = (
            each
            for each in compiled
            if sum(node.name.startswith(COMPILED_LABELS) for node in walk([each])) == 1
        )
        regions = [label for label in innermost if _is_inductors(label)]
    return [
        Missing(label.id, COMPILED_REGION, _REASONS[COMPILED_REGION], _own_time(label))
        for label in regions
        if not _shows_its_kernels(label)
    ]


def _is_inductors(region: Node) -> bool:
    """Whether Inductor compiled the region: it leaves only library calls, most of them with `out=`."""
    ops = inner_ops(region)
    return any("(a!) out" in op.schema for op in ops) or all(
        op.name.startswith(traits.CALLED_BY_INDUCTOR) for op in ops
    )


def _shows_its_kernels(region: Node) -> bool:
    """Whether the region's kernels are counted already, as nodes or from the profile."""
    return bool(region.timing and region.timing.kernels) or any(map(is_kernel, walk([region])))


def _own_time(label: Node) -> Timing | None:
    if label.timing is None:
        return None
    inner_us = sum(child.timing.host_us for child in label.children if child.timing and child.schema)
    return Timing(label.timing.start_us, max(label.timing.host_us - inner_us, 0.0))
