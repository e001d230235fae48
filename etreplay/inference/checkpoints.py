"""Finding the ops that an activation checkpoint runs again during backward, and those that they repeat."""

from etreplay.torch_private.dispatcher import saved_by_autograd
from etreplay.trace.model import EVALUATE_LABEL, Node, inner_ops

_MOST_TRIES = 64  # Of places at which a recomputation may have started.
DETACH = "aten::detach"  # A checkpoint's hooks call it on what they save and restore.


def recomputed_ops(function: Node, forward: list[Node]) -> dict[Node, Node]:
    """For each op that this backward function recomputed, the original. Removes those from `forward`."""
    ops = _own_ops(function)
    # Only ops that run with autograd on have a sequence number.
    numbered = [at for at, op in enumerate(ops) if op.sequence >= 0]
    if not numbered:
        return {}
    again = ops[numbered[0] : numbered[-1] + 1]
    starts = (at for at in range(len(forward) - len(again), -1, -1) if _are_alike(forward[at], again[0]))
    for start, _ in zip(starts, range(_MOST_TRIES), strict=False):
        originals = forward[start : start + len(again)]
        if all(map(_are_alike, originals, again)):
            del forward[start:]
            return dict(zip(again, originals, strict=True))
    return {}


def never_ran(function: Node, again: Node, original: Node, parameters: list[str]) -> bool:
    """Whether `again`, the last op of a recomputation, raised the error that ends one.

    That happens once the op has saved all that `function` needs. If that is only its inputs, it has not run.
    """
    if function.sequence != original.sequence or saved_by_autograd(function.name) - {"self", *parameters}:
        return False
    if again.timing and again.timing.kernels:
        return False
    return all(inner.name == DETACH for inner in inner_ops(again))


def _own_ops(function: Node) -> list[Node]:
    """Without those of a backward pass inside it, which a reentrant checkpoint runs."""
    found, pending = [], function.children[::-1]
    while pending:
        node = pending.pop()
        if node.schema and node.name != DETACH:
            found.append(node)
        elif not (node.schema or node.name.startswith(EVALUATE_LABEL)):
            pending += node.children[::-1]
    return found


def _are_alike(one: Node, other: Node) -> bool:
    return one.name == other.name and one.raw_inputs == other.raw_inputs
