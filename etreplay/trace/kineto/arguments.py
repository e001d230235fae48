"""What a Kineto profile shows of a call's arguments.

It shows each tensor's dtype, shape and strides, and each number. It leaves out strings, devices, the dtypes
within lists of tensors, lists of indices, and lists of more than 30 items.
"""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import orjson

from etreplay.core.dtypes import DTYPES, dtype_name
from etreplay.core.recorded import Exact, shapes_text
from etreplay.trace import limits
from etreplay.trace.kineto.read import integer
from etreplay.trace.model import Node

TENSOR, TENSORS, NUMBER, NUMBERS, BLANK = "tensor", "tensors", "number", "numbers", "blank"
DIMS, CONCRETE_INPUTS = 1, 3  # Positions in packed arguments.
_KINDS = {"TensorList": TENSORS, "Scalar": NUMBER, "ScalarList": NUMBERS, "": BLANK}
_KINDS |= dict.fromkeys(("Int", "SymInt", "Double", "Bool", "ComplexDouble"), NUMBER)  # As in 2021.


class Layout(NamedTuple):
    """A tensor without an identity."""

    dtype: str | None  # None in a list.
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None in old profiles, and for a sparse tensor.


class Shown(NamedTuple):
    """One argument as the profile shows it. `value` is None where the profile leaves it out."""

    kind: str
    value: Any = None


def packed(args: dict[str, Any]) -> bytes:
    """An event's arguments, as a node keeps them. Empty if it was recorded without shapes."""
    types = args.get("Input type")
    if type(types) is not list:
        return b""
    return orjson.dumps(
        (types, args.get("Input Dims"), args.get("Input Strides"), args.get("Concrete Inputs"))
    )


@lru_cache(maxsize=8192)
def column(raw: bytes, position: int) -> list[Any] | None:
    """One of the lists in packed arguments, as the file had it. None if it shows nothing."""
    items = orjson.loads(raw)[position] if raw else None
    return items if type(items) is list and any(items) else None


@lru_cache(maxsize=8192)
def shown_shapes(raw: bytes) -> str:
    """The tensors among packed arguments, as a result's rows give them."""
    given = (
        each for each in (_unpacked(raw) if raw else ()) if each.value and each.kind in (TENSOR, TENSORS)
    )
    layouts = [layout for kind, value in given for layout in (value if kind == TENSORS else [value])]
    return shapes_text([f"{each.dtype or ''}{list(each.shape)}" for each in layouts])


def shown_arguments(node: Node) -> tuple[Shown, ...]:
    return _unpacked(node.raw_inputs) if node.raw_inputs else ()


def shows_numbers(node: Node) -> bool:
    """Releases before 2.1 wrote only types and shapes."""
    return not node.raw_inputs.endswith(b"null]")


def shown_tensors(node: Node) -> list[Layout]:
    return [each.value for each in shown_arguments(node) if each.kind == TENSOR and each.value]


@lru_cache(maxsize=8192)
def _unpacked(raw: bytes) -> tuple[Shown, ...]:
    types, *columns = orjson.loads(raw)
    padded = [(column if type(column) is list else []) + [None] * len(types) for column in columns]
    return tuple(_shown(str(kind), *rest) for kind, *rest in zip(types, *padded, strict=False))


def _shown(type_name: str, sizes: Any, strides: Any, text: Any) -> Shown:
    kind = _KINDS.get(type_name)
    if kind == NUMBER:
        return Shown(kind, _number(text))
    if kind == NUMBERS:
        is_list = type(text) is str and text.startswith("[")
        items = [_number(item) for item in text.strip("[]").split(",") if item.strip()] if is_list else [None]
        return Shown(kind, None if None in items else items)
    if kind == TENSORS:
        sizes = sizes if type(sizes) is list else []
        strides = strides if type(strides) is list and len(strides) == len(sizes) else [None] * len(sizes)
        layouts = [_layout(None, *pair) for pair in zip(sizes, strides, strict=True)]
        return Shown(kind, layouts if layouts and None not in layouts else None)
    if kind is None and (dtype := dtype_name(type_name)) in DTYPES:
        return Shown(TENSOR, _layout(dtype, sizes, strides))
    return Shown(TENSOR if kind is None and _sizes(sizes) else BLANK)  # A tensor of an unknown dtype.


def _number(text: Any) -> Any:
    text = str(text).strip()
    if text in ("True", "False"):
        return text == "True"
    for kind in (int, Exact, complex):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def _layout(dtype: str | None, sizes: Any, strides: Any) -> Layout | None:
    shape, steps = _sizes(sizes), _sizes(strides)
    if shape is None or prod(filter(None, shape)) > limits.TENSOR_ELEMENTS:
        return None
    return Layout(dtype, shape, steps if steps is not None and len(steps) == len(shape) else None)


def _sizes(value: Any) -> tuple[int, ...] | None:
    if type(value) is not list or len(value) > limits.TENSOR_DIMENSIONS:
        return None
    sizes = tuple(
        size for size in map(integer, value) if size is not None and 0 <= size <= limits.TENSOR_ELEMENTS
    )
    return sizes if len(sizes) == len(value) else None
