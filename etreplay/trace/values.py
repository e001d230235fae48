"""Converters from a recorded value to an argument, built from its type string, shape and strides."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from etreplay.dtypes import dtype_name
from etreplay.recorded import Exact, Opaque, TensorRef
from etreplay.text import excerpt
from etreplay.trace import limits
from etreplay.trace.model import Argument
from etreplay.trace.repair import mend_string

Converter = Callable[[Any], Argument]
# A name such as "Int" or "Tensor(float)", or the element types of a list or tuple.
ParsedType = str | tuple[Any, ...]

_INT64_MAX = (1 << 63) - 1
_LIST = re.compile(r"(?:\w*List|Tuple)\[(.*)\]", re.DOTALL)
_PUNCTUATION = re.compile(r"[][(),<>]")
_NON_FINITE = {"inf", "-inf", "nan", "-nan", "infinity", "-infinity", "nan(ind)", "-nan(ind)"}
_MAX_ITEMSIZE = 64
_new_tuple: Callable[..., Any] = tuple.__new__  # Half the cost of the named tuple's own constructor.


class Malformed(Exception):
    """The text says what is wrong; the decoder adds the file and the node."""


def converters(types: Any, shapes: Any, strides: Any) -> list[Converter]:
    """One converter for each argument."""
    if type(types) is not list or any(type(text) is not str for text in types):
        raise Malformed("its types are not a list of strings")
    return _converters(tuple(map(_parse_type, types)), shapes, strides)


@lru_cache(maxsize=4096)
def _parse_type(text: str, depth: int = 0) -> ParsedType:
    listed = _LIST.fullmatch(text)
    if not listed:
        return text
    if depth >= limits.ARGUMENT_DEPTH:
        raise Malformed(f"its lists nest deeper than the limit of {limits.ARGUMENT_DEPTH}")
    return tuple(_parse_type(part.strip(), depth + 1) for part in _split_outermost(listed[1]) if part)


def _split_outermost(text: str) -> list[str]:
    parts, start, depth = [], 0, 0
    for mark in _PUNCTUATION.finditer(text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[(<" else -1
        elif depth == 0:
            parts.append(text[start : mark.start()])
            start = mark.end()
    return [*parts, text[start:]]


def _converters(types: tuple[ParsedType, ...], shapes: Any, strides: Any) -> list[Converter]:
    if type(shapes) is not list or len(shapes) != len(types):
        raise Malformed(f"it has {len(types)} types but the shapes {excerpt(shapes)}")
    if strides is None:
        strides = []
    if type(strides) is not list:
        raise Malformed(f"its strides are {excerpt(strides)}")
    # A Triton launch's trailing arguments have no strides.
    strides = strides + [None] * (len(types) - len(strides))
    return list(map(_converter, types, shapes, strides))


def _converter(kind: ParsedType, shape: Any, strides: Any) -> Converter:
    if isinstance(kind, tuple):
        if shape == [] and not any(isinstance(each, tuple) or each.startswith("Tensor") for each in kind):
            shape = [[]] * len(kind)
        return _list_converter(_converters(kind, shape, strides))
    if kind.startswith("Tensor("):
        spelling = kind[len("Tensor(") : -1]
        return _none if spelling.startswith("nullptr") else _tensor_converter(spelling, shape, strides)
    return _SCALARS.get(kind) or (lambda value: Opaque(kind))


def _list_converter(elements: list[Converter]) -> Converter:
    size = len(elements)
    only_ints = all(element is _int for element in elements)

    def convert(value: Any) -> Argument:
        if type(value) is not list or len(value) != size:
            raise Malformed(f"{excerpt(value)} stands where a list of {size} belongs")
        if only_ints:
            for item in value:
                if type(item) is not int or item > _INT64_MAX:
                    break
            else:
                return value
        return [element(item) for element, item in zip(elements, value, strict=True)]

    return convert


def _sizes(value: Any) -> tuple[int, ...] | None:
    if type(value) is not list or len(value) > limits.TENSOR_DIMENSIONS:
        return None
    sizes = _without_points(value)
    return tuple(sizes) if all(type(size) is int and 0 <= size <= _INT64_MAX for size in sizes) else None


def _without_points(numbers: list[Any]) -> list[Any]:
    """Some JSON writers spell 4 as 4.0."""
    return [int(number) if type(number) is float and number.is_integer() else number for number in numbers]


def _tensor_converter(spelling: str, recorded_shape: Any, recorded_strides: Any) -> Converter:
    dtype, shape, strides = dtype_name(spelling), _sizes(recorded_shape), _sizes(recorded_strides)
    if shape is None:
        raise Malformed(f"{excerpt(recorded_shape)} is no shape of up to {limits.TENSOR_DIMENSIONS} sizes")
    elements = math.prod(shape)
    if math.prod(size for size in shape if size) > limits.TENSOR_ELEMENTS:
        raise Malformed(f"the shape {list(shape)} is past the limit of {limits.TENSOR_ELEMENTS:,} elements")
    if strides is not None and len(strides) != len(shape):
        strides = None
    bad_strides = strides is None and recorded_strides not in (None, [])
    span = sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) if strides else 0
    max_offset = limits.TENSOR_ELEMENTS - (span if elements else 0)
    devices: dict[str, str] = {}

    def convert(value: Any) -> Argument:
        if type(value) is not list or not 5 <= len(value) <= 6:
            raise Malformed(f"{excerpt(value)} stands where a tensor belongs")
        if len(value) == 5:  # Schema 1.0.0 kept no device.
            value.append("cpu")
        id, storage, offset, numel, itemsize, device = (
            value if type(value[0]) is int else _without_points(value)
        )
        if not (
            type(id) is type(storage) is type(offset) is type(numel) is type(itemsize) is int
            and type(device) is str
            and 0 <= itemsize <= _MAX_ITEMSIZE
            and offset >= 0
        ):
            raise Malformed(f"{excerpt(value)} stands where a tensor belongs")
        if storage:
            if numel != elements:
                raise Malformed(f"a tensor of shape {list(shape)} claims {numel} elements")
            if bad_strides:
                raise Malformed(f"a tensor of shape {list(shape)} has strides {excerpt(recorded_strides)}")
            if offset > max_offset:
                raise Malformed(f"a tensor reaches past the limit of {limits.TENSOR_ELEMENTS:,} elements")
        device = devices.setdefault(device, device)  # One string, not one for each tensor.
        return _new_tuple(
            TensorRef, (id, storage, offset, numel, itemsize, device, dtype, shape, strides, None, None, None)
        )

    return convert


def _none(value: Any) -> None:
    return None


def _int(value: Any) -> int:
    if type(value) is int and value <= _INT64_MAX:
        return value
    # Tools that hold every number as a double round the "open end" of a slice up.
    if type(value) in (int, float) and abs(value) <= 2.0**63 * (1 + 1e-15) and value == int(value):
        return max(-_INT64_MAX - 1, min(int(value), _INT64_MAX))
    raise Malformed(f"{excerpt(value)} stands where a 64-bit integer belongs")


def _float(value: Any) -> float:
    if type(value) is float:
        # More than six decimals: a writer other than the observer kept the whole number.
        return value if round(value, 6) == value else Exact(value)
    if type(value) is int:
        return float(value)
    if type(value) is str and value.lower() in _NON_FINITE:
        return float(value.removesuffix("(ind)"))
    raise Malformed(f"{excerpt(value)} stands where a float belongs")


def _bool(value: Any) -> bool:
    if value in (False, True):
        return bool(value)
    raise Malformed(f"{excerpt(value)} stands where a boolean belongs")


def _string(value: Any) -> str:
    if type(value) is str:
        return mend_string(value)
    raise Malformed(f"{excerpt(value)} stands where a string belongs")


_SCALARS: dict[str, Converter] = {
    "None": _none,
    "Int": _int,
    "Double": _float,
    "Bool": _bool,
    "String": _string,
    "Device": _string,
}
