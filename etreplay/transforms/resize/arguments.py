"""A call's numbers at the new size."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from etreplay.core.recorded import Exact, map_leaves
from etreplay.operators import traits
from etreplay.operators.resolve import Operator
from etreplay.trace.model import PARAM_COMMS
from etreplay.transforms.resize.alignment import AlignedCall, Numbers
from etreplay.transforms.resize.integers import Dimension, Integers, NoFitError, Shapes
from etreplay.transforms.resize.slices import moving_bounds

_SCALAR_TYPES = ("number", "float", "List[number]", "List[float]")
_POWERS = (1, -1, 2, -2, 0.5, -0.5)


def with_new_numbers(
    call: AlignedCall,
    operator: Operator | None,
    inputs: list[Any],
    shapes: list[list[Dimension]],
    integers: Integers,
) -> list[Any]:
    """`inputs` has the call's new tensors, and `shapes` their dimensions. Raises NoFitError."""
    own = shapes if call.node.name in traits.RESHAPES else []

    def size(values: Numbers) -> Any:
        if not all(float(value).is_integer() for value in values):
            return scalar(values)
        return type(values[-1])(integers.value(tuple(map(int, values)), own))

    def scalar(values: Numbers) -> Any:
        return resized_scalar(tuple(values), integers, shapes)

    if bounds := moving_bounds(call, integers):
        return [*inputs[:2], *bounds, *map_leaves(inputs[4:], Numbers, size)]
    if call.node.name in traits.SPLITS_BY_SIZES:
        return [inputs[0], _parts(inputs[1], shapes[0][inputs[2]], integers), *inputs[2:]]
    return [
        map_leaves([argument], Numbers, size if is_size else scalar)[0]
        for argument, is_size in zip(inputs, _are_sizes(call, operator), strict=False)
    ]


def _are_sizes(call: AlignedCall, operator: Operator | None) -> Iterator[bool]:
    """For each argument, whether the work depends on it."""
    types = [parameter.bare_type for parameter in operator.recorded] if operator else []
    for position in range(len(call.inputs)):
        if call.node.name == PARAM_COMMS:  # Its splits follow its name.
            yield str in map(type, call.inputs[:position])
        else:
            is_scalar = position >= len(types) or types[position] in _SCALAR_TYPES
            yield not is_scalar or call.node.name in traits.SHAPED_BY_SCALARS


def _parts(recorded: list[Any], whole: Dimension, integers: Integers) -> list[int]:
    """A split's sizes. Those that follow no rule came from data, as each expert's tokens do."""
    series = [tuple(each) if type(each) is Numbers else (each,) * len(integers.sizes) for each in recorded]
    with suppress(NoFitError):
        if sum(parts := [integers.value(each) for each in series]) == whole[1]:
            return parts
    parts = [integers.share(each, whole) for each in series]
    largest = max(range(len(parts)), key=lambda at: (type(recorded[at]) is Numbers, parts[at]))
    parts[largest] += whole[1] - sum(parts)
    return parts


def resized_scalar(values: tuple[Any, ...], integers: Integers, own: Shapes = ()) -> Any:
    """A scalar at the new size. It keeps its recorded value unless the recordings show a rule."""
    last = values[-1]
    if all(type(value) is int for value in values) and values not in integers.from_data:
        with suppress(NoFitError):
            return integers.value(values, own) or last  # A divisor must not become zero.
    if not all(isinstance(value, float) for value in values):
        return last
    for power in _POWERS:
        factors = [value / size**power for value, size in zip(values, integers.sizes, strict=True)]
        if all(math.isclose(factor, factors[-1]) for factor in factors):
            new = factors[-1] * integers.size**power
            may_be_probability = all(0 <= value <= 1 for value in values)
            return last if may_be_probability and new > 1 else Exact(new)
    return last
