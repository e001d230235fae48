"""The CUDA streams that the original's ops ran on."""

from collections import Counter

from etreplay.graph.model import COMPUTE, KERNEL, Graph, Op

STREAM_ORDER = "stream order"


def compute_stream(op: Op) -> int | None:
    """A collective's stream is its backend's affair."""
    return op.stream if op.kind in (COMPUTE, KERNEL) else None


def compute_streams(graph: Graph) -> list[int]:
    """The busiest first. Empty if no profile tells."""
    counts = Counter(compute_stream(op) for op in graph.ops)
    return [stream for stream, _ in counts.most_common() if stream is not None]


def add_stream_order(graph: Graph) -> None:
    """On a single stream this order is that of the list, and would only hide the dataflow."""
    if len(compute_streams(graph)) < 2:
        return
    latest: dict[int, Op] = {}
    for op in graph.ops:
        stream = compute_stream(op)
        if stream is not None:
            if stream in latest:
                op.after.setdefault(latest[stream], STREAM_ORDER)
            latest[stream] = op
