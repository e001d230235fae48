"""Rounding what may be data to a power of two: ranges, results of `item`, and integers that are values."""

import math
import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any

from etreplay.core.recorded import Exact, TensorRef, leaves, map_leaves, may_be_offsets
from etreplay.operators import traits
from etreplay.trace.model import Node, is_kernel

SMALL = 8  # Up to this, an integer is taken for a constant of the program.

_NUMBERS = (int, float, Exact)
_INTEGER_TYPE = re.compile("int|char")
_PARAMETER = re.compile(r"(?:\(|, )([A-Za-z][^ ,]*) (\w+)")
_VALUE_NAMES = ("low", "high", "from", "to", "value")  # Of parameters that are no Scalar, and no size either.


def magnitude(number: Any) -> Any:
    """The next power of two towards zero. An index stays valid, and numbers stay in order."""
    if isinstance(number, int):
        return number and (1 if number > 0 else -1) << abs(number).bit_length() - 1
    if not number or not math.isfinite(number):
        return number
    return type(number)(math.copysign(2.0 ** (math.frexp(number)[1] - 1), number))


@lru_cache(maxsize=4096)
def value_positions(schema: str) -> frozenset[int]:
    """The parameters that decide what an op computes, and not how much."""
    is_triangle = schema.partition("(")[0] in traits.TRIANGLES
    return frozenset(
        position
        for position, (kind, name) in enumerate(_PARAMETER.findall(schema.partition(" -> ")[0]))
        if kind.rstrip("?") == "Scalar" or name in _VALUE_NAMES or (is_triangle and name == "diagonal")
    )


def coarsen(nodes: list[Node], has_results: bool) -> Iterator[Node]:
    """Changes the nodes, and gives those with another argument. One with a rounded result is `rounded`."""
    last_use = {
        size: node.id
        for node in nodes
        for ref in leaves([node.inputs, node.outputs], TensorRef)
        for size in (*ref.shape, ref.numel)
    }
    read: set[int] = set()
    for node in nodes:
        if node.name in traits.RETURNS_ITEM:
            node.outputs = [_result(each, node, last_use, read) for each in node.outputs]
        elif (arguments := _arguments(node, read if has_results else None, last_use)) != node.inputs:
            node.inputs = arguments
            yield node
        if any(ref.range for ref in leaves(node.inputs, TensorRef)):
            node.inputs = _with_coarse_ranges(node.inputs)


def _result(value: Any, node: Node, last_use: dict[int, int], read: set[int]) -> Any:
    """A result of `item`, rounded unless a later shape shows it anyway. `read` gets those integers."""
    outer = node
    while outer.parent and outer.parent.schema:
        outer = outer.parent
    if type(value) is int and last_use.get(value, -1) < outer.id:
        read.add(value)
    elif not isinstance(value, float):
        return value
    node.attrs["rounded"] = True
    return magnitude(value)


def _arguments(node: Node, read: set[int] | None, sizes: Container[int]) -> list[Any]:
    """Without `read`, any integer may have come from `item`."""
    plain: list[Any] = [each.number if type(each) is TensorRef else each for each in node.inputs]
    numbers = {
        at: each
        for at, each in enumerate(plain)
        if type(each) in _NUMBERS and abs(each) > SMALL and not each % 1
    }
    if not numbers:
        return node.inputs
    if node.name in traits.SHAPED_BY_SCALARS:
        start, end = [*node.inputs, None][:2]  # Their difference is a size.
        if type(start) is type(end) is int and start > SMALL and (read is None or start in read):
            return [magnitude(start), magnitude(start) + end - start, *node.inputs[2:]]
        return node.inputs
    tensors = leaves([node.inputs, node.outputs], TensorRef)
    on_integers = any(_INTEGER_TYPE.search(ref.dtype) for ref in tensors if ref.number is None)

    def is_data(position: int, number: int) -> bool:
        given, is_compiled = node.inputs[position], is_kernel(node)
        if not (is_compiled or type(given) is TensorRef or position in value_positions(node.schema)):
            return False
        if type(number) is not int and not on_integers:
            return False
        if read is not None and (number in read or is_compiled):  # A kernel's other integers are its grid.
            return number in read
        is_a_size = any(each in sizes for each in (number - 1, number, number + 1))
        # Beside floats an integer is a factor, as in `x / 255`. A negative one is a mark, such as -100.
        return number > 0 and not is_a_size and (read is None or on_integers or node.name in traits.TRIANGLES)

    inputs, data = list(node.inputs), {at: each for at, each in numbers.items() if is_data(at, each)}
    for position, number in data.items():
        below = {
            each for each in data.values() if magnitude(number) <= each < number
        }  # Bounds must stay apart.
        new = magnitude(number) + len(below)
        given = inputs[position]
        inputs[position] = given._replace(number=new) if type(given) is TensorRef else type(given)(new)
    return inputs


def _with_coarse_ranges(inputs: list[Any]) -> list[Any]:
    rows = {ref.shape[0] for ref in leaves(inputs, TensorRef) if ref.shape}

    def coarse(ref: TensorRef) -> TensorRef:
        if ref.range is None:
            return ref
        low, high = ref.range
        are_positions = 0 <= low <= 2 and high - low + 1 in ref.shape
        if are_positions or may_be_offsets(ref.shape, low, high, rows):  # The shapes tell as much.
            return ref
        top = magnitude(high + 1) - 1 if high > 0 else magnitude(high)
        return ref._replace(range=(magnitude(low), max(top, magnitude(low))))

    return map_leaves(inputs, TensorRef, coarse)
