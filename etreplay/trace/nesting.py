"""Mending the recorded tree, which gloo and ops that raise leave with wrong parents."""

from bisect import bisect_left
from collections import defaultdict
from itertools import islice
from operator import attrgetter

from etreplay.trace.model import Node, Trace, is_marker

_GLOO = "gloo:"


def has_end_order(trace: Trace) -> bool:
    """Whether the file still lists its nodes as the observer wrote them, each when it ended."""
    ends_after_first_child = (
        node.end_order > node.children[0].end_order for node in trace.nodes if node.schema and node.children
    )
    votes = list(islice(ends_after_first_child, 200))
    return 2 * sum(votes) > len(votes)


def is_displaced(node: Node) -> bool:
    """Whether the observer gave it another parent than its true one."""
    return node.parent is not None and node.parent.id != node.parent_id and node.parent_id != 0


def may_have_raised(trace: Trace) -> bool:
    """Whether an op may have raised, which leaves the later ops of its thread without a recorded parent."""
    return trace.recording.may_have_raised if trace.recording else any(map(is_displaced, trace.nodes))


def _looks_misnested(node: Node) -> bool:
    parent = node.parent
    outlives_parent = parent is not None and parent.end_order < node.end_order and not is_marker(parent)
    return outlives_parent or node.name.startswith(_GLOO)


def renest(trace: Trace) -> None:
    """Give every node its true parent.

    gloo opens its nodes on the caller's stack and closes them later. An op that raises leaves no node, and
    never leaves that stack. Either way, later ops nest under the wrong ones. But on one thread, a node lies
    within another exactly if it starts later and ends earlier.
    """
    if not (may_have_raised(trace) or any(map(_looks_misnested, trace.nodes))) or not has_end_order(trace):
        return
    stacks: dict[int, list[Node]] = {}
    thread_markers: dict[int, Node] = {}
    for node in trace.nodes:
        if is_marker(node):
            thread_markers.setdefault(node.thread, node)
            node.children = [child for child in node.children if is_marker(child)]
        else:
            node.children = []
    trace.roots = [root for root in trace.roots if is_marker(root)]
    for node in trace.nodes:
        if is_marker(node):
            continue
        stack = stacks.setdefault(node.thread, [])
        if node.name.startswith(_GLOO):
            parent = thread_markers.get(node.thread)
        else:
            while stack and stack[-1].end_order < node.end_order:
                stack.pop()
            parent = stack[-1] if stack else thread_markers.get(node.thread)
            stack.append(node)
        node.parent = parent
        (parent.children if parent else trace.roots).append(node)


def ops_by_sequence(trace: Trace) -> dict[int, list[Node]]:
    """Ops by autograd sequence number, which a forward op shares with its backward and the ops before it."""
    found = defaultdict(list)
    for node in trace.nodes:
        if node.schema and node.sequence >= 0:
            found[node.sequence].append(node)
    return found


def end_of_step(label: Node, trace: Trace) -> float:
    """The same for a step's label, which can end inside another: in an optimizer's closure, for one.

    That other label is then no child of the step's, although its first calls belong to the step.
    """
    end, timing, is_ordered = end_of(label, trace), label.timing, has_end_order(trace)
    for node in islice(trace.nodes, bisect_left(trace.nodes, end, key=attrgetter("id")), None):
        first = node
        while first.children:
            first = first.children[0]
        if label.end_order:
            is_inside = is_ordered and first.end_order < label.end_order
        else:
            is_inside = bool(
                timing and first.timing and first.timing.start_us < timing.start_us + timing.host_us
            )
        if node.thread == label.thread and not (is_inside or node.name.startswith(_GLOO)):
            return node.id
    return float("inf")


def end_of(node: Node, trace: Trace) -> float:
    """The id at which `node` is over: where the next node of its thread starts."""
    last = node
    while last.children:
        last = last.children[-1]
    start = bisect_left(trace.nodes, max(last.id, node.id) + 1, key=attrgetter("id"))
    for index in range(start, len(trace.nodes)):
        later = trace.nodes[index]
        if later.thread == node.thread and not later.name.startswith(_GLOO):
            return later.id
    return float("inf")
