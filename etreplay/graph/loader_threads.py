"""The thread in which a DataLoader pins its next batches. It runs beside the step, not as a part of it."""

from collections import defaultdict
from operator import attrgetter

from etreplay.graph.descent import tensors
from etreplay.operators import traits
from etreplay.trace.model import Node, is_marker

_RECEIVES_BATCH = traits.aten("empty set_")


def loader_work(outermost: list[Node]) -> set[int]:
    """The ids of the outermost ops that such a thread ran."""
    if len(set(map(attrgetter("thread"), outermost))) < 2:
        return set()
    threads: dict[int, list[Node]] = defaultdict(list)
    for node in outermost:
        threads[node.thread].append(node)
    on_host = [nodes for nodes in threads.values() if not any(map(_uses_gpu, nodes))]
    if len(on_host) == len(threads):
        return set()
    return {node.id for nodes in on_host if _only_pins(nodes) for node in nodes}


def _uses_gpu(node: Node) -> bool:
    return any(ref.device not in ("cpu", "meta", "") for ref in tensors([*node.inputs, *node.outputs]))


def _only_pins(nodes: list[Node]) -> bool:
    """A trace may end between a batch's arrival and its pinning. Labels mark a thread as the step's own."""
    if any(node.parent and not is_marker(node.parent) for node in nodes):
        return False
    names = {node.name for node in nodes}
    return not names.isdisjoint(traits.PINS_MEMORY) or names <= _RECEIVES_BATCH
