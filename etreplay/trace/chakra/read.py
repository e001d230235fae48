"""The readers for Chakra traces: protobuf, the jsonizer's JSON and the feeder's JSON."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from etreplay.trace.chakra.nodes import Record, assemble
from etreplay.trace.chakra.proto import BrokenFrame, NodeType, attributes, frames, messages
from etreplay.trace.et.read import whole_number
from etreplay.trace.parsing.parsed import UNREADABLE_NODE, Damage, Parsed
from etreplay.trace.parsing.scanner import Item, Layout, Scanner
from etreplay.trace.parsing.source import Source

_FEEDER = Layout("node", re.compile(rb'"workload_graph"\s*:\s*\['), lambda item: "Id" in item)
_JSONIZER_KEYS = {"id", "type", "attr", "version", "dataDeps", "durationMicros"}
_PYTHON_ONLY = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|True|False|None|-?inf|nan""")
_WORDS = {"True": "true", "False": "false", "None": "null", "inf": '"inf"', "-inf": '"-inf"', "nan": '"nan"'}
_FAULTS = (TypeError, KeyError, ValueError, AttributeError, OverflowError)


def read_protobuf(source: Source, damage: Damage) -> Parsed:
    from google.protobuf.message import DecodeError

    classes = messages()
    header: Item | None = None
    records = []
    try:
        for body in frames(source.chunks(damage)):
            try:
                if header is None:
                    header = {}
                    header = attributes(classes.GlobalMetadata.FromString(body))
                elif body:
                    records.append(_from_message(classes.Node.FromString(body)))
            except (DecodeError, *_FAULTS):
                damage.lose(UNREADABLE_NODE)
    except BrokenFrame:
        damage.lose("the file is cut off or damaged; every whole node before that was kept")
    return assemble(header or {}, records, damage)


def _from_message(node: Any) -> Record:
    attrs = attributes(node)
    sides = (node.inputs, attrs.pop("strides", "")), (node.outputs, attrs.pop("output_strides", ""))
    inputs, outputs = (_raw(side.values, side.shapes, side.types, strides) for side, strides in sides)
    deps = list(node.ctrl_deps), list(node.data_deps)
    times = node.start_time_micros, node.duration_micros
    return Record(node.id, node.name, node.type, *deps, *times, inputs, outputs, attrs)


def read_jsonizer(source: Source, damage: Damage) -> Parsed:
    def bracketed() -> Iterator[bytes]:  # The objects lie in no array, so a NUL stands for its "[".
        for index, chunk in enumerate(source.text_chunks(damage)):
            yield chunk if index else b"\0" + chunk.lstrip().removeprefix(b"[")

    layout = Layout("node", re.compile(rb"\A\0"), lambda item: bool(_JSONIZER_KEYS & item.keys()), bare=True)
    header: Item = {}
    records = []
    for item in Scanner(layout, damage).scan(bracketed()):
        try:
            if item and item.keys() <= {"version", "attr"}:
                header = header or _json_attributes(item)
            elif item:
                records.append(_from_jsonizer(item))
        except _FAULTS:
            damage.lose(UNREADABLE_NODE)
    return assemble(header, records, damage)


def _from_jsonizer(item: Item) -> Record:
    def either(camel: str, snake: str, absent: Any) -> Any:
        return item.get(camel, item.get(snake, absent))

    def side(name: str, strides: str) -> bytes:
        values, shapes, types = (item.get(name, {}).get(key, "") for key in ("values", "shapes", "types"))
        return _raw(values, shapes, types, attrs.pop(strides, ""))

    attrs = _json_attributes(item)
    return Record(
        whole_number(item.get("id", 0)),
        str(item.get("name", "")),
        _node_type(item.get("type", 0)),
        _ids(either("ctrlDeps", "ctrl_deps", [])),
        _ids(either("dataDeps", "data_deps", [])),
        whole_number(either("startTimeMicros", "start_time_micros", 0)),
        whole_number(either("durationMicros", "duration_micros", 0)),
        side("inputs", "strides"),
        side("outputs", "output_strides"),
        attrs,
    )


def _json_attributes(item: Item) -> Item:
    found = {}
    for attribute in item.get("attr", []):
        for key, value in attribute.items():
            if key.endswith(("Val", "_val")):
                found[attribute["name"]] = whole_number(value) if "64" in key else value
            elif key.endswith(("List", "_list")):
                found[attribute["name"]] = value.get("values", [])
    return found


def read_feeder(source: Source, damage: Damage) -> Parsed:
    records = []
    for item in Scanner(_FEEDER, damage).scan(source.text_chunks(damage)):
        try:
            if item:
                records.append(_from_feeder(item))
        except _FAULTS:
            damage.lose(UNREADABLE_NODE)
    return assemble({}, records, damage)


def _from_feeder(item: Item) -> Record:
    identity = whole_number(item.pop("Id")), str(item.pop("Name", "")), _node_type(item.pop("NodeType", 0))
    deps = _ids(item.pop("ctrlDeps", [])), _ids(item.pop("data_deps", []))
    return Record(*identity, *deps, 0, float(item.pop("runtime", 0)), b"", b"", item)


def _node_type(value: Any) -> int:
    return NodeType[value] if value in NodeType.__members__ else whole_number(value)


def _ids(values: Iterable[Any]) -> list[int]:
    return [whole_number(value) for value in values]


def _raw(values: str, shapes: str, types: str, strides: str) -> bytes:
    """Arguments as an Execution Trace's JSON bytes. Chakra keeps them as Python prints them."""
    if not values:
        return b""
    text = f'{_as_json(values)}, "shapes": {shapes or "[]"}, "types": {_types_as_json(types or "[]")}'
    return (f'{text}, "strides": {strides}' if strides else text).encode(errors="replace")


def _as_json(text: str) -> str:
    return _PYTHON_ONLY.sub(lambda token: _WORDS.get(token[0]) or _string_as_json(token[0]), text)


_types_as_json = lru_cache(maxsize=4096)(_as_json)


@lru_cache(maxsize=4096)
def _string_as_json(literal: str) -> str:
    if "\\" not in literal:
        return json.dumps(literal[1:-1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About unknown escapes.
        try:
            return json.dumps(ast.literal_eval(literal))
        except (SyntaxError, ValueError):
            return json.dumps(literal[1:-1])
