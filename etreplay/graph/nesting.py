"""What the recorded tree gets wrong when threads work for an op: gloo's, and those of a parallel loop."""

from bisect import bisect_left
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


def renest(trace: Trace) -> None:
    """Give every node its true parent.

    gloo opens its nodes on the caller's stack and closes them later, so real ops nest under the wrong
    ones. On one thread, a node lies within another exactly if it starts later and ends earlier.
    """
    if not any(node.name.startswith(_GLOO) for node in trace.nodes) or not has_end_order(trace):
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


def backend_work(trace: Trace, outermost: list[Node]) -> set[int]:
    """The ids of those outermost ops that a worker thread ran on behalf of another thread's op."""
    if len(set(map(attrgetter("thread"), outermost))) < 2:
        return set()
    own_threads = {outermost[0].thread}
    gloo = False
    for node in trace.nodes:
        if node.schema:
            if node.name.startswith("c10d::"):
                own_threads.add(node.thread)
        elif node.name.startswith(_GLOO):
            gloo = True
        elif not is_marker(node) and not (node.parent and node.parent.schema):
            own_threads.add(node.thread)  # Labels come from Python and autograd, never from a kernel.
    foreign = [node for node in outermost if node.thread not in own_threads]
    if gloo or not foreign:
        return {node.id for node in foreign}
    if not has_end_order(trace):
        return set()
    own = [node for node in outermost if node.thread in own_threads]
    starts = [node.id for node in own]
    within = {node.id for node in foreign if own[bisect_left(starts, node.id) - 1].end_order > node.end_order}
    independent = {node.thread for node in foreign if node.id not in within}
    return {node.id for node in foreign if node.thread not in independent}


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
