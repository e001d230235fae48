"""Telling what a file is from its first bytes."""

import json
import re
from enum import Enum
from typing import Any

from etreplay.trace.chakra_proto import BrokenFrame, attributes, frames, messages
from etreplay.trace.source import HEAD_BYTES, Source

_LONG_HEAD_BYTES = 1 << 23  # Kineto lists every process group of a large job before its events.


class Kind(Enum):
    ET = "Execution Trace"
    CHAKRA = "Chakra protobuf"
    JSONIZER = "Chakra JSON"
    FEEDER = "Chakra feeder JSON"
    KINETO = "Kineto profile"
    SIDECAR = "recorder's notes"
    GROUPS = "list of process groups"
    TAR = "tar archive"
    ZIP = "zip archive"
    OTHER = "other"


TRACE_KINDS = (Kind.ET, Kind.CHAKRA, Kind.JSONIZER, Kind.FEEDER)  # The most complete first.

_SIGNS = {
    Kind.ET: re.compile(rb'"nodes"\s*:\s*\['),
    Kind.KINETO: re.compile(rb'"traceEvents"\s*:|\A\s*\[\s*\{[^{}]*(\{[^{}]*\}[^{}]*)?"ph"\s*:'),
    Kind.FEEDER: re.compile(rb'"workload_graph"\s*:'),
    Kind.JSONIZER: re.compile(rb'"(?:\w+Val|ctrlDeps|dataDeps|durationMicros)"\s*:|"type"\s*:\s*"\w+_NODE"'),
}
_ET_KEYS = re.compile(rb'"(?:schema|ctrl_deps|rf_id|op_schema)"\s*:')
_SIDECAR_KEYS = re.compile(rb'"step_ms"\s*:\s*\[|"complete"\s*:\s*(?:true|false)')
_OPENS_GROUPS = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*\[\s*"?\d+(?:\.0)?"?\s*[],]')
# A length, then the tag of the metadata's first or second field; or empty metadata, then a node's.
_OPENS_PROTOBUF = re.compile(
    rb"[\x80-\xff]{0,3}[\x01-\x7f][\x0a\x12]|\0[\x80-\xff]{0,3}[\x01-\x7f][\x08\x12\x18]"
)
_OPENS_JSON = re.compile(rb'\s*(?:\{\s*["}]|\[\s*\{)')


def sniff(source: Source) -> tuple[Kind, bytes]:
    """The kind of file, and its first bytes, as UTF-8 if it is text."""
    head = source.head()
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return Kind.ZIP, head
    if head[257:262] == b"ustar":
        return Kind.TAR, head
    text = _as_utf8(head)
    kind = _json_kind(text)
    if kind is Kind.OTHER and len(head) == HEAD_BYTES and b'"schemaVersion"' in text:
        text = _as_utf8(source.head(_LONG_HEAD_BYTES))
        kind = _json_kind(text)
    if kind is Kind.OTHER and _is_protobuf(source, head):
        return Kind.CHAKRA, head
    return kind, text


def _is_protobuf(source: Source, head: bytes) -> bool:
    """The format has no magic number, so its first two messages must make sense."""
    if not _OPENS_PROTOBUF.match(head):
        return False
    if chakra_header(head) is not None:
        return True
    return len(head) == HEAD_BYTES and chakra_header(source.head(_LONG_HEAD_BYTES)) is not None


def chakra_header(head: bytes) -> dict[str, Any] | None:
    from google.protobuf.message import DecodeError

    try:
        bodies = frames([head])
        first, second = next(bodies), next(bodies)
        metadata, node = messages().GlobalMetadata.FromString(first), messages().Node.FromString(second)
    except (BrokenFrame, DecodeError, StopIteration, UnicodeDecodeError):
        return None
    plausible = (node.name or node.type) and (metadata.version or metadata.attr or not first)
    return attributes(metadata) if plausible else None


def _as_utf8(head: bytes) -> bytes:
    encoding = json.detect_encoding(head[:4])
    return head if encoding == "utf-8" else head.decode(encoding, errors="replace").encode()


def _json_kind(text: bytes) -> Kind:
    if not _OPENS_JSON.match(text):
        return Kind.OTHER
    found = [(sign.start(), kind) for kind, pattern in _SIGNS.items() if (sign := pattern.search(text))]
    kind = min(found, key=lambda pair: pair[0])[1] if found else Kind.OTHER
    if kind is Kind.OTHER and b'"format"' in text and _SIDECAR_KEYS.search(text):
        return Kind.SIDECAR
    if kind is Kind.OTHER and _OPENS_GROUPS.match(text):
        return Kind.GROUPS
    return Kind.OTHER if kind is Kind.ET and not _ET_KEYS.search(text) else kind
