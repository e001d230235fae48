"""What the original's GPU profile adds to a trace: streams, pinned memory, and the use of TF32."""

import re
from collections import Counter
from collections.abc import Iterator

from etreplay.core.recorded import JITTER_US, KernelKey, leaves
from etreplay.graph.model import Graph, Op, Value, total_bytes
from etreplay.graph.select.descent import tensors
from etreplay.operators import traits
from etreplay.trace.model import Trace

STREAM_ORDER = "stream order"
# CUTLASS names the tensor cores' instruction instead, which in float32 means the same.
_TF32_KERNEL = re.compile(r"tf32|s1688gemm", re.IGNORECASE)


def add_streams(ops: list[Op]) -> None:
    """Give each op its stream, and what orders it against the ops of its own stream and of the others."""
    launching = [op for op in ops if op.kernels]
    usage = Counter(stream for op in launching for stream in {kernel.stream for kernel in op.kernels})
    for op in launching:
        # A library such as cuDNN spreads one call over streams of its own, which fewer ops use.
        op.stream = max((kernel.stream for kernel in op.kernels), key=usage.__getitem__)
    if len({op.compute_stream for op in ops} - {None}) < 2:
        return  # On a single stream the order is that of the list, and would only hide the dataflow.

    latest: dict[int, Op] = {}
    launchers: dict[KernelKey, Op] = {}
    for op in launching:
        if (stream := op.compute_stream) is not None:
            if stream in latest:
                op.after.setdefault(latest[stream], STREAM_ORDER)
            latest[stream] = op
        op.held_by = [launchers[key] for key in op.kernels[0].held_by if key in launchers]
        launchers.update({kernel.key: op for kernel in op.kernels})


def early_streams(trace: Trace, graph: Graph) -> frozenset[int]:
    """The streams that began this step while another was still on the last, as in prefetching."""
    timings = [node.timing for node in (*graph.spans, *(op.node for op in graph.ops)) if node.timing]
    if not (trace.baseline and timings and len(graph.streams) > 1):
        return frozenset()
    busy_until = trace.baseline.events.busy_until(min(timing.start_us for timing in timings))
    early = (op for op in graph.ops if op.kernels and op.kernels[0].start_us < busy_until - JITTER_US)
    return frozenset(op.compute_stream for op in early if op.compute_stream is not None)


def mark_pinned(ops: list[Op]) -> None:
    for op in ops:
        if op.name in traits.PINS_MEMORY or op.name in traits.TRANSFERS or "pin_memory" in op.operator.names:
            for value in _pinned(op):
                value.buffer.pinned = True


def _pinned(op: Op) -> Iterator[Value]:
    """The trace has no such flag. The recorder notes it, a profile names it, and some ops give it away."""
    if op.name == traits.IS_PINNED:
        yield from op.reads if op.results == [True] else ()
    elif op.name in traits.PINS_MEMORY or op.call().get("pin_memory") is True:
        yield from leaves(op.results, Value)
    noted = op.node.attr("pinned") or ()
    copied = {kernel.nbytes for kernel in op.kernels if "Pinned" in kernel.name}
    for value in op.tensors if noted or copied else ():
        is_pinned = value.ref.storage in noted or copied & {total_bytes([value]), None}
        if is_pinned and value.ref.device == "cpu":
            yield value


def used_tf32(trace: Trace) -> bool:
    return trace.baseline is not None and any(
        node.name in traits.MATRIX_PRODUCTS
        and node.timing
        and any(_TF32_KERNEL.search(kernel.name) for kernel in node.timing.kernels)
        and all(ref.dtype == "float32" for ref in tensors(node.inputs))
        for node in trace.nodes
    )
