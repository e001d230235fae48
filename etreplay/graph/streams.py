"""The CUDA streams that the original's ops ran on."""

from collections import Counter

from etreplay.graph.model import COMPUTE, KERNEL, Graph, Op
from etreplay.trace.model import KernelKey

STREAM_ORDER = "stream order"


def compute_stream(op: Op) -> int | None:
    """The stream that was current when `op` was called. Most collectives run on their backend's instead."""
    on_callers = op.collective.on_callers_stream if op.collective else op.kind in (COMPUTE, KERNEL)
    return op.stream if on_callers else None


def compute_streams(graph: Graph) -> list[int]:
    """The busiest first. Empty if no profile tells."""
    counts = Counter(compute_stream(op) for op in graph.ops)
    return [stream for stream, _ in counts.most_common() if stream is not None]


def add_streams(graph: Graph) -> None:
    """Give each op its stream, and what orders it against the ops of its own stream and of the others."""
    launching = [op for op in graph.ops if op.kernels]
    usage = Counter(stream for op in launching for stream in {kernel.stream for kernel in op.kernels})
    for op in launching:
        # A library such as cuDNN spreads one call over streams of its own, which fewer ops use.
        op.stream = max((kernel.stream for kernel in op.kernels), key=usage.__getitem__)
    if len(compute_streams(graph)) < 2:
        return  # On a single stream the order is that of the list, and would only hide the dataflow.

    latest: dict[int, Op] = {}
    launchers: dict[KernelKey, Op] = {}
    for op in launching:
        if (stream := compute_stream(op)) is not None:
            if stream in latest:
                op.after.setdefault(latest[stream], STREAM_ORDER)
            latest[stream] = op
        op.held_by = [launchers[key] for key in op.kernels[0].held_by if key in launchers]
        launchers.update({kernel.key: op for kernel in op.kernels})
