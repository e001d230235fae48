"""Listing the files in a folder or an archive, and telling what each is from its first bytes."""

import json
import os
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Any

from etreplay.core.errors import InputError
from etreplay.core.text import excerpt, printable
from etreplay.trace import limits
from etreplay.trace.chakra.proto import BrokenFrame, attributes, frames, messages
from etreplay.trace.et.resources import RESOURCES_SUFFIX
from etreplay.trace.parsing.source import HEAD_BYTES, UNPACK_ERRORS, Source

_ARCHIVE_NAME = re.compile(r"\.(tar|tgz|zip)(\.|$)")
_COMPANION_NAME = re.compile(r"\.(json|et)(\.|$)|\.gz$|kineto|trace|prof", re.IGNORECASE)
_COMPANION_ARCHIVE = re.compile(r"kineto|prof|pt\.trace|\.recording\.", re.IGNORECASE)
_TRACE_ARCHIVE = re.compile(r"(?<![a-z])(et|eg|execution)(?![a-z])", re.IGNORECASE)
_CACHED_TAR_BYTES = 128 * limits.MIB  # Tar members are slow to reach a second time.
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

_JSON_SIGNATURES = {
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


@dataclass(frozen=True)
class Entry:
    source: Source
    kind: Kind
    head: bytes = field(repr=False, compare=False)


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    packed_resources: dict[Path, Source] = field(default_factory=dict)
    cut_off: list[str] = field(default_factory=list)  # A message for each archive that lost its end.
    unreadable: dict[Path, str] = field(default_factory=dict)  # Why each could not be looked into.

    def add(self, source: Source, depth: int = 0) -> None:
        kind, head = sniff(source)
        if kind not in (Kind.TAR, Kind.ZIP):
            self.entries.append(Entry(source, kind, head if kind is not Kind.OTHER else head[:256]))
            return
        if depth >= limits.ARCHIVE_DEPTH:
            raise InputError(
                f"{source.label}: archives nest deeper than the limit of {limits.ARCHIVE_DEPTH}. Unpack it."
            )
        for member in self._members(source, kind):
            if member.path.parent.name.endswith(RESOURCES_SUFFIX):
                self.packed_resources[member.path] = member
            else:
                self.add_all([member], depth + 1)

    def add_all(self, sources: Iterable[Source], depth: int = 0) -> None:
        """Add each file. An unreadable one is noted, and does not hide the others."""
        for source in sources:
            try:
                self.add(source, depth)
            except InputError as refusal:
                self.unreadable[source.path] = str(refusal)

    def _members(self, archive: Source, kind: Kind) -> list[Source]:
        members: list[Source] = []
        try:
            for member in self._tar_members(archive) if kind is Kind.TAR else self._zip_members(archive):
                members.append(member)
        except UNPACK_ERRORS as error:
            if not members:
                raise archive.unreadable(error) from None
            self.cut_off.append(f"{archive.label}: the archive is cut off or damaged ({excerpt(error)}).")
        return list({member.path: member for member in members}.values())

    def _tar_members(self, archive: Source) -> Iterator[Source]:
        kept = 0
        with archive.open() as stream, tarfile.open(fileobj=stream, mode="r:", tarinfo=_BoundedInfo) as tar:
            for count, info in enumerate(tar):
                _check_count(count, archive.path)
                archive.check_unpacked(info.offset_data + info.size)
                if info.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                path = _member_path(archive, info.name) if info.isreg() and not info.issparse() else None
                if path is None:
                    continue
                member = Source(path, info.size, archive, info.offset_data)
                if kept + info.size <= _CACHED_TAR_BYTES:
                    try:
                        member = replace(member, content=stream.read(info.size))
                    except UNPACK_ERRORS:
                        yield member  # Its start can still be read.
                        raise
                    kept += info.size
                yield member

    def _zip_members(self, archive: Source) -> Iterator[Source]:
        with archive.open() as stream, zipfile.ZipFile(stream) as packed:
            infos = packed.infolist()
        _check_count(len(infos), archive.path)
        archive.check_unpacked(sum(info.file_size for info in infos))
        for info in infos:
            if not info.filename.endswith("/") and (path := _member_path(archive, info.filename)):
                yield Source(path, info.file_size, archive, info.filename)


def _member_path(archive: Source, name: str) -> Path | None:
    """A member's label. `..` is replaced, so that the member cannot pose as a file beside the archive."""
    parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/")]
    if not parts or any(part.startswith("._") or part == "__MACOSX" for part in parts):
        return None
    return archive.path.joinpath(*("__" if part == ".." else part for part in parts))


class _BoundedInfo(tarfile.TarInfo):
    """Refuses huge extended headers, which tarfile would read whole."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if not self.isreg() and self.size > limits.MIB:
            raise tarfile.ReadError("a header is too large")
        return super()._proc_member(tar)  # type: ignore[misc]


def _check_count(count: int, path: Path) -> None:
    if count > limits.FILES:
        raise InputError(
            f"{printable(path)}: it holds more than the limit of {limits.FILES:,} files. "
            "Name the trace itself."
        )


def file_source(path: Path) -> Source | None:
    """A regular file as a Source, or None: reading a pipe or a device might never end."""
    try:
        return Source(path, path.stat().st_size) if path.is_file() else None
    except (OSError, ValueError):
        return None


def _files_under(folder: Path) -> Iterator[Source]:
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__")) and not name.endswith(RESOURCES_SUFFIX)
        )
        count += len(names)
        _check_count(count, folder)
        yield from _visible(Path(parent), names)


def list_path(path: Path) -> Listing:
    """What a file, a folder, an archive or a path into an archive holds."""
    listing = Listing()
    if os.path.isdir(path):
        listing.add_all(_files_under(path))
    elif source := file_source(path):
        listing.add(source)
    elif os.path.exists(path):
        raise InputError(f"{printable(path)}: it is a pipe or a device. Save the trace to a file first.")
    else:
        if archive := _archive_around(path):
            listing.add(archive)
        listing.entries = [entry for entry in listing.entries if entry.source.path.is_relative_to(path)]
        if not listing.entries:
            raise InputError(f"{printable(path)}: there is no such file or folder. Check the path.")
    return listing


def list_beside(path: Path, inside: Listing) -> Listing:
    """The files next to `path` that may be its profile, its sidecar or its trace."""
    listing = Listing()
    if os.path.isdir(path):
        return listing
    if archive := _archive_around(path):
        listing.add(archive)
        listing.entries = [entry for entry in listing.entries if not entry.source.path.is_relative_to(path)]
        return listing
    try:
        names = os.listdir(path.parent)
    except OSError:
        return listing
    # Opening every archive in, say, a downloads folder would take long, so names narrow the search.
    has_trace = any(entry.kind in TRACE_KINDS for entry in inside.entries)
    hint = _COMPANION_ARCHIVE if has_trace else _TRACE_ARCHIVE
    for source in _visible(path.parent, [name for name in names if name != path.name]):
        name = source.path.name
        if hint.search(name) if _ARCHIVE_NAME.search(name) else _COMPANION_NAME.search(name):
            listing.add_all([source])
    return listing


def _archive_around(path: Path) -> Source | None:
    return next(filter(None, map(file_source, path.parents)), None)


def _visible(folder: Path, names: list[str]) -> Iterator[Source]:
    for name in sorted(names):
        path = folder / name
        if name.startswith("."):
            continue
        if source := file_source(path):
            yield source
        elif _COMPANION_NAME.search(name) and os.path.islink(path) and not os.path.exists(path):
            yield Source(path, 0)  # A link to a file that was never fetched. Reading it says so.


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
    found = [
        (sign.start(), kind) for kind, pattern in _JSON_SIGNATURES.items() if (sign := pattern.search(text))
    ]
    kind = min(found, key=lambda pair: pair[0])[1] if found else Kind.OTHER
    if kind is Kind.OTHER and b'"format"' in text and _SIDECAR_KEYS.search(text):
        return Kind.SIDECAR
    if kind is Kind.OTHER and _OPENS_GROUPS.match(text):
        return Kind.GROUPS
    return Kind.OTHER if kind is Kind.ET and not _ET_KEYS.search(text) else kind
