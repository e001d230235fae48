"""Linking nodes into a tree, and mending it where the observer broke it."""

from functools import partial
from operator import attrgetter

from etreplay.core.text import excerpt
from etreplay.trace.et.arguments import decode_shifted
from etreplay.trace.model import GROUP_TABLE, Node, is_marker
from etreplay.trace.parsing.parsed import Damage

_TENSOR_ID_SHIFT = 1 << 40
_by_id = attrgetter("id")


def restore_start_order(nodes: list[Node]) -> None:
    """Renumber nodes in start order, by record id. Linkers and converters number them otherwise."""
    nodes.sort(key=_by_id)
    ids = [node.id for node in nodes]
    records = [node.record_id for node in nodes if not is_marker(node)]
    if 0 in records or records == sorted(records) or len(set(ids)) < len(ids):
        return
    nodes.sort(key=attrgetter("record_id"))
    new_id = dict(zip(map(_by_id, nodes), ids, strict=True))
    for node in nodes:
        node.id, node.parent_id = new_id[node.id], new_id.get(node.parent_id, node.parent_id)


def build_tree(
    documents: list[list[Node]], damage: Damage, root_expected: bool
) -> tuple[list[Node], list[Node]]:
    """Every node in start order, and the roots. A file's later traces follow its first."""
    traces = [trace for nodes in documents if nodes for trace in _separate(nodes, damage)]
    if len(traces) > 1:
        damage.lose(
            f"it holds nodes of {len(traces)} traces, as when processes share one file name; "
            "they were all kept, one trace after the other",
        )
    everything: list[Node] = []
    roots: list[Node] = []
    for index, nodes in enumerate(traces):
        roots += _link(nodes, damage)
        if index:
            _shift(nodes, everything[-1].id + 1 - min(0, nodes[0].id), index)
        everything += nodes
    if root_expected and roots and not any(root.name.endswith("|process]") for root in roots):
        damage.note("mended_tree", "the root node is missing")
    return everything, roots


def _separate(nodes: list[Node], damage: Damage) -> list[list[Node]]:
    """Split a file's nodes into traces with unique ids. The n-th use of an id goes to the n-th trace."""
    for position, node in enumerate(nodes):
        node.end_order = position
    nodes.sort(key=_by_id)
    if len(set(map(_by_id, nodes))) == len(nodes):
        return [nodes]
    traces: list[list[Node]] = []
    previous = None
    seen: set[tuple[object, ...]] = set()
    for node in nodes:
        if node.id != previous:
            previous, seen = node.id, set()
        content = (node.name, node.parent_id, node.record_id, node.raw_inputs, node.raw_outputs)
        if content in seen:
            damage.note("repaired", "dropped the second copy of a node that was written twice")
            continue
        if len(seen) == len(traces):
            traces.append([])
        traces[len(seen)].append(node)
        seen.add(content)
    return traces


def _shift(nodes: list[Node], by: int, index: int) -> None:
    decoder = None
    for node in nodes:
        node.id += by
        node.parent_id = node.parent_id and node.parent_id + by
        if node.decoder:
            decoder = decoder or partial(decode_shifted, node.decoder, index * _TENSOR_ID_SHIFT)
            node.decoder = decoder


def _link(nodes: list[Node], damage: Damage) -> list[Node]:
    by_id = dict(zip(map(_by_id, nodes), nodes, strict=True))
    parentless, backward = [], []
    for node in nodes:
        parent = by_id.get(node.parent_id)
        if parent is None or parent is node:
            parentless.append(node)
            continue
        node.parent, node.parent_id = parent, parent.id  # The same number, but one object fewer.
        parent.children.append(node)
        if parent.id > node.id:  # Every cycle has such an edge.
            backward.append(node)
    parentless += _break_cycles(backward, damage)
    return _adopt(sorted(parentless, key=_by_id), nodes, damage)


def _break_cycles(starts: list[Node], damage: Damage) -> list[Node]:
    """Cut each cycle above its earliest node, and return those nodes."""
    walk_of: dict[int, int] = {}
    cut = []
    for walk, start in enumerate(starts):
        path = []
        node: Node | None = start
        while node is not None and node.id not in walk_of:
            walk_of[node.id] = walk
            path.append(node)
            node = node.parent
        if node is not None and walk_of[node.id] == walk and path:
            cut.append(min(path[path.index(node) :], key=_by_id))
    for first in cut:
        if first.parent:
            first.parent.children.remove(first)
            first.parent = None
    if cut:
        where = f"node {cut[0].id} ({excerpt(cut[0].name)})"
        damage.note("mended_tree", f"parents form a cycle, which was cut above {where}", len(cut))
    return cut


def _adopt(parentless: list[Node], nodes: list[Node], damage: Damage) -> list[Node]:
    """Hang orphans under their thread's marker where there is one. Returns the roots."""
    orphans = [node for node in parentless if not node.name.endswith("|process]")]
    if not orphans:
        return parentless
    markers = {
        node.thread: node for node in reversed(nodes) if node.name.endswith("|thread]") and is_marker(node)
    }
    markers = {thread: node for thread, node in markers.items() if _is_top(node)}
    adopters = {}
    for node in orphans:
        marker = None if is_marker(node) else markers.get(node.thread)
        if marker:
            node.parent = adopters[marker.id] = marker
            marker.children.append(node)
    for marker in adopters.values():
        marker.children.sort(key=_by_id)
    # The observer writes the table of groups with no parent.
    ops = [node for node in orphans if not is_marker(node) and node.name != GROUP_TABLE]
    if ops:
        where = f"the first is node {ops[0].id}, {excerpt(ops[0].name)}"
        damage.note(
            "mended_tree", f"a node has no parent in the file and now stands at the top ({where})", len(ops)
        )
    return [node for node in parentless if node.parent is None]


def _is_top(marker: Node) -> bool:
    """Whether no op lies above a thread's marker. Otherwise giving it the orphans could close a cycle."""
    return marker.parent is None or (is_marker(marker.parent) and marker.parent.parent is None)
