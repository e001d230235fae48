"""The phases that no label marks: what runs around an optimizer's step, and inside it."""

from bisect import bisect_left

from etreplay.graph.model import Op
from etreplay.graph.nesting import end_of
from etreplay.graph.steps import OPTIMIZER_LABEL
from etreplay.trace.model import Node, Trace


def correct_phases(trace: Trace, ops: list[Op], labels: list[Node]) -> None:
    """`ops` is in start order."""
    ids = [op.id for op in ops]
    for label in (label for label in labels if label.name.startswith(OPTIMIZER_LABEL)):
        start, end = bisect_left(ids, label.id), bisect_left(ids, end_of(label, trace))
        backward = [at for at in range(start, end) if ops[at].context.phase == "backward"]
        if backward:
            _mark_closure(ops[start : backward[-1]], backward[0] - start)
        else:
            _mark_clipping(ops[:start])


def _mark_closure(ops: list[Op], first_backward: int) -> None:
    """L-BFGS calls its closure many times, and does its own work between those without autograd."""
    for position, op in enumerate(ops):
        if op.context.phase == "optimizer" and (position < first_backward or _under_autograd(op.node)):
            op.context = op.context._replace(phase="forward")


def _under_autograd(node: Node) -> bool:
    while node.parent and (node.parent.schema or (node.parent.parent and node.parent.parent.schema)):
        node = node.parent
    return node.sequence >= 0


def _mark_clipping(before: list[Op]) -> None:
    """What lies between backward and the optimizer's step clips, unscales or checks the gradients."""
    start = len(before)
    while start and before[start - 1].context.phase == "forward":
        start -= 1
    for op in before[start:] if start and before[start - 1].context.phase == "backward" else ():
        op.context = op.context._replace(phase="optimizer")
