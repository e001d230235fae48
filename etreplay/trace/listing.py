"""The files in a folder or an archive."""

import os
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from etreplay.errors import InputError
from etreplay.results.notice import Notice
from etreplay.text import excerpt, printable
from etreplay.trace import limits
from etreplay.trace.sniff import TRACE_KINDS, Kind, sniff
from etreplay.trace.source import UNPACK_ERRORS, Source

RESOURCES_SUFFIX = "_resources"
_ARCHIVE_NAME = re.compile(r"\.(tar|tgz|zip)(\.|$)")
_COMPANION_NAME = re.compile(r"\.(json|et)(\.|$)|\.gz$|kineto|trace|prof", re.IGNORECASE)
_COMPANION_ARCHIVE = re.compile(r"kineto|prof|pt\.trace|\.recording\.", re.IGNORECASE)
_TRACE_ARCHIVE = re.compile(r"(?<![a-z])(et|eg|execution)(?![a-z])", re.IGNORECASE)
_KEPT_BYTES = 128 * limits.MIB  # Of a tar archive's members, which are slow to reach a second time.


@dataclass(frozen=True)
class Entry:
    source: Source
    kind: Kind
    head: bytes = field(repr=False, compare=False)


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    packed_resources: dict[Path, Source] = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)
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
        """One unreadable file among many does not hide the others."""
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
            message = f"{archive.label}: the archive is cut off or damaged ({excerpt(error)})."
            self.warnings.append(Notice("salvaged", message))
        return list({member.path: member for member in members}.values())

    def _tar_members(self, archive: Source) -> Iterator[Source]:
        kept = 0
        with archive.open() as stream, tarfile.open(fileobj=stream, mode="r:", tarinfo=_BoundedInfo) as tar:
            for count, info in enumerate(tar):
                _check_count(count, archive.path)
                archive.check_unpacked(info.offset_data + info.size)
                if info.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                path = self._member_path(archive, info.name) if info.isreg() and not info.issparse() else None
                if path is None:
                    continue
                member = Source(path, info.size, archive, info.offset_data)
                if kept + info.size <= _KEPT_BYTES:
                    try:
                        member = member.holding(stream.read(info.size))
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
            if not info.filename.endswith("/") and (path := self._member_path(archive, info.filename)):
                yield Source(path, info.file_size, archive, info.filename)

    def _member_path(self, archive: Source, name: str) -> Path | None:
        """Names only label members, but one that climbs out could pose as a file beside the archive."""
        parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/")]
        if not parts or any(part.startswith("._") or part == "__MACOSX" for part in parts):
            return None
        return archive.path.joinpath(*("__" if part == ".." else part for part in parts))


class _BoundedInfo(tarfile.TarInfo):
    """tarfile reads an extended header whole, however large it claims to be."""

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
    """None for anything but a regular file: reading a pipe or a device might never end."""
    try:
        return Source(path, path.stat().st_size) if path.is_file() else None
    except (OSError, ValueError):
        return None


def files_under(folder: Path) -> Iterator[Source]:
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
        listing.add_all(files_under(path))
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
    """The files next to a file, among which its companions may be."""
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
