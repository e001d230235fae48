"""Which host tensors were pinned, which decides whether a copy to or from the GPU blocks."""

from collections.abc import Iterator

from etreplay.graph.model import Graph, Op, Value, leaves, total_bytes
from etreplay.operators import traits


def mark_pinned(graph: Graph) -> None:
    for op in graph.ops:
        if op.name in traits.PINS_MEMORY or op.name in traits.TRANSFERS or "pin_memory" in op.operator.names:
            for value in _pinned(op):
                value.buffer.pinned = True


def _pinned(op: Op) -> Iterator[Value]:
    """The trace has no such flag. The recorder notes it, a profile names it, and some ops give it away."""
    if op.name == "aten::is_pinned":
        yield from op.reads if op.results == [True] else ()
    elif op.name in traits.PINS_MEMORY or op.call().get("pin_memory") is True:
        yield from leaves(op.results, Value)
    noted = op.node.attr("pinned") or ()
    copied = {kernel.nbytes for kernel in op.kernels if "Pinned" in kernel.name}
    for value in op.tensors if noted or copied else ():
        if value.ref.device == "cpu" and (
            value.ref.storage in noted or copied & {total_bytes([value]), None}
        ):
            yield value
