"""What the sequence numbers of a step's ops tell of autograd's work."""

from etreplay.graph.model import Graph
from etreplay.trace.model import Node

_MOST_AUTOGRAD_NODES = 8  # For one op. A larger jump in their numbers comes from ops that were not selected.


def autograd_nodes(graph: Graph) -> dict[int, int]:
    """For each op, how many nodes it added to autograd's graph. Each thread numbers those in sequence."""
    counts = {op.id: 0 for op in graph.ops}
    latest: dict[int, Node] = {}
    for node in (op.node for op in graph.ops if op.node.sequence >= 0):
        if before := latest.get(node.thread):
            counts[before.id] = min(max(node.sequence - before.sequence, 0), _MOST_AUTOGRAD_NODES)
        latest[node.thread] = node
    return counts


def is_checkpointed(graph: Graph) -> bool:
    """Whether the backward pass runs forward ops again."""
    counts = autograd_nodes(graph)
    return any(counts[op.id] for op in graph.ops if op.context.phase == "backward")


def ops_with_hooks(graph: Graph) -> set[int]:
    """The ids of the ops that may have run Python within, as a checkpoint does for each saved tensor."""
    return {op for op, nodes in autograd_nodes(graph).items() if nodes} if is_checkpointed(graph) else set()
