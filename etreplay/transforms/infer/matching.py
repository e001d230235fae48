"""Choosing the tensor behind each argument of a call. What matches nothing is an input."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from etreplay.core.dtypes import is_inexact
from etreplay.core.recorded import leaves
from etreplay.operators import traits
from etreplay.operators.resolve import Operator
from etreplay.trace.kineto.arguments import Layout
from etreplay.trace.model import ACCUMULATES_GRADIENT, Node
from etreplay.transforms.infer.backward import BackwardFunction
from etreplay.transforms.infer.inner_calls import dtype_by_kernel, dtypes_by_shape
from etreplay.transforms.infer.optimizer import Updates
from etreplay.transforms.infer.tensors import (
    DONE,
    READ,
    UNREAD,
    Devices,
    Inputs,
    Pool,
    Reinterpreted,
    Storage,
    Tensor,
    Wanted,
)

# These are inputs, unless an op has just made them, as autocast does.
_NOT_SHARED = ("weight", "bias", "running_mean", "running_var", "out")
_WORKER_LAG_US = 1000.0  # gloo's worker wakes the thread that waits before it closes its own label.
_JITTER_US = 1.0


@dataclass(frozen=True)
class Scope:
    """Where the ops under one label, or inside one op, find their arguments."""

    pools: tuple[Pool, ...]  # The nearest first. Results go into all of them.
    function: BackwardFunction | None = None
    updates: Updates | None = None
    in_backward: bool = False
    is_inside_op: bool = False

    def add(self, tensor: Tensor) -> None:
        for pool in self.pools:
            pool.add(tensor)


class Matcher:
    def __init__(self, inputs: Inputs, has_strides: bool) -> None:
        self._inputs, self._has_strides = inputs, has_strides
        self._dtypes: dict[tuple[int, ...], str] = {}  # The dtype last seen with each shape.
        self._normalised: dict[tuple[int, ...], Tensor] = {}  # The latest of each shape.
        self._batch: set[Storage] = set()  # Those of the latest sends and receives in a row.
        self.reinterpreted = Reinterpreted()

    def knows(self, layout: Layout, scope: Scope) -> bool:
        """Whether an op has made such a tensor, and none has read it."""
        return any(pool.find(Wanted(layout, None, 0.0), UNREAD) for pool in scope.pools)

    def match(
        self, node: Node, operator: Operator | None, arguments: list[Any], devices: Devices, scope: Scope
    ) -> list[Any]:
        """`arguments`, with a Tensor for each Layout."""
        is_collective = node.name.startswith(traits.C10D)
        written = (0,) if is_collective else operator.written if operator else ()
        names = operator.names if operator else ()
        if not node.name.startswith(traits.POINT_TO_POINT):
            self._batch = set()
        call = _Call(node, scope, set(), set(self._batch), _touches_at_us(node, operator))
        matched = list(arguments)
        # Python computes arguments from left to right, so the rightmost is the latest.
        others = (at for at in reversed(range(len(arguments))) if at not in written)
        for position in (*(at for at in written if at < len(arguments)), *others):
            if type(argument := arguments[position]) not in (Layout, list):
                continue
            name = names[position] if position < len(names) else ""
            call.takes_gradient = (
                not position and node.name not in traits.NONLINEAR and not _accumulates(node)
            )
            call.is_first = not position
            device = devices.others if position else devices.first
            if device is None and node.name not in traits.TRANSFERS:  # Its tensors are on one device.
                device = next((each.storage.device for each in call.taken if each.shape), None)
            if node.name in traits.TAKES_SEED_FROM_HOST and name in traits.SEED_ARGUMENTS:
                device = "cpu"
            [matched[position]] = self._list(call, [argument], name, position in written, device)
            # torch refuses to write a tensor that overlaps an operand, but a collective may gather in place.
            if position in written and not is_collective:
                call.avoided.update(each.storage for each in leaves([matched[position]], Tensor))
        self._note_reads(call, leaves(matched, Tensor))
        if is_collective:
            for tensor in leaves(matched[:1], Tensor):
                tensor.storage.busy_until_us = _transfer_end_us(node)
                self._batch.update([tensor.storage] if node.name.startswith(traits.POINT_TO_POINT) else ())
        return matched

    def _note_reads(self, call: "_Call", tensors: list[Tensor]) -> None:
        """Put back those that may be read again."""
        node, scope = call.node, call.scope
        if tensors and node.name in traits.NORMALISES and not scope.in_backward:
            self._normalised[tensors[0].shape] = tensors[0]
        for tensor in tensors:
            self._dtypes[tensor.shape] = tensor.dtype
            # An input of few dimensions may be a weight, and another of its shape that of the next layer.
            is_weight = tensor.storage.is_input and 0 < len(tensor.shape) < 3 and is_inexact(tensor.dtype)
            is_weight &= not (scope.is_inside_op or node.name in traits.TAKES_A_PART)
            # A result that has only been reshaped lives on as its view.
            tensor.is_computed_with |= node.name not in traits.REARRANGES
            is_done = tensor.is_read_once or not (tensor.is_computed_with or tensor.storage.is_input)
            for pool in scope.pools[:-1] if is_weight else scope.pools:
                pool.add(tensor, DONE if is_done else READ)

    def _list(
        self, call: "_Call", items: list[Any], name: str, is_written: bool, device: str | None
    ) -> list[Any]:
        if not items or type(items[0]) is int:
            return items
        remaining = Counter(item.shape for item in items if type(item) is Layout)
        matched = list(items)
        for position, item in reversed(list(enumerate(items))):
            if type(item) is list:
                matched[position] = self._list(call, item, name, is_written, device)
            elif type(item) is Layout:
                remaining[item.shape] -= 1
                matched[position] = self._tensor(call, item, name, is_written, device, remaining[item.shape])
        return matched

    def _tensor(
        self, call: "_Call", layout: Layout, name: str, is_written: bool, device: str | None, nth: int
    ) -> Tensor:
        node, scope = call.node, call.scope
        if layout.dtype is None:
            layout = layout._replace(dtype=call.listed_dtype(layout))
        # A GPU's op may take a number from the CPU in a tensor without dimensions.
        place = device if layout.shape or device == "cpu" or is_written or name == "self" else None
        at_us = node.timing.start_us if node.timing else 0.0
        is_sparse = self._has_strides and layout.strides is None and bool(layout.shape)
        wanted = Wanted(layout, place, at_us, call.avoided, call.touched_us, is_written, is_sparse)
        tensor = next(filter(None, self._candidates(call, wanted, name, nth)), None)
        if tensor is None or (name == "out" and tensor.storage.is_compiled):
            # In a list, a tensor without dimensions is a norm or a counter, and not the number seen last.
            dtype = (
                layout.dtype or call.dtype or (layout.shape and self._dtypes.get(layout.shape)) or "float32"
            )
            tensor = self._inputs.new(layout._replace(dtype=dtype), device, is_sparse)
        elif tensor.guessed_strides and layout.strides:
            tensor.strides, tensor.guessed_strides = layout.strides, False
        tensor.storage.device = tensor.storage.device or device
        call.taken.add(tensor)
        call.dtype = tensor.dtype
        for pool in scope.pools:
            pool.remove(tensor)
        return tensor

    def _candidates(self, call: "_Call", wanted: Wanted, name: str, nth: int) -> Iterator[Tensor | None]:
        """The likeliest first."""
        scope, updates, (nearest, *outer) = call.scope, call.scope.updates, call.scope.pools
        is_shared = name != "out" and (name not in _NOT_SHARED or scope.in_backward or scope.is_inside_op)
        if updates:
            yield updates.known(call.node, name, wanted, nth)
            if not wanted.layout.shape and wanted.is_written:
                return  # A counter of steps.
        if scope.function:
            yield from scope.function.candidates(wanted, nearest, call.takes_gradient, call.taken)
        elif scope.in_backward and not scope.is_inside_op:  # Autograd passes on, sums and adds up gradients.
            for state in (UNREAD, READ, DONE):
                yield nearest.find(wanted._replace(is_gradient=True), state)
        yield nearest.find(wanted, UNREAD)
        if updates:
            yield updates.fallback(wanted, nth, call.taken)
        if scope.function:
            yield from (
                each for each in scope.function.gradients if each not in call.taken and wanted.is_for(each)
            )
        if call.node.name in (traits.ADD, traits.ADD_IN_PLACE) and not (scope.in_backward or updates):
            residual = self._normalised.get(wanted.layout.shape)
            yield residual if residual and residual not in call.taken and wanted.fits(residual) else None
        if is_shared:
            yield nearest.find(wanted, READ)
        if scope.function:
            yield scope.function.touched.find(wanted, UNREAD)
        for pool in outer:
            yield pool.find(wanted, UNREAD)
            if is_shared:
                yield pool.find(wanted, READ)
        if is_shared:
            yield from (pool.find(wanted, DONE) for pool in scope.pools)
        if is_shared and not (updates or wanted.is_written):
            yield self.reinterpreted.find(wanted)


@dataclass
class _Call:
    node: Node
    scope: Scope
    taken: set[Tensor]
    avoided: set[Storage]
    touched_us: float
    takes_gradient: bool = False  # In a derivative, the argument that is being matched would be one.
    is_first: bool = False  # The argument that is being matched is the first.
    dtype: str | None = None  # That of the argument matched last.
    _inner_dtypes: dict[tuple[int, ...], str | None] | None = None

    def listed_dtype(self, layout: Layout) -> str | None:
        if self._inner_dtypes is None:
            self._inner_dtypes = dtypes_by_shape(self.node)
        by_kernel = dtype_by_kernel(self.node, self.is_first)
        return self.node.attr("dtype") or by_kernel or self._inner_dtypes.get(layout.shape)


def _accumulates(node: Node) -> bool:
    return (
        node.name == traits.ADD_IN_PLACE
        and node.parent is not None
        and node.parent.name == ACCUMULATES_GRADIENT
    )


def _touches_at_us(node: Node, operator: Operator | None) -> float:
    """An op that took a collective's tensor too early would make the replay wait there, and might hang it."""
    if (
        not node.timing
        or (operator and operator.view and not operator.composite)
        or traits.FUNCTIONAL in node.name
    ):
        return math.inf
    if node.timing.device_us is None:
        return node.timing.start_us
    return min((kernel.start_us for kernel in node.timing.kernels), default=math.inf)


def _transfer_end_us(node: Node) -> float:
    kernels = node.timing.kernels if node.timing else ()
    end_us = max((kernel.start_us + kernel.duration_us for kernel in kernels), default=-math.inf)
    is_on_worker = any(kernel.stream is None for kernel in kernels) and not node.name.startswith(
        traits.POINT_TO_POINT
    )
    return end_us - (_WORKER_LAG_US if is_on_worker else _JITTER_US)
