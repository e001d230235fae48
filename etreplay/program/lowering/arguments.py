"""How to call an op here: its recorded arguments as those of the live schema, and the function to call."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from etreplay.core.recorded import Opaque, Packed, Parameter, leaves
from etreplay.graph.model import Number, Op, Value
from etreplay.operators import plausible_values, traits
from etreplay.operators.enums import ENUMS, TORCH_DTYPES
from etreplay.program.instructions import Var
from etreplay.program.placement import Placement
from etreplay.torch_private import dispatcher
from etreplay.torch_private.dispatcher import Overload

_NEUTRAL = {"bool": False, "int": 0, "SymInt": 0, "float": 0.0}
_DEFAULT_DTYPES = ("float64", "float16", "bfloat16")
_PLAIN_DTYPES = ("bool", "int64", "int32")
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


class UnusableError(Exception):
    """The op cannot be called. The text is the reason for skipping it."""


class Arguments:
    """One op's arguments by the live parameters' names. Tensors are still Values."""

    def __init__(self, op: Op, placement: Placement, lenient: bool) -> None:
        """With `lenient`, as for a substitute, None takes the place of what the trace did not keep."""
        self._op, self._placement, self._lenient = op, placement, lenient
        self.lost_numbers = 0
        self.exact = True
        operator = op.operator
        self.parameters = operator.live.parameters if operator.live else operator.recorded
        self._recorded = recorded = self._by_live_name()
        self._complete(recorded)
        self.values = {p.name: self._convert(recorded[p.name], p) for p in self.parameters}

    def split(self, with_defaults: bool) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments. Leaving defaults out makes a call cheaper."""
        positional = [p for p in self.parameters if not p.keyword_only]
        while positional and not with_defaults and self._is_default(positional[-1]):
            positional.pop()
        keywords = [
            p for p in self.parameters if p.keyword_only and (with_defaults or not self._is_default(p))
        ]
        return [self.values[p.name] for p in positional], {p.name: self.values[p.name] for p in keywords}

    def _is_default(self, parameter: Parameter) -> bool:
        value = self._recorded[parameter.name]
        return parameter.has_default and type(value) is type(parameter.default) and value == parameter.default

    def _by_live_name(self) -> dict[str, Any]:
        op = self._op
        names, given = op.operator.names, op.args
        if (absent := op.operator.recorded[len(given) :]) and not all(p.has_default for p in absent):
            cause = "" if op.node.parent_id else ": torch's observer cannot describe CSR or nested tensors"
            raise UnusableError(f"the trace holds only {len(given)} of its {len(names)} arguments{cause}")
        recorded = dict(zip(names, given, strict=False))
        for position, parameter in enumerate(self.parameters):
            if parameter.name in recorded:
                continue
            live_names = {each.name for each in self.parameters}
            if position < min(len(names), len(given)) and names[position] not in live_names:
                recorded[parameter.name] = given[position]  # Renamed since.
            elif parameter.has_default:
                recorded[parameter.name] = parameter.default
            elif parameter.type.startswith("Optional") or parameter.type in _NEUTRAL:
                recorded[parameter.name] = _NEUTRAL.get(parameter.type)
            else:
                raise UnusableError(f"it has gained the argument '{parameter.name}' since the recording")
        return recorded

    def _complete(self, recorded: dict[str, Any]) -> None:
        """Spell out what the original left to global defaults, and what a change of device alters."""
        op, placement = self._op, self._placement
        result = op.results[0] if op.results else None
        if recorded.get("pin_memory") and (placement.target.type != "cuda" or placement.moves_cpu):
            recorded["pin_memory"] = False
        if type(result) is not Value:
            return
        if not op.reads and "device" in recorded:
            recorded["device"] = recorded["device"] or result.ref.device or None
            if recorded.get("dtype", 0) is None and result.dtype in _DEFAULT_DTYPES:
                recorded["dtype"] = list(TORCH_DTYPES).index(result.dtype)
        elif op.name == traits.TO and op.allocates(result) and not placement.as_recorded:
            recorded["copy"] = True  # Or a transfer between what is now one device would be no work at all.

    def _convert(self, value: Any, parameter: Parameter) -> Any:
        kind = type(value)
        if kind is Value or value is None or kind is bool:
            return value
        if kind is list:
            return [self._convert(item, parameter) for item in value]
        type_name = parameter.bare_type
        if kind is int and type_name in ENUMS:
            if value not in ENUMS[type_name]:
                raise UnusableError(
                    f"its '{parameter.name}' is {type_name} {value}, which cannot be replayed"
                )
            return ENUMS[type_name][value]
        if kind is str and type_name == "Device":
            return self._placement(value)
        if kind is float:
            return self._rounded(value, parameter)
        if kind is Number:
            return self._number(value)
        if kind is Opaque:
            return self._opaque(value, parameter)
        return float(value) if isinstance(value, float) else value

    def _rounded(self, value: float, parameter: Parameter) -> float:
        restored = (
            plausible_values.restore_zero(self._op.name, parameter.name, value) if value == 0 else value
        )
        if restored != value or plausible_values.looks_rounded(value):
            self.exact = False
        return restored

    def _number(self, number: Number) -> Any:
        if number.value is not None:
            return {"bool": bool, "int64": int, "float64": float}.get(number.kind, complex)(number.value)
        self.exact = False
        self.lost_numbers += 1
        return plausible_values.lost_number(self._op.name, number.kind)

    def _opaque(self, value: Opaque, parameter: Parameter) -> Any:
        if value.type == "ComplexDouble":
            return self._number(Number("complex128", None))
        if self._lenient or parameter.type.startswith("Optional"):
            return None
        reason = f"the trace keeps nothing of its argument '{parameter.name}' ({value.type})"
        is_packed = traits.QUANTISED in self._op.name
        raise UnusableError(
            reason + ("; `etreplay record` saves the layout of packed weights" if is_packed else "")
        )


def check_dtypes(op: Op) -> None:
    for value in (*op.tensors, *(leaves(op.args, Packed) if traits.QUANTISED in op.name else ())):
        if value.dtype not in TORCH_DTYPES:
            raise UnusableError(f"it uses a dtype that this torch does not have: {value.dtype}")


class Binder:
    """Finds torch's own binding for a call, since that is what the original paid for.

    A binding picks its overload from its arguments, so each kind of call is tried once on tiny tensors.
    """

    def __init__(self) -> None:
        self._found: dict[tuple, Callable[..., Any]] = {}

    def function(
        self, name: str, overload: Overload, args: list[Any], kwargs: dict[str, Any]
    ) -> Callable[..., Any]:
        key = (overload, *map(_kind, args), *kwargs, *map(_kind, kwargs.values()))
        function = self._found.get(key)
        if function is None:
            function = self._found[key] = _find(name, overload, args, kwargs)
        return function


def _find(name: str, overload: Overload, args: list[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for binding in dispatcher.bindings(name):
            samples = {key: _sample(value) for key, value in kwargs.items()}
            reached = dispatcher.call_reached(binding, _sample(args), samples)
            if reached and reached[0] is overload and _same_arguments(args, kwargs, *reached[1:]):
                return binding
    return dispatcher.builtin(overload)


def _same_arguments(args: list[Any], kwargs: dict[str, Any], reached: tuple, reached_kwargs: dict) -> bool:
    """A binding may have other defaults than the schema: `mse_loss` then reduces nothing."""
    if len(reached) > len(args) or not reached_kwargs.keys() <= kwargs.keys() | _TENSOR_OPTIONS:
        return False
    pairs = zip(args, reached, strict=False)
    return all(given == arrived for given, arrived in pairs if type(given) in (bool, int, str))


def _kind(value: Any) -> Any:
    if type(value) is Var:
        return value.ref.dtype, not value.ref.shape
    if type(value) is list:
        return min(len(value), 2), *dict.fromkeys(map(_kind, value))
    return type(value)


def _sample(value: Any) -> Any:
    if type(value) is Var:
        dtype = TORCH_DTYPES[value.ref.dtype] if value.ref.dtype in _PLAIN_DTYPES else torch.float32
        return torch.zeros((2,) * min(len(value.ref.shape), 2), dtype=dtype, device="cpu")
    return [_sample(item) for item in value] if type(value) is list else value
