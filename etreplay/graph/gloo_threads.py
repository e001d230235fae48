"""What gloo's threads, as Kineto shows them, give away about the group of each collective.

Every group starts workers of its own when it is made, and the system numbers threads in rising order. So
the workers that a profile shows, sorted, belong to the groups in the order of the rank's table.
"""

from itertools import accumulate, pairwise

from etreplay.graph.collectives import POINT_TO_POINT
from etreplay.graph.model import Graph, Op


def likely_members(graph: Graph) -> dict[int, set[tuple[int, ...]]]:
    """By node id: the ranks of each group that its worker thread may belong to."""
    table = [group.ranks for group in graph.trace.groups if "gloo" in group.backend]
    workers = {op.id: thread for op in graph.ops if op.collective and (thread := _worker(op)) is not None}
    threads = sorted(set(workers.values()))
    # A group's workers start one after the other, though the other ranks' may come between them.
    apart = (later - earlier > graph.trace.world_size for earlier, later in pairwise(threads))
    earliest = dict(zip(threads, accumulate(apart, initial=0), strict=False))
    unseen = len(table) - 1 - max(earliest.values(), default=0)
    if unseen < 0:
        return {}
    return {node: set(table[earliest[thread] :][: unseen + 1]) for node, thread in workers.items()}


def _worker(op: Op) -> int | None:
    assert op.collective is not None
    if op.collective.kind in POINT_TO_POINT or not op.node.timing:
        return None
    return next((kernel.thread for kernel in op.node.timing.kernels), None)
