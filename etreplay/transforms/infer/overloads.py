"""Recovering an op's overload and arguments from what a profile shows of them."""

from dataclasses import dataclass, field
from typing import Any

from etreplay.core.recorded import Exact, Parameter
from etreplay.operators import traits
from etreplay.operators.resolve import Operator, Operators, equivalent_for
from etreplay.torch_private import dispatcher
from etreplay.trace.kineto.arguments import BLANK, NUMBER, NUMBERS, TENSOR, TENSORS, Shown, shown_arguments
from etreplay.trace.model import Node

_INT_TYPES = ("int", "SymInt", "ScalarType", "Layout", "MemoryFormat", "DeviceIndex")
_SCHEMA_TYPES = {
    bool: ("bool", "SymBool"),
    int: _INT_TYPES,
    Exact: ("float", "SymFloat"),
    complex: ("complex",),
}
_NUMBER_TYPES = {name for names in _SCHEMA_TYPES.values() for name in names}
_NO_MATCH = 100


@dataclass
class Recovered:
    """Calls that look alike share one, so it is never changed."""

    schema: str  # Only the name, unless an overload fits.
    operator: Operator | None = None  # None: torch does not know it here, or no overload fits.
    is_known: bool = False
    is_composite: bool = False
    arguments: list[Any] = field(default_factory=list)  # With a Layout for each tensor.
    missing: list[str] = field(default_factory=list)  # Without these it cannot be called.
    assumed: list[str] = field(default_factory=list)  # Phrases for those that were guessed.


class Overloads:
    """Make a new one after importing a library that may register more."""

    def __init__(self) -> None:
        self._operators = Operators()
        self._by_name: dict[str, dict[str, Operator]] = {}  # The inner keys are schemas.
        self._recovered: dict[tuple[str, bytes], Recovered] = {}

    def of(self, node: Node) -> Recovered:
        key = node.name, node.raw_inputs
        if key not in self._recovered:
            self._recovered[key] = _recover(node.name, self._candidates(node.name), shown_arguments(node))
        return self._recovered[key]

    def _candidates(self, name: str) -> dict[str, Operator]:
        if name not in self._by_name:
            schemas = list(map(dispatcher.schema_text, dispatcher.overloads_of(name).values()))
            if (equivalent := equivalent_for(name)) and (equivalent.collective or not schemas):
                schemas = [equivalent.schema]
            self._by_name[name] = {schema: self._operators[schema] for schema in schemas}
        return self._by_name[name]


def _recover(name: str, candidates: dict[str, Operator], shown: tuple[Shown, ...]) -> Recovered:
    if not candidates:
        return Recovered(name)
    schema, best = min(candidates.items(), key=lambda pair: _mismatch(pair[1].recorded, shown))
    if best.equivalent:
        return _for_equivalent(schema, best, shown)
    # Their arguments change between releases, but the tensors stay in front.
    if name.startswith(traits.C10D):
        values = [argument.value for argument in shown]
        return Recovered(schema, best, True, False, values)
    if _mismatch(best.recorded, shown) >= _NO_MATCH:
        return Recovered(name, None, True, all(each.composite for each in candidates.values()))
    found = Recovered(schema, best, True, best.composite)
    # An empty list looks like one too long to show. An op's lists are equally long, so one shown list tells.
    has_shown_list = any(argument.kind == TENSORS and argument.value for argument in shown)
    for parameter, argument in zip(best.recorded, shown, strict=False):
        is_empty = has_shown_list and argument == Shown(TENSORS)
        found.arguments.append([] if is_empty else _value(parameter, argument, found))
    return found


def _for_equivalent(schema: str, operator: Operator, shown: tuple[Shown, ...]) -> Recovered:
    """What the profile leaves out is `missing`, for the equivalent to complete."""
    found = Recovered(schema, operator, True, False, [argument.value for argument in shown])
    found.arguments += [parameter.default for parameter in operator.recorded[len(shown) :]]
    for at, parameter in enumerate(operator.recorded):
        if parameter.name[0] == "_":
            found.arguments[at] = None
        elif (
            found.arguments[at] is not None
            and at < len(shown)
            and _argument_mismatch(parameter, shown[at]) >= _NO_MATCH
        ):
            return Recovered(operator.name)
        elif found.arguments[at] is None and parameter.bare_type == parameter.type:
            found.missing.append(parameter.name)
    return found


def _mismatch(parameters: tuple[Parameter, ...], shown: tuple[Shown, ...]) -> float:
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
        if wanted == "Tensor" or is_tensors:
            return 3
        return 2 if wanted.startswith("List") else 4  # Too long a list of numbers is blank too.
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
    # A blank tensor is an undefined one. As the tensor to work on, it is a nested one instead.
    may_be_undefined = wanted == "Tensor" and parameter.name not in ("self", "input", "src", "query", "qkv")
    if argument.kind == BLANK and wanted != "str" and (is_optional or may_be_undefined):
        return None
    if (
        wanted == "str"
        and found.operator
        and (likely := traits.LIKELY_STRINGS.get(found.operator.name.rstrip("_")))
    ):
        found.assumed.append(f"'{likely}' for the '{parameter.name}'")
        return likely
    if wanted in ("number", "Scalar") and argument.kind == NUMBER and parameter.default is None:
        found.assumed.append(f"1 for the '{parameter.name}'")  # An operand's value does not change the work.
        return 1
    has_default = parameter.has_default or (is_optional and argument.kind == BLANK)
    if has_default:
        found.assumed.append(f"the default '{parameter.name}'")
    else:
        found.missing.append(parameter.name)
    return parameter.default
