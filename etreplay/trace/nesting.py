"""Mending the recorded tree, which gloo and ops that raise leave with wrong parents."""

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter

from etreplay.trace.model import Node, Trace, is_marker

_GLOO = "gloo:"


def has_end_order(trace: Trace) -> bool:
    """Whether the file still lists its nodes as the observer wrote them, each when it ended."""
    ends_after_first_child = (
        node.end_order > node.children[0].end_order for node in trace.nodes if node.schema and node.children
    )
    votes = [vote for vote, _ in zip(ends_after_first_child, range(200), strict=False)]
    return 2 * sum(votes) > len(votes)


def is_displaced(node: Node) -> bool:
    """Whether the observer gave it another parent than its true one."""
    return node.parent is not None and node.parent.id != node.parent_id and node.parent_id != 0


def may_have_raised(trace: Trace) -> bool:
    """An op that raised leaves later ones without a parent, unless the recorder has given them one."""
    return trace.recording.may_have_raised if trace.recording else any(map(is_displaced, trace.nodes))


def _shows_disorder(node: Node) -> bool:
    parent = node.parent
    outlives_parent = parent is not None and parent.end_order < node.end_order and not is_marker(parent)
    return outlives_parent or node.name.startswith(_GLOO)


def renest(trace: Trace) -> None:
    """Give every node its true parent.

    gloo opens its nodes on the caller's stack and closes them later. An op that raises leaves no node, and
    never leaves that stack. Either way, later ops nest under the wrong ones. But on one thread, a node lies
    within another exactly if it starts later and ends earlier.
    """
    if not (may_have_raised(trace) or any(map(_shows_disorder, trace.nodes))) or not has_end_order(trace):
        return
    stacks: dict[int, list[Node]] = {}
    tops: dict[int, Node] = {}
    for node in trace.nodes:
        if is_marker(node):
            tops.setdefault(node.thread, node)
            node.children = [child for child in node.children if is_marker(child)]
        else:
            node.children = []
    trace.roots = [root for root in trace.roots if is_marker(root)]
    for node in trace.nodes:
        if is_marker(node):
            continue
        stack = stacks.setdefault(node.thread, [])
        if node.name.startswith(_GLOO):
            parent = tops.get(node.thread)
        else:
            while stack and stack[-1].end_order < node.end_order:
                stack.pop()
            parent = stack[-1] if stack else tops.get(node.thread)
            stack.append(node)
        node.parent = parent
        (parent.children if parent else trace.roots).append(node)


def ops_by_sequence(trace: Trace) -> dict[int, list[Node]]:
    """A backward function repeats the number of its forward op, which the ops just before that have too."""
    found = defaultdict(list)
    for node in trace.nodes:
        if node.schema and node.sequence >= 0:
            found[node.sequence].append(node)
    return found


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
