"""What backward works with: gradients, saved tensors, a checkpoint's recomputation and DDP's buckets."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

from etreplay.core.recorded import leaves
from etreplay.operators import traits
from etreplay.torch_private.dispatcher import saved_by_autograd
from etreplay.trace.kineto.arguments import Layout
from etreplay.trace.model import EVALUATE_LABEL, Node, inner_ops
from etreplay.transforms.infer.overloads import Recovered
from etreplay.transforms.infer.tensors import Pool, Tensor, Wanted

_RESULT = re.compile(r"result(\d?)")
_MOST_TRIES = 64  # Of places at which a recomputation may have started.
_FILLS_BUCKET = ("torch::distributed::reducer::mul_out", "torch::distributed::reducer::copy_")


@dataclass(frozen=True)
class BackwardFunction:
    gradients: list[Tensor]
    saved: list[Tensor]
    touched: Pool  # All that its forward op took and made, in case `saved` lacks some.

    def candidates(
        self, wanted: Wanted, pool: Pool, takes_gradient: bool, taken: set[Tensor]
    ) -> Iterator[Tensor]:
        """Derivatives take a gradient first and saved tensors after it, each time that they start anew."""
        if takes_gradient:
            starts_anew = not taken.isdisjoint(self.saved)
            unread = (each for each in self.gradients if starts_anew or pool.is_unread(each))
            yield from (each for each in unread if each not in taken and wanted.is_for(each))
        yield from (each for each in reversed(self.saved) if pool.is_unread(each) and wanted.is_for(each))


def saved_tensors(function: str, named: dict[str, Any], results: list[Any]) -> list[Tensor]:
    """Those of a forward op's arguments and results that autograd saves."""
    names = saved_by_autograd(function)
    saved = [value for name, value in named.items() if name in names]
    numbered = [_RESULT.fullmatch(name) for name in names - named.keys()]
    positions = {int(match[1] or 0) for match in numbered if match}
    has_other_names = None in numbered
    return leaves(
        saved + [each for at, each in enumerate(results) if has_other_names or at in positions], Tensor
    )


def size_saved_state(backward: Recovered, forward_results: list[Any]) -> None:
    """Give a forward op's opaque state the size that its backward op shows."""
    if backward.operator is None or backward.operator.name not in traits.READS_SAVED_STATE:
        return
    named = dict(zip(backward.operator.names, backward.arguments, strict=False))
    for name, position in traits.READS_SAVED_STATE[backward.operator.name][1].items():
        layout, made = named.get(name), forward_results[position : position + 1]
        if type(layout) is Layout and layout.dtype and made and type(state := made[0]) is Tensor:
            state.dtype, state.shape, state.strides = layout.dtype, layout.shape, layout.strides
            state.storage.nbytes = state.extent_bytes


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
    return all(inner.name == traits.DETACH for inner in inner_ops(again))


def _own_ops(function: Node) -> list[Node]:
    """Without those of a backward pass inside it, which a reentrant checkpoint runs."""
    found, pending = [], function.children[::-1]
    while pending:
        node = pending.pop()
        if node.schema and node.name != traits.DETACH:
            found.append(node)
        elif not (node.schema or node.name.startswith(EVALUATE_LABEL)):
            pending += node.children[::-1]
    return found


def _are_alike(one: Node, other: Node) -> bool:
    return one.name == other.name and one.raw_inputs == other.raw_inputs


def fills_bucket(node: Node) -> bool:
    return node.parent is not None and node.parent.name in _FILLS_BUCKET


class Buckets:
    def __init__(self) -> None:
        self._views: list[Tensor] = []

    def visit(self, node: Node, arguments: list[Any]) -> None:
        """Once a bucket is reduced, the inputs that were written since the last one become its views."""
        tensors = leaves(arguments, Tensor)
        if tensors and fills_bucket(node):
            self._views.append(tensors[0] if node.name == traits.COPY_IN_PLACE else tensors[-1])
        elif tensors and node.name == traits.ALL_REDUCE:
            bucket, views, offset = tensors[0], self._views, 0
            self._views = []
            are_alike = all(each.storage.is_input and each.dtype == bucket.dtype for each in (bucket, *views))
            if are_alike and sum(prod(each.shape) for each in views) == prod(bucket.shape):
                for view in views:
                    view.storage, view.offset = bucket.storage, offset
                    offset += prod(view.shape)
