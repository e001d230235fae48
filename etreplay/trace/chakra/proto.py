"""Chakra's protobuf messages and their framing. chakra.proto defines them."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from etreplay.trace import limits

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


class BrokenFrame(Exception):
    """The stream ends inside a message, or a length makes no sense."""


@cache
def messages() -> SimpleNamespace:
    """The message classes, in a pool of their own so that Chakra's package can be loaded too."""
    from google.protobuf import descriptor_pb2, message_factory

    compiled = descriptor_pb2.FileDescriptorSet.FromString(
        Path(__file__).with_name("chakra.binpb").read_bytes()
    )
    classes = message_factory.GetMessages(compiled.file)
    return SimpleNamespace(
        GlobalMetadata=classes["etreplay.chakra.GlobalMetadata"], Node=classes["etreplay.chakra.Node"]
    )


def attributes(message: Any) -> dict[str, Any]:
    """The attributes of a node or of the metadata, by name."""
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
