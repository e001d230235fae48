"""Dataclasses to JSON values and back, checked against their type hints.

Keys that a dataclass does not have are kept on the instance and written out again, so that a file from a
later release of the same format loses nothing by passing through this one.
"""

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from etreplay.core.notice import Code

_UNKNOWN_KEYS = "_unknown_keys"
_PLAIN = frozenset({bool, int, float, str, type(None)})
_JSON_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class ShapeError(ValueError):
    """A JSON value is not what its place calls for. `path` grows as the error travels outwards."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = path

    def __str__(self) -> str:
        return f"{self.path.lstrip('.') or 'the top level'} {self.problem}"


class _Reader(NamedTuple):
    accepts: frozenset[type]
    convert: Callable[[Any], Any] | None = None


def encode(value: Any) -> Any:
    """Plain dicts and lists that share nothing with `value`."""
    if isinstance(value, list | tuple):
        return [item if type(item) in _PLAIN else encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    cls: type = type(value)
    state = vars(value)
    known = {
        name: item if type(item := state[name]) in _PLAIN else encode(item) for name in _field_names(cls)
    }
    return known | encode(state[_UNKNOWN_KEYS]) if _UNKNOWN_KEYS in state else known


def decode(cls: type, data: dict[str, Any], build: Callable[..., Any] | None = None) -> Any:
    """Make the dataclass or TypedDict `cls`, or its subclass `build`, from a JSON object."""
    readers, required = _layout(cls)
    known, unknown = {}, {}
    for key, value in data.items():
        reader = readers.get(key)
        if reader is None:
            unknown[key] = value
        elif reader.convert is None and type(value) in reader.accepts:
            known[key] = value
        else:
            known[key] = _read(reader, value, key)
    if not required <= known.keys():
        raise ShapeError("is missing", f".{min(required - known.keys())}")
    if typing.is_typeddict(cls):
        return data | known
    instance = (build or cls)(**known)
    if unknown:
        vars(instance)[_UNKNOWN_KEYS] = unknown
    return instance


def _read(reader: _Reader, value: Any, place: str | int) -> Any:
    try:
        if type(value) is float and float not in reader.accepts and value.is_integer():
            value = int(value)  # Some JSON writers spell 4 as 4.0.
        if type(value) not in reader.accepts:
            raise ShapeError(f"must be {_describe(reader.accepts)}, not {_describe({type(value)})}")
        return value if reader.convert is None or value is None else reader.convert(value)
    except ShapeError as error:
        error.path = (f"[{place}]" if isinstance(place, int) else f".{place}") + error.path
        raise


def _describe(kinds: typing.AbstractSet[type]) -> str:
    shown = kinds - {int} if float in kinds else kinds
    return " or ".join(name for kind, name in _JSON_NAMES.items() if kind in shown) or "a Python object"


@cache
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


@cache
def _layout(cls: type) -> tuple[dict[str, _Reader], frozenset[str]]:
    hints = typing.get_type_hints(cls)
    if typing.is_typeddict(cls):
        return {name: _reader(hint) for name, hint in hints.items()}, vars(cls)["__required_keys__"]
    fields = dataclasses.fields(cls)
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    return {field.name: _reader(hints[field.name]) for field in fields}, frozenset(required)


def _reader(hint: Any) -> _Reader:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        members = [_reader(argument) for argument in arguments]
        accepts = frozenset().union(*(member.accepts for member in members))
        return _Reader(accepts, next((member.convert for member in members if member.convert), None))
    if hint is Code:  # The set grows from release to release.
        return _Reader(frozenset({str}))
    if origin is typing.Literal:
        return _Reader(frozenset({str}), partial(_one_of, arguments))
    if origin is list:
        return _list_reader(_reader(arguments[0]))
    if origin is dict:
        item = _reader(arguments[1])
        return _Reader(frozenset({dict}), lambda data: {key: _read(item, data[key], key) for key in data})
    if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or typing.is_typeddict(hint)):
        return _Reader(frozenset({dict}), lambda data: decode(hint, data))
    return _Reader(frozenset({int, float} if hint is float else {hint}))


def _one_of(words: tuple[str, ...], value: str) -> str:
    if value not in words:
        raise ShapeError(f"must be {' or '.join(words)}, not {value[:40]!r}")
    return value


def _list_reader(item: _Reader) -> _Reader:
    def convert(values: list[Any]) -> list[Any]:
        if item.convert is None and item.accepts.issuperset(map(type, values)):
            return list(values)
        return [_read(item, value, index) for index, value in enumerate(values)]

    return _Reader(frozenset({list}), convert)
