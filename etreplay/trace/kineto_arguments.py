"""Recovering an op's overload and arguments from what a Kineto profile shows of them.

It shows each tensor's dtype, shape and strides, and each number. It leaves out strings, devices, the dtypes
within lists of tensors, lists of indices, and lists of more than 30 items.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from etreplay.dtypes import DTYPES, dtype_name
from etreplay.recorded import Exact, Parameter
from etreplay.trace import limits

TENSOR, TENSORS, NUMBER, NUMBERS, BLANK = "tensor", "tensors", "number", "numbers", "blank"
_KINDS = {"TensorList": TENSORS, "Scalar": NUMBER, "ScalarList": NUMBERS, "": BLANK}
_KINDS |= dict.fromkeys(("Int", "SymInt", "Double", "Bool", "ComplexDouble"), NUMBER)  # As in 2021.
_WHOLE = ("int", "SymInt", "ScalarType", "Layout", "MemoryFormat", "DeviceIndex")
_TAKES = {bool: ("bool", "SymBool"), int: _WHOLE, Exact: ("float", "SymFloat"), complex: ("complex",)}
_MISFIT = 100


class Shape(NamedTuple):
    dtype: str | None
    sizes: tuple[int, ...]
    strides: tuple[int, ...] | None

    @property
    def numel(self) -> int:
        return prod(self.sizes)


class Shown(NamedTuple):
    """One argument. `value` is None where the profile leaves it out."""

    kind: str
    value: Any = None


class Overload(NamedTuple):
    """What the reader must know of an operator, since a profile has no schemas. The caller asks torch."""

    schema: str
    parameters: tuple[Parameter, ...]
    is_composite: bool
    takes_numbers: bool  # A Python number may stand in its Tensor arguments.
    launches_nothing: bool  # It makes a view or allocates, so having no kernel does not show a CPU op.
    on_host: tuple[str, ...]  # Its parameters whose tensors lie on the CPU even in a GPU op.


@dataclass
class Recovered:
    overload: Overload | None = None
    arguments: list[Any] = field(default_factory=list)  # With a Shape for each tensor.
    missing: list[str] = field(default_factory=list)  # Without these it cannot be called.
    assumed: list[str] = field(default_factory=list)  # These got their defaults.


def shown_arguments(args: dict[str, Any]) -> list[Shown] | None:
    """None if the event was recorded without shapes."""
    types = args.get("Input type")
    if type(types) is not list:
        return None
    columns = [args.get(name) for name in ("Input Dims", "Input Strides", "Concrete Inputs")]
    padded = [(column if type(column) is list else []) + [None] * len(types) for column in columns]
    return [_shown(str(kind), *rest) for kind, *rest in zip(types, *padded, strict=False)]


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
        shapes = [_shape(None, *pair) for pair in zip(sizes, strides, strict=True)]
        return Shown(kind, shapes if shapes and None not in shapes else None)
    if kind is None and (dtype := dtype_name(type_name)) in DTYPES:
        return Shown(TENSOR, _shape(dtype, sizes, strides))
    return Shown(BLANK)


def _number(text: Any) -> Any:
    if type(text) is not str:
        return None
    text = text.strip()
    if text in ("True", "False"):
        return text == "True"
    for kind in (int, Exact, complex):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def _shape(dtype: str | None, sizes: Any, strides: Any) -> Shape | None:
    if not _are_sizes(sizes) or prod(filter(None, sizes)) > limits.TENSOR_ELEMENTS:
        return None
    has_strides = _are_sizes(strides) and len(strides) == len(sizes)
    return Shape(dtype, tuple(sizes), tuple(strides) if has_strides else None)


def _are_sizes(value: Any) -> bool:
    if type(value) is not list or len(value) > limits.TENSOR_DIMENSIONS:
        return False
    return all(type(size) is int and 0 <= size <= limits.TENSOR_ELEMENTS for size in value)


def recover(overloads: list[Overload], shown: list[Shown]) -> Recovered:
    """The overload that the arguments fit best; none if they fit none."""
    best = min(overloads, key=lambda overload: _misfit(overload.parameters, shown))
    if _misfit(best.parameters, shown) >= _MISFIT:
        return Recovered()
    found = Recovered(best)
    # An empty list looks like one that was too long, but an op's lists are of one length.
    are_short = any(argument.kind == TENSORS and argument.value for argument in shown)
    for parameter, argument in zip(best.parameters, shown, strict=False):
        is_empty = are_short and argument == Shown(TENSORS)
        found.arguments.append([] if is_empty else _value(parameter, argument, found))
    return found


def _misfit(parameters: tuple[Parameter, ...], shown: list[Shown]) -> float:
    added_since = parameters[len(shown) :]
    if len(shown) > len(parameters) or not all(parameter.has_default for parameter in added_since):
        return _MISFIT
    return 5 * len(added_since) + sum(map(_argument_misfit, parameters, shown))


def _argument_misfit(parameter: Parameter, argument: Shown) -> float:
    wanted, (kind, value) = parameter.bare_type, argument
    is_tensors = wanted in ("List[Tensor]", "List[Optional[Tensor]]")
    if kind == BLANK:
        if wanted != parameter.type or wanted in ("str", "Device", "List[Optional[Tensor]]"):
            return 0
        # An undefined tensor, or a list in a release that showed none.
        return 2 if wanted == "Tensor" or wanted.startswith("List") else 4
    if kind in (TENSOR, TENSORS):
        return 0 if (wanted == "Tensor" if kind == TENSOR else is_tensors) else _MISFIT
    if kind == NUMBERS:
        if is_tensors or not wanted.startswith("List["):
            return _MISFIT
        wanted, value = wanted[len("List[") : -1], value[0] if value else None
    takes = _TAKES.get(type(value)) or tuple(name for names in _TAKES.values() for name in names)
    return 0 if wanted in takes else 0.5 if wanted in ("number", "Scalar") else _MISFIT


def _value(parameter: Parameter, argument: Shown, found: Recovered) -> Any:
    wanted = parameter.bare_type
    if argument.value is not None or wanted == "Device":
        return argument.value
    is_optional = wanted != parameter.type
    if argument.kind == BLANK and wanted != "str" and (is_optional or wanted == "Tensor"):
        return None
    has_default = parameter.has_default or (is_optional and argument.kind == BLANK)
    (found.assumed if has_default else found.missing).append(parameter.name)
    return parameter.default
