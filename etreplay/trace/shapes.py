"""Noticing profiled steps whose tensors had other shapes than the traced step's, as padded batches do."""

from typing import Any

from etreplay.errors import InputError
from etreplay.recorded import TensorRef
from etreplay.results.notice import Notice
from etreplay.trace.align import Pairs
from etreplay.trace.kineto import integer
from etreplay.trace.model import Node
from etreplay.trace.timeline import Call

_TELLING_SHARE = 0.05

_Linked = list[tuple[Node, Call]]


def alike_windows(windows: list[Pairs], label: str) -> tuple[list[Pairs], Notice | None]:
    """Those with the trace's shapes, or else all, and a warning if the difference matters."""
    unlike = [_unlike(pairs) for pairs in windows]
    alike = [pairs for pairs, found in zip(windows, unlike, strict=True) if not found]
    worst, share = max(
        ((found, _share(found, pairs)) for pairs, found in zip(windows, unlike, strict=True)),
        key=lambda pair: pair[1],
    )
    if share < _TELLING_SHARE:
        return windows, None
    node, call = max(worst, key=lambda pair: pair[1].duration_us)
    traced, profiled = next(pair for pair in _shapes(node, call) if pair[0] != pair[1])
    affected = "step time is" if alike else "times, for the step and for those ops, are"
    message = (
        f"{label}: shapes change from step to step, in ops that take {share:.0%} of the time. "
        f"{node.name} was traced with {traced} and profiled with {profiled}. So the original's {affected} "
        "not for quite the work that is replayed. If batches vary in length, pad them and record again."
    )
    return alike or windows, Notice("shapes_vary", message)


def with_other_shapes(pairs: Pairs) -> list[Node]:
    """The ops that this profiled step gave other shapes, and those inside them."""
    nodes = [node for node, _ in _unlike(pairs)]
    for node in nodes:
        nodes += node.children
    return nodes


def _outermost(pairs: Pairs) -> _Linked:
    """The inner ones follow from these, and decoding them all would be slow."""
    return [
        (node, call)
        for node, call in pairs.items()
        if node.schema and not (node.parent and node.parent.schema)
    ]


def _unlike(pairs: Pairs) -> _Linked:
    return [pair for pair in _outermost(pairs) if any(ours != theirs for ours, theirs in _shapes(*pair))]


def _shapes(node: Node, call: Call) -> list[tuple[list[int], Any]]:
    try:
        inputs = node.inputs if call.dims else []
    except InputError:  # Reported if the node is ever replayed.
        return []
    return [
        (list(given.shape), list(map(integer, dims)))
        for given, dims in zip(inputs, call.dims or (), strict=False)
        if type(dims) is list and dims and type(given) is TensorRef
    ]


def _share(found: _Linked, pairs: Pairs) -> float:
    spent_us = sum(call.duration_us for _, call in found)
    return spent_us and spent_us / max(sum(call.duration_us for _, call in _outermost(pairs)), spent_us)
