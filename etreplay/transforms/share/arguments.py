"""The arguments and results that a shared copy gives a call."""

import math
import re
from contextlib import suppress
from itertools import permutations
from typing import Any

from etreplay.core.errors import InputError
from etreplay.core.recorded import Exact, Opaque, Packed, TensorRef, leaves, map_leaves
from etreplay.operators import traits
from etreplay.operators.resolve import Operator, Operators
from etreplay.operators.traits import is_custom
from etreplay.trace.model import PARAM_COMMS, Argument, Node
from etreplay.transforms.share.names import Names, device_name, dtype_name

# Parameters of these types hold sizes, dimensions and choices. A Scalar or a Tensor holds data.
_SIZE_TYPE = re.compile(r"\b(int|SymInt|ScalarType|Layout|MemoryFormat|QScheme|DeviceIndex)\b")
_LEAST_WIDE = 64  # Both the elements of a tensor, and the values in its range, for that to be kept.
_OPAQUE_TYPES = ("Generator", "Storage", "Stream", "ComplexDouble")
_PACKED_KINDS = ("linear", "convolution", "embedding", "cell")
# Kernels have cases of their own for these, as `pow` has for its exponent.
_SPECIAL = frozenset(sign * size for size in (0, 0.5, 1, 2, 3, math.inf) for sign in (1, -1))


class Arguments:
    def __init__(self, names: Names) -> None:
        self._names, self._operators = names, Operators()
        self.lost_strings: set[str] = set()  # The operators that may have needed one.
        self.read_back: set[int] = set()  # The integers that the original took from its tensors.

    def fill(self, copy: Node, node: Node) -> None:
        """Give `copy` the arguments of `node`, and mark it if any is a stand-in."""
        with suppress(InputError):  # They are malformed. A replay that needs them will say so.
            inputs, outputs = node.inputs, node.outputs
            if not node.schema:
                keeps_sizes = node.name == PARAM_COMMS
                copy.inputs, copy.outputs = (
                    self._kept(side, node.name, True) if keeps_sizes else _only_tensors(side)
                    for side in (inputs, outputs)
                )
                return
            operator = self._operators[node.schema]
            kinds = [parameter.type for parameter in operator.recorded] + [""] * len(inputs)
            copy.inputs = [
                self._kept(argument, node.name, _is_size(node.name, kind))
                for argument, kind in zip(inputs, kinds, strict=False)
            ]
            scalars = [
                at
                for at, (argument, kind) in enumerate(zip(inputs, kinds, strict=False))
                if type(argument) in (int, float, Exact) and not _is_size(node.name, kind)
            ]
            for at, number in zip(scalars, neutral_numbers([inputs[at] for at in scalars]), strict=True):
                copy.inputs[at] = number
            copy.outputs = self._results(node, operator)
            if node.name in traits.SHAPED_BY_SCALARS:
                _count_from_zero(copy, operator)
            if operator.reads_on_host or _numbers(copy.inputs) != _numbers(inputs):
                copy.attrs["stand_ins"] = True

    def _kept(self, item: Argument, op: str, is_size: bool) -> Argument:
        kind = type(item)
        if kind is list:
            return [self._kept(each, op, is_size) for each in item]
        if kind is TensorRef:
            return _tensor(item)
        if kind in (int, float, Exact):
            return item if is_size else neutral_number(item)
        if kind is str:
            text = self._names.argument(item, op)
            if text != item and is_custom(op) and op != PARAM_COMMS:
                self.lost_strings.add(op)
            return text
        if kind is Packed:
            return item._replace(
                kind=item.kind if item.kind in _PACKED_KINDS else "", dtype=dtype_name(item.dtype)
            )
        if kind is Opaque or kind is complex:
            name = item.type if kind is Opaque else "ComplexDouble"
            return Opaque(name if name in _OPAQUE_TYPES else "Object")
        return item if kind is bool else None

    def _results(self, node: Node, operator: Operator) -> list[Argument]:
        if node.name.startswith(traits.ATEN) and not operator.reads_on_host:
            return map_leaves(self._kept(node.outputs, node.name, True), float, neutral_number)
        around = _outermost_op(node)
        if self._operators[around.schema].reads_on_host:
            self.read_back.update(leaves(node.outputs, int))
        # An op that read the size of its result from a tensor needs that again. Any other takes position 0.
        sizes = {size for ref in leaves(around.outputs, TensorRef) for size in ref.shape}
        other = 0 if sizes else 1
        results = map_leaves(node.outputs, int, lambda each: each if each in sizes else other)
        for kind, value in ((float, 1.0), (Exact, 1.0), (bool, True), (str, "")):
            results = map_leaves(results, kind, lambda _, value=value: value)  # type: ignore[misc]
        return self._kept(results, node.name, True)


def _is_size(op: str, parameter_type: str) -> bool:
    """The floats of an upsampling decide the size of its result."""
    return _SIZE_TYPE.search(parameter_type) is not None or (op.startswith(traits.ATEN) and "upsample" in op)


def _tensor(ref: TensorRef) -> TensorRef:
    is_wide = ref.range and min(ref.numel, ref.range[1] - ref.range[0] + 1) >= _LEAST_WIDE
    return ref._replace(
        device=device_name(ref.device),
        dtype=dtype_name(ref.dtype),
        range=ref.range if is_wide else None,
        data=None,
        number=None if ref.number is None else neutral_number(ref.number),
    )


def _only_tensors(arguments: list[Argument]) -> list[Argument]:
    """A label is never called. Those of backward functions show which gradients they got."""
    return [_tensor(ref) for ref in leaves(arguments, TensorRef)]


def _numbers(arguments: list[Argument]) -> list[object]:
    found = [each for kind in (int, float, Exact) for each in leaves(arguments, kind)]
    return [*map(repr, found), *(ref.number for ref in leaves(arguments, TensorRef))]


def _count_from_zero(copy: Node, operator: Operator) -> None:
    """Make a range count from 0. Its scalars set its length, so they cannot be replaced freely."""
    for result in leaves(copy.outputs, TensorRef):
        values = {"start": 0, "end": result.numel - (copy.name == traits.RANGE), "step": 1}
        for position, (name, given) in enumerate(zip(operator.names, copy.inputs, strict=False)):
            if name in values:
                copy.inputs[position] = Exact(values[name]) if isinstance(given, float) else values[name]


def _outermost_op(node: Node) -> Node:
    found = node
    while node.parent:
        node = node.parent
        found = node if node.schema else found
    return found


def neutral_number(value: complex) -> complex:
    """A float keeps its sign and its magnitude, so that values stay finite and bounds stay in order."""
    if isinstance(value, complex):
        return complex(neutral_number(value.real).real, neutral_number(value.imag).real)
    if value in _SPECIAL or math.isnan(value):
        return value
    if isinstance(value, int):
        return 4 if value > 0 else -4
    fraction, exponent = math.frexp(abs(value))
    return Exact(math.copysign(math.ldexp(0.625 if fraction < 0.75 else 0.875, exponent), value))


def neutral_numbers(values: list[Any]) -> list[Any]:
    """Stand-ins for one call's scalars. They keep their order, since they may be the ends of a range."""
    neutral: list[Any] = list(map(neutral_number, values))
    pairs = permutations(zip(values, neutral, strict=True), 2)
    if all(first < second for (one, first), (other, second) in pairs if one < other):
        return neutral
    sizes = sorted({abs(value) for value in values if math.isfinite(value)})

    def by_rank(value: Any, stand_in: Any) -> Any:
        if value in _SPECIAL or math.isnan(value):
            return value
        rank = sizes.index(abs(value))
        number = math.copysign(4 + rank, value) if abs(value) > 3 else stand_in * (1 + rank / 64)
        return int(number) if isinstance(value, int) else Exact(number)

    return list(map(by_rank, values, neutral))
