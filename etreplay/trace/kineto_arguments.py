"""Recovering an op's overload and arguments from what a Kineto profile shows of them.

A profile shows each tensor's dtype, shape and strides, and each number. It leaves out strings, devices, the
dtypes within lists of tensors, lists of indices, and lists of more than 30 items. Some of that can be worked
out from the calls and kernels inside the op.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from etreplay.dtypes import DTYPES, dtype_name
from etreplay.recorded import Exact, Parameter
from etreplay.trace import limits
from etreplay.trace.model import Node, walk

TENSOR, TENSORS, NUMBER, NUMBERS, BLANK = "tensor", "tensors", "number", "numbers", "blank"
_KINDS = {"TensorList": TENSORS, "Scalar": NUMBER, "ScalarList": NUMBERS, "": BLANK}
_KINDS |= dict.fromkeys(("Int", "SymInt", "Double", "Bool", "ComplexDouble"), NUMBER)  # As in 2021.
_INT_TYPES = ("int", "SymInt", "ScalarType", "Layout", "MemoryFormat", "DeviceIndex")
_SCHEMA_TYPES = {
    bool: ("bool", "SymBool"),
    int: _INT_TYPES,
    Exact: ("float", "SymFloat"),
    complex: ("complex",),
}
_NUMBER_TYPES = {name for names in _SCHEMA_TYPES.values() for name in names}
_NO_MATCH = 100
GPU = "cuda:0"
_CONVERSIONS = ("aten::to", "aten::_to_copy")


class Shape(NamedTuple):
    dtype: str | None
    sizes: tuple[int, ...]
    strides: tuple[int, ...] | None


class Shown(NamedTuple):
    """One argument as the profile shows it. `value` is None where the profile leaves it out."""

    kind: str
    value: Any = None


_ShownByNode = Mapping[int, list[Shown] | None]  # By node id.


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
    """An event's arguments, or None if it was recorded without shapes."""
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
    best = min(overloads, key=lambda overload: _mismatch(overload.parameters, shown))
    if _mismatch(best.parameters, shown) >= _NO_MATCH:
        return Recovered()
    found = Recovered(best)
    # An empty list looks like one too long to show. An op's lists are equally long, so one shown list tells.
    has_shown_list = any(argument.kind == TENSORS and argument.value for argument in shown)
    for parameter, argument in zip(best.parameters, shown, strict=False):
        is_empty = has_shown_list and argument == Shown(TENSORS)
        found.arguments.append([] if is_empty else _value(parameter, argument, found))
    return found


def _mismatch(parameters: tuple[Parameter, ...], shown: list[Shown]) -> float:
    """A penalty for how badly the arguments fit the parameters: 0 is exact, `_NO_MATCH` impossible."""
    added_since = parameters[len(shown) :]
    if len(shown) > len(parameters) or not all(parameter.has_default for parameter in added_since):
        return _NO_MATCH
    return 5 * len(added_since) + sum(map(_argument_mismatch, parameters, shown))


def _argument_mismatch(parameter: Parameter, argument: Shown) -> float:
    wanted, (kind, value) = parameter.bare_type, argument
    is_tensors = wanted in ("List[Tensor]", "List[Optional[Tensor]]")
    if kind == BLANK:
        if wanted != parameter.type or wanted in ("str", "Device", "List[Optional[Tensor]]"):
            return 0
        # An undefined tensor, or a list in a release that showed none.
        return 2 if wanted == "Tensor" or wanted.startswith("List") else 4
    if kind == TENSOR:
        return 0 if wanted == "Tensor" else _NO_MATCH
    if kind == TENSORS:
        return 0 if is_tensors else _NO_MATCH
    if kind == NUMBERS:
        if is_tensors or not wanted.startswith("List["):
            return _NO_MATCH
        wanted, value = wanted[len("List[") : -1], value[0] if value else None
    if wanted in _SCHEMA_TYPES.get(type(value), _NUMBER_TYPES):
        return 0
    return 0.5 if wanted in ("number", "Scalar") else _NO_MATCH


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


def tensors_of(shown: list[Shown] | None) -> list[Shape]:
    return [argument.value for argument in shown or () if argument.kind == TENSOR and argument.value]


def index_list(node: Node, arguments: _ShownByNode) -> list[Shape | None] | None:
    """The indices of advanced indexing, from its inner calls, which reshape each and zero its strides."""
    while len(node.children) == 1 and "index" in node.children[0].name:
        node = node.children[0]
    calls: dict[str, list[list[Shown]]] = {}
    for child in node.children:
        if tensors_of(shown := arguments[child.id]):
            calls.setdefault(child.name, []).append(shown or [])
    indices = [shown[0].value for shown in calls.get("aten::reshape", ())]
    restrided = [shown for shown in calls.get("aten::as_strided", ()) if _numbers(shown, 2)]
    if not indices or not restrided or any(index.dtype not in ("int32", "int64") for index in indices):
        return None
    sizes, strides, wanted = _numbers(restrided[0], 1), _numbers(restrided[0], 2), list(indices[0].sizes)
    ends = ((start, start + len(wanted)) for start in range(len(sizes)))
    first = next((a for a, b in ends if sizes[a:b] == wanted and not any(strides[a:b])), None)
    if first is None:
        return None
    masks = [shown[0].value for shown in calls.get("aten::nonzero", ())]
    if len(masks) == 1 and len(masks[0].sizes) == len(indices):
        return [*[None] * first, masks[0]]
    # Indices that are not neighbours are first moved to the front.
    moved = [_numbers(shown, 1) for shown in calls.get("aten::permute", ())]
    places = moved[0][: len(indices)] if moved else range(first, first + len(indices))
    by_place = dict(zip(places, indices, strict=False))
    fits = len(by_place) == len(indices) and max(by_place) < len(restrided[0][0].value.sizes)
    return [by_place.get(place) for place in range(max(by_place) + 1)] if fits else None


def true_elements(node: Node, arguments: _ShownByNode) -> int | None:
    """How many elements a `nonzero` or `masked_select` found, from the size of its result."""
    for inner in walk(node.children):
        shown = arguments[inner.id] or []
        if inner.name == "aten::resize_" and len(sizes := _numbers(shown, 1)) == 1:
            return sizes[0]
    if not (node.parent and node.parent.schema):
        return None
    # The calling op goes on to split the result into columns, which shows its shape.
    siblings = node.parent.children
    for later in siblings[siblings.index(node) + 1 :]:
        for shape in tensors_of(arguments[later.id]):
            if shape.dtype == "int64" and len(shape.sizes) == 2:
                return shape.sizes[0]
    return None


def guess_devices(node: Node, is_view: bool, used_gpu: bool) -> tuple[str, str, str]:
    """The devices of the first tensor, of the other tensors, and of a device argument."""
    kernels = node.timing.kernels if node.timing else ()
    if not used_gpu:
        return "cpu", "cpu", "cpu"
    copies = [kernel.name for kernel in kernels if "HtoD" in kernel.name or "DtoH" in kernel.name]
    if copies and (node.name == "aten::copy_" or node.name in _CONVERSIONS):
        source, target = ("cpu", GPU) if "HtoD" in copies[0] else (GPU, "cpu")
        return (target, source, target) if node.name == "aten::copy_" else (source, target, target)
    device = GPU if kernels or is_view else "cpu"
    return device, device, device


def _numbers(shown: list[Shown], position: int) -> list[int]:
    argument = shown[position] if position < len(shown) else None
    numbers = argument.value or [] if argument and argument.kind == NUMBERS else []
    return numbers if all(type(number) is int and number >= 0 for number in numbers) else []
