"""The JSON schema of a result, derived from the dataclasses.

After adding a field, run `python -m tests.results.schema` to bring the published file up to date.
"""

import dataclasses
import json
import types
import typing
from pathlib import Path

from etreplay.core.notice import Code
from etreplay.results import file
from etreplay.results.model import Result

SCHEMA_PATH = Path(file.__file__).with_name("result.schema.json")
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def derived_schema():
    definitions = {}
    top = _object(Result, definitions)
    # A file lists a large group's members only once.
    row = definitions["CollectiveRow"]
    row["required"].remove("group")
    row["properties"]["group_at"] = {"type": "integer"}
    row["oneOf"] = [{"required": ["group"]}, {"required": ["group_at"]}]
    top["properties"]["groups"] = _schema(list[list[int]], definitions)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "etreplay result, format 1",
        "description": "Explained in docs/reference.md. Readers must allow keys that are not listed here.",
        "type": "object",
        "required": ["format", *top["required"]],
        "properties": {"format": {"const": file.FORMAT}, **top["properties"]},
        "$defs": definitions,
    }


def _object(cls, definitions):
    hints = typing.get_type_hints(cls)
    if typing.is_typeddict(cls):
        required = [name for name in hints if name in cls.__required_keys__]
    else:
        required = [
            f.name for f in dataclasses.fields(cls) if f.default is f.default_factory is dataclasses.MISSING
        ]
    return {
        "type": "object",
        "required": required,
        "properties": {name: _schema(hint, definitions) for name, hint in hints.items()},
    }


def _schema(hint, definitions):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if all(argument in TYPE_NAMES for argument in arguments):
            return {"type": [TYPE_NAMES[argument] for argument in arguments]}
        return {"anyOf": [_schema(argument, definitions) for argument in arguments]}
    if hint is Code:  # Later releases add codes.
        return {"type": "string"}
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin is list:
        return {"type": "array", "items": _schema(arguments[0], definitions)}
    if dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
        definitions[hint.__name__] = _object(hint, definitions)
        return {"$ref": f"#/$defs/{hint.__name__}"}
    return {"type": "object" if origin is dict else TYPE_NAMES[hint]}


def _layout(value, indent=""):
    """Like indented JSON, but with whatever fits on one line."""
    flat = json.dumps(value)
    if not isinstance(value, dict) or len(flat) <= 80:
        return flat
    lines = [f"{indent}  {json.dumps(key)}: {_layout(item, indent + '  ')}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    SCHEMA_PATH.write_text(_layout(derived_schema()) + "\n")
