"""Chakra's protobuf messages and their framing. The classes are built at run time, so no protoc is needed."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from etreplay.trace import limits

_PACKAGE = "ChakraProtoMsg"
# An attribute holds one value or list of these kinds, in fields numbered from 3 in this order.
_VALUE_KINDS = (
    *("double", "float", "int32", "int64", "uint32", "uint64", "sint32", "sint64"),
    *("fixed32", "fixed64", "sfixed32", "sfixed64", "bool", "string", "bytes"),
)
_ATTRS = "repeated AttributeProto attr"
_MESSAGES = {  # Fields in the order of their numbers.
    "GlobalMetadata": ["string version", _ATTRS],
    "IOInfo": ["string values", "string shapes", "string types"],
    "Node": [
        *("uint64 id", "string name", "NodeType type"),
        *("repeated uint64 ctrl_deps", "repeated uint64 data_deps"),
        *("uint64 start_time_micros", "uint64 duration_micros", "IOInfo inputs", "IOInfo outputs", _ATTRS),
    ],
}
_VARINT_BYTES = 10

# By the number that the attribute comm_type holds.
COMM_TYPES = (
    *("all_reduce", "reduce", "all_gather", "gather", "scatter", "broadcast", "all_to_all"),
    *("reduce_scatter", "reduce_scatter", "barrier"),
)


class NodeType(IntEnum):
    INVALID_NODE = 0
    METADATA_NODE = 1
    MEM_LOAD_NODE = 2
    MEM_STORE_NODE = 3
    COMP_NODE = 4
    COMM_SEND_NODE = 5
    COMM_RECV_NODE = 6
    COMM_COLL_NODE = 7


class Messages(NamedTuple):
    GlobalMetadata: Any
    Node: Any
    IOInfo: Any
    AttributeProto: Any


class BrokenFrame(Exception):
    """The stream ends inside a message, or a length makes no sense."""


@cache
def messages() -> Messages:
    """The message classes, in a pool of their own so that Chakra's package can be loaded too."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="et_def.proto", package=_PACKAGE, syntax="proto3")
    enum = file.enum_type.add(name="NodeType")
    for member in NodeType:
        enum.value.add(name=member.name, number=member.value)
    values = []
    for kind in _VALUE_KINDS:
        _declare(file, f"{kind.title()}List", [f"repeated {kind} values"])
        values += [f"{kind} {kind}_val", f"{kind.title()}List {kind}_list"]
    attribute = _declare(file, "AttributeProto", ["string name", "string doc_string", *values])
    attribute.oneof_decl.add(name="value")
    for field in attribute.field[2:]:
        field.oneof_index = 0
    for name, fields in _MESSAGES.items():
        _declare(file, name, fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    descriptors = (pool.FindMessageTypeByName(f"{_PACKAGE}.{name}") for name in Messages._fields)
    return Messages(*map(message_factory.GetMessageClass, descriptors))


def _declare(file: Any, name: str, fields: list[str]) -> Any:
    message = file.message_type.add(name=name)
    for number, declaration in enumerate(fields, start=1):
        *repeated, kind, field_name = declaration.split()
        field = message.field.add(name=field_name, number=number)
        field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        if kind in _VALUE_KINDS:
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        else:
            field.type = field.TYPE_ENUM if kind == "NodeType" else field.TYPE_MESSAGE
            field.type_name = f".{_PACKAGE}.{kind}"
    return message


def attributes(message: Any) -> dict[str, Any]:
    """A node's or the metadata's attributes by name."""
    found = {}
    for attribute in message.attr:
        if field := attribute.WhichOneof("value"):
            value = getattr(attribute, field)
            found[attribute.name] = list(value.values) if field.endswith("_list") else value
    return found


def frame(message: Any) -> bytes:
    """A message as it stands in a file: its length as a varint, then its bytes."""
    body = message.SerializeToString()
    prefix, size = bytearray(), len(body)
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size]) + body


def frames(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The bytes of each message of a file: one GlobalMetadata, then Nodes."""
    held = b""
    for chunk in chunks:
        held += chunk
        position = 0
        while (span := _span(held, position)) and span[1] <= len(held):
            yield held[span[0] : span[1]]
            position = span[1]
        held = held[position:]
    if held:
        raise BrokenFrame


def _span(data: bytes, start: int) -> tuple[int, int] | None:
    size = 0
    for index, byte in enumerate(data[start : start + _VARINT_BYTES]):
        size |= (byte & 0x7F) << 7 * index
        if size > limits.ITEM_BYTES or index == _VARINT_BYTES - 1:
            raise BrokenFrame
        if byte < 0x80:
            return start + index + 1, start + index + 1 + size
    return None
