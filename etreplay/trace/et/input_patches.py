"""Completing a node's inputs with what the trace rounded or left out: exact floats, ranges and contents."""

import math
import re
from functools import partial
from typing import Any

import orjson

from etreplay.core.recorded import Exact, Opaque, Packed, TensorRef, leaves
from etreplay.trace.et.arguments import slots
from etreplay.trace.et.resources import Resources
from etreplay.trace.model import Argument, Node

_TENSOR_TYPE = re.compile(rb"Tensor\((nullptr)?")
_ROUNDING = 5.1e-7
_DUMPED_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "bool")


def set_concrete_inputs(texts: list[Any], inputs: list[Argument]) -> None:
    """Restore exact floats from Kineto's "Concrete Inputs", which print each scalar in full."""
    for position, (text, recorded) in enumerate(zip(texts, inputs, strict=False)):
        if type(recorded) is float:
            inputs[position] = _exact(recorded, text)
        elif type(recorded) is list and recorded and type(recorded[0]) is float:
            inputs[position] = _exact(recorded, str(text).strip("[]").split(","))


def set_scalars(scalars: dict[int, Any], inputs: list[Argument]) -> None:
    for position, value in scalars.items():
        if position < len(inputs):
            inputs[position] = _exact(inputs[position], value)


def _exact(recorded: Argument, value: Any) -> Argument:
    """`value`, if it is what `recorded` was rounded from."""
    if type(recorded) is list and type(value) is list and len(recorded) == len(value):
        return list(map(_exact, recorded, value))
    if type(recorded) is not float:
        return recorded
    try:
        number = float(value)
    except (TypeError, ValueError):
        return recorded
    return Exact(number) if math.isclose(number, recorded, rel_tol=1e-12, abs_tol=_ROUNDING) else recorded


def set_numbers(numbers: dict[int, Any], inputs: list[Argument]) -> None:
    for position, value in numbers.items():
        if position < len(inputs) and type(tensor := inputs[position]) is TensorRef and not tensor.shape:
            inputs[position] = tensor._replace(number=_number(value))


def _number(value: Any) -> bool | int | float | complex | None:
    try:
        if type(value) is list:
            return complex(*map(float, value))
        return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return None


def set_packed(weights: dict[int, Any], inputs: list[Argument]) -> None:
    for position, given in weights.items():
        known = [each for each in (given if type(given) is list else [given]) if type(each) is Packed]
        if known and len(known) == len(leaves(inputs[position : position + 1], Opaque)):
            inputs[position] = known if type(inputs[position]) is list else known[0]


def set_ranges(node: Node, inputs: list[Argument]) -> None:
    ranges = node.attr("tensor_range")
    try:
        ranges = orjson.loads(ranges) if isinstance(ranges, str) else ranges
    except orjson.JSONDecodeError:
        return
    if type(ranges) is not dict:
        return
    for index, (holder, position) in _tensor_slots(node, inputs).items():
        bounds = ranges.get(str(index), ())
        is_pair = type(bounds) is list and [type(bound) for bound in bounds] == [int, int]
        if is_pair and bounds[0] <= bounds[1]:
            holder[position] = holder[position]._replace(range=tuple(bounds))


def set_data(
    node: Node, resources: Resources, names: dict[int, str], from_observer: bool, inputs: list[Argument]
) -> None:
    """Attach saved contents. `from_observer` marks files that ignore strides and misapply offsets."""
    for index, (holder, position) in _tensor_slots(node, inputs).items():
        tensor, name = holder[position], names.get(index)
        if name is None or resources.size(name) != tensor.numel * tensor.itemsize:
            continue
        if not from_observer or _dump_is_correct(tensor, resources.read(name) or b""):
            holder[position] = tensor._replace(data=partial(resources.content, name))


def _dump_is_correct(tensor: TensorRef, content: bytes) -> bool:
    if tensor.offset or tensor.dtype not in _DUMPED_DTYPES or not _is_contiguous(tensor):
        return False
    import numpy

    if not content or len(content) != tensor.numel * numpy.dtype(tensor.dtype).itemsize:
        return False
    values = numpy.frombuffer(content, tensor.dtype)
    return tensor.range is None or (int(values.min()), int(values.max())) == tensor.range


def _is_contiguous(tensor: TensorRef) -> bool:
    if tensor.strides is None:
        return False
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _tensor_slots(node: Node, inputs: list[Argument]) -> dict[int, tuple[list[Argument], int]]:
    """The place of each tensor input, by the observer's index, which counts undefined tensors too."""
    kinds = _TENSOR_TYPE.findall(node.raw_inputs.rpartition(b'types": ')[2])
    indices = [index for index, undefined in enumerate(kinds) if not undefined]
    places = [(holder, position) for holder, position in slots(inputs) if type(holder[position]) is TensorRef]
    return dict(zip(indices, places, strict=False))
