"""A call's numbers at the new size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import gcd
from typing import Any

from etreplay.core.recorded import Exact, layout_text, leaves, map_leaves
from etreplay.operators import traits
from etreplay.operators.resolve import Operator
from etreplay.trace.model import PARAM_COMMS
from etreplay.transforms.resize.alignment import AlignedCall, Numbers, Tensors
from etreplay.transforms.resize.integers import LARGER_TABLE, Dimension, Integers, NoFitError, Shapes, listed
from etreplay.transforms.resize.polynomials import Series, varies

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


def moving_bounds(call: AlignedCall, integers: Integers) -> tuple[int, int] | None:
    """New bounds for a slice whose start differs by step, such as a batch of a dataset."""
    if not _is_slice(call):
        return None
    tensors, dim, starts, ends, _ = call.inputs
    if not (type(starts) is type(ends) is Numbers) or varies(lengths := tensors.dimensions[dim]):
        return None
    if not all(0 <= start <= end <= lengths[0] for start, end in zip(starts, ends, strict=True)):
        return None
    count = integers.value(tuple(end - start for start, end in zip(starts, ends, strict=True)))
    start = starts[-1]
    with suppress(NoFitError):
        start = start if tuple(starts) in integers.from_data else integers.value(tuple(starts))
    start = max(min(start, lengths[0] - count), 0)
    return start, start + count


def check_count(call: AlignedCall, integers: Integers) -> None:
    """At small sizes, `min(n, 10)` keeps all of a dimension and `max(1, n // 8)` the same few."""
    if len(integers.sizes) > 2 or integers.size <= integers.sizes[-1]:
        return
    if _is_slice(call) and call.inputs[2] in (None, 0):
        tensors, dim, _, count, _ = call.inputs
    elif call.node.name == traits.TOPK and len(call.inputs) > 2 and type(call.inputs[0]) is Tensors:
        tensors, count, dim = call.inputs[:3]
    else:
        return
    lengths: Series = tensors.dimensions[dim] if tensors.dimensions else (1,)
    counts = tuple(count) if type(count) is Numbers else (count, count)
    if varies(lengths) and (counts == lengths or (type(count) is int and 0 < count <= lengths[0])):
        raise NoFitError(
            f"keeps {listed(counts)} of {listed(lengths)}, which a limit or a rounding may have set. "
            f"{integers.one_more_size}"
        )


def check_limits(call: AlignedCall, inputs: list[Any]) -> None:
    """Raises NoFitError. `inputs` are those at the new size."""
    if _is_slice(call):
        _check_slice([node.inputs for node in call.nodes], inputs)
    elif (
        call.node.name in traits.PADS
        and _kinds(call) == [Tensors, list]
        and not leaves(call.inputs[1], Numbers)
    ):
        for dim, padding in enumerate(map(sum, zip(inputs[1][::2], inputs[1][1::2], strict=False)), 1):
            _check_padding(call.inputs[0].dimensions[-dim], inputs[0].shape[-dim], padding)


def _is_slice(call: AlignedCall) -> bool:
    return call.node.name == traits.SLICE and len(call.inputs) == 5 and _kinds(call) == [Tensors, int]


def _kinds(call: AlignedCall) -> list[type]:
    """The types of the call's first two arguments, which a trace may have lost."""
    return list(map(type, call.inputs[:2]))


def _check_slice(recorded: Sequence[list[Any]], inputs: list[Any]) -> None:
    """A slice does not fail when it reaches past an end. It only returns less than was asked for."""
    length = _length(inputs)
    for position in (2, 3):
        if type(bound := inputs[position]) is not int:
            continue
        spare = [_length(each) - abs(each[position]) for each in recorded]
        sliced = f"a dimension of {length:,} in {layout_text(inputs[0])}"
        if abs(bound) > length and min(spare) >= 0 and varies(spare):
            is_table = not varies(list(map(_length, recorded)))
            advice = LARGER_TABLE if is_table else "Record at sizes nearer to it"
            raise NoFitError(f"would reach to {bound:,}, past the end of {sliced}. {advice}")
        if abs(bound) < length and max(spare) < 0 and not varies([bound, *(r[position] for r in recorded)]):
            raise NoFitError(
                f"would cut {sliced} at {bound:,}, which is beyond it in all recordings. The program has a "
                "window or a limit: record at sizes above that"
            )


def _length(inputs: list[Any]) -> int:
    return inputs[0].shape[inputs[1]]


def _check_padding(lengths: Series, length: int, padding: int) -> None:
    """Padding to a multiple is the same in all recordings whose sizes round alike."""
    multiple = gcd(*(each + padding for each in lengths))
    if varies(lengths) and 0 <= padding < multiple - 1 and (length + padding) % multiple:
        raise NoFitError(
            f"may pad to a multiple, since it gives one of {multiple} in all recordings, but would give "
            f"{length + padding:,}. Choose a size that gives such a multiple, or record at one that does not"
        )
