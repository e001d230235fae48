"""A node's arguments as the observer writes them. They are decoded on first use, from the reader's bytes."""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from etreplay.core.dtypes import cpp_spelling, dtype_name
from etreplay.core.errors import InputError
from etreplay.core.recorded import Exact, Opaque, Packed, TensorRef
from etreplay.core.text import excerpt
from etreplay.trace import limits
from etreplay.trace.model import Argument, Decoder, Node
from etreplay.trace.parsing.parsed import Damage
from etreplay.trace.parsing.scanner import mend_string, parse_repaired

_SHAPES_KEY = b'shapes": '
_CACHED_SIGNATURES = 50_000

Converter = Callable[[Any], Argument]
# A name such as "Int" or "Tensor(float)", or the element types of a list or tuple.
ParsedType = str | tuple[Any, ...]

_INT64_MAX = (1 << 63) - 1
_LIST = re.compile(r"(?:\w*List|Tuple)\[(.*)\]", re.DOTALL)
_PUNCTUATION = re.compile(r"[][(),<>]")
_NON_FINITE = {"inf", "-inf", "nan", "-nan", "infinity", "-infinity", "nan(ind)", "-nan(ind)"}
_MAX_ITEMSIZE = 64
_new_tuple: Callable[..., Any] = tuple.__new__  # Half the cost of the named tuple's own constructor.


def pack(values: Any, shapes: Any, types: Any, strides: Any = None) -> bytes:
    """Encode arguments that are already parsed into the bytes that `JsonDecoder` takes."""
    try:
        raw = b'%b, "shapes": %b, "types": %b' % (
            orjson.dumps(values),
            orjson.dumps(shapes),
            orjson.dumps(types),
        )
        return raw if strides is None else b'%b, "strides": %b' % (raw, orjson.dumps(strides))
    except orjson.JSONEncodeError:  # Too deep or too large. It is an error only if the node is decoded.
        return b"?"


def signature_of(raw: bytes) -> bytes:
    """The shapes, types and strides of undecoded arguments."""
    return raw.rpartition(_SHAPES_KEY)[2]


def slots(arguments: list[Argument]) -> Iterator[tuple[list[Argument], int]]:
    """The containing list and the index of each argument that is not itself a list."""
    for position, argument in enumerate(arguments):
        if type(argument) is list:
            yield from slots(argument)
        else:
            yield arguments, position


class JsonDecoder:
    def __init__(self, damage: Damage) -> None:
        self.damage = damage
        self._converters: dict[bytes, list[Converter]] = {}

    def decode(self, node: Node, raw: bytes) -> list[Argument]:
        head, _, signature = raw.rpartition(_SHAPES_KEY)
        try:
            plan = self._converters.get(signature)
            if plan is None:
                plan = self._parse_signature(node, signature)
            text = head[: head.rfind(b",")]
            try:
                values = orjson.loads(text)
            except orjson.JSONDecodeError:
                values = self._repair(text)
            if type(values) is not list or (len(values) != len(plan) and node.parent_id):
                raise Malformed(f"it has {len(plan)} types but the values {excerpt(values)}")
            return [convert(value) for convert, value in zip(plan, values)]  # noqa: B905
        except Malformed as fault:
            raise InputError(
                f"{self.damage.label}: node {node.id} ({excerpt(node.name)}) has malformed arguments: "
                f"{fault}. Record the trace again, or go back to an unedited copy."
            ) from None

    def _parse_signature(self, node: Node, signature: bytes) -> list[Converter]:
        text = b'{"shapes": %b}' % signature.replace(b'"input_', b'"').replace(b'"output_', b'"')
        try:
            fields = orjson.loads(text)
        except orjson.JSONDecodeError:
            fields = self._repair(text)
        shapes, types = fields["shapes"], fields.get("types")
        if not node.parent_id and type(shapes) is type(types) is list and len(shapes) != len(types):
            whole = min(len(shapes), len(types))  # The observer gave up half-way through an argument.
            return _signature_converters(types[:whole], shapes[:whole], fields.get("strides"))
        if len(self._converters) >= _CACHED_SIGNATURES:
            self._converters.clear()
        plan = self._converters[signature] = _signature_converters(types, shapes, fields.get("strides"))
        return plan

    def _repair(self, text: bytes) -> Any:
        repaired = parse_repaired(text)
        if repaired is None or repaired.rest.strip():
            raise Malformed("they are not JSON, or nest too deeply")
        for fault in repaired.faults:
            self.damage.note("repaired", fault)
        return repaired.value


def decode_shifted(decode: Decoder, shift: int, node: Node, raw: bytes) -> list[Argument]:
    """Decode with tensor and storage ids offset, so that several traces in one file share none."""
    arguments = decode(node, raw)
    for holder, position in slots(arguments):
        tensor = holder[position]
        if type(tensor) is TensorRef:
            storage = tensor.storage and tensor.storage + shift
            holder[position] = tensor._replace(id=tensor.id + shift, storage=storage)
    return arguments


class Malformed(Exception):
    """An argument does not fit its type. The decoder adds the file and the node to the message."""


def _signature_converters(types: Any, shapes: Any, strides: Any) -> list[Converter]:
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
    sizes = _floats_to_ints(value)
    return tuple(sizes) if all(type(size) is int and 0 <= size <= _INT64_MAX for size in sizes) else None


def _floats_to_ints(numbers: list[Any]) -> list[Any]:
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
            value if type(value[0]) is int else _floats_to_ints(value)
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
    # Tools that hold every number as a double round INT64_MAX, the end of an open slice, up to 2**63.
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


class Encoded(NamedTuple):
    values: Any
    shapes: Any
    types: Any
    strides: Any


def encode(arguments: list[Argument]) -> Encoded:
    items = list(map(_encode_one, arguments))
    return Encoded(*([item[column] for item in items] for column in range(len(Encoded._fields))))


def _encode_one(item: Argument) -> Encoded:
    if type(item) is list:
        inner = encode(item)
        return inner._replace(types=f"GenericList[{','.join(inner.types)}]")
    if type(item) is TensorRef:
        values = [item.id, item.storage, item.offset, item.numel, item.itemsize, item.device]
        return Encoded(
            values, list(item.shape), f"Tensor({cpp_spelling(item.dtype)})", list(item.strides or ())
        )
    value, kind = _scalar(item)
    return Encoded(value, [], kind, [])


def _scalar(item: Argument) -> tuple[Any, str]:
    if isinstance(item, float):
        return float(item) if math.isfinite(item) else str(float(item)), "Double"
    if type(item) in (bool, int, str):
        return item, {bool: "Bool", int: "Int", str: "String"}[type(item)]
    if item is None:
        return "<None>", "None"
    kind = item.type if type(item) is Opaque else "Object" if type(item) is Packed else "ComplexDouble"
    return f"<{kind}>", kind
