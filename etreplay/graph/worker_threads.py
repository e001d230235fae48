"""Telling the threads that work for another thread's op from the program's own."""

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter

from etreplay.graph.descent import subtree, tensors
from etreplay.graph.nesting import has_end_order
from etreplay.operators import traits
from etreplay.trace.model import Node, Trace, is_marker

# All that gloo's threads do to pack, reduce and unpack their buffers, views and allocations aside.
_GLOO_OPS = traits.aten(
    """copy_ cat stack clone zero_ zeros fill_ add add_ div_ split_with_sizes_copy flatten_dense_tensors
    coalesce sparse_coo_tensor _nnz sparse_dim dense_dim is_coalesced resize_"""
)


def worker_ops(trace: Trace, outermost: list[Node]) -> set[int]:
    """The ids of those outermost ops that gloo's threads ran, or those of an op's parallel loop."""
    if len(set(map(attrgetter("thread"), outermost))) < 2:
        return set()
    own_threads = {outermost[0].thread}
    gloo = False
    for node in trace.nodes:
        if node.schema:
            if node.name.startswith("c10d::"):
                own_threads.add(node.thread)
        elif node.name.startswith("gloo:"):
            gloo = True
        elif not is_marker(node) and not (node.parent and node.parent.schema):
            own_threads.add(node.thread)  # Labels come from Python and autograd, never from a kernel.

    own = [node for node in outermost if node.thread in own_threads]
    others: dict[int, list[Node]] = defaultdict(list)
    for node in outermost:
        if node.thread not in own_threads:
            others[node.thread].append(node)
    is_ordered = has_end_order(trace)
    return {
        node.id
        for nodes in others.values()
        if (gloo and all(node.name in _GLOO_OPS or not _computes(node) for node in nodes))
        or (is_ordered and _runs_parallel_loops(nodes, own))
        for node in nodes
    }


def _runs_parallel_loops(nodes: list[Node], own: list[Node]) -> bool:
    """Each of its ops ran while another thread's did, and on that op's data."""
    starts = [node.id for node in own]
    shares: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        around = own[bisect_left(starts, node.id) - 1]
        if not (around.id < node.id and node.end_order < around.end_order):
            return False
        shares[around].append(node)
    return all(_is_share_of(around, share) for around, share in shares.items())


def _is_share_of(around: Node, share: list[Node]) -> bool:
    """A worker cuts its part out of the op's arguments, or fills the op's results. Reading is not enough."""
    if not any(map(_computes, share)):
        return True
    made = _storages([node.outputs for node in subtree(around)])
    given = _storages(around.inputs)
    return any(_storages(node.inputs) & (made if _computes(node) else made | given) for node in share)


def _computes(node: Node) -> bool:
    returns = node.schema.rpartition("->")[2]
    return not (node.name in traits.ALLOCATES or ("Tensor(a" in returns and "!" not in returns))


def _storages(arguments: list) -> set[int]:
    return {ref.storage for ref in tensors(arguments) if ref.numel}
