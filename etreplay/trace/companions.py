"""The files that go with a trace, and those that look as if they should but cannot be used."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from etreplay.errors import InputError
from etreplay.files import uncompressed_name, why_unusable
from etreplay.text import printable
from etreplay.trace.listing import Entry, Listing
from etreplay.trace.ranks import Found, Profile
from etreplay.trace.sidecar import belongs, read_sidecar
from etreplay.trace.sniff import Kind
from etreplay.trace.source import Source

_TRACE_SUFFIXES = re.compile(r"(\.et)?(\.json)?$", re.IGNORECASE)
_DATA_NAME = re.compile(r"\.(json|et|tar|tgz|zip)$", re.IGNORECASE)
_RECORDED_NAME = re.compile(
    r"[._-](et|kineto|pt\.trace|recording)(\.json)?$|^(et|kineto)\.json$", re.IGNORECASE
)
_PROFILE_NAME = re.compile(r"kineto|prof|pt\.trace", re.IGNORECASE)


def attach_profiles(traces: list[Found], profiles: list[Profile]) -> None:
    by_pid: dict[int | None, list[Profile]] = defaultdict(list)
    for profile in profiles:
        for pid in profile.pids or [None]:
            by_pid[pid].append(profile)
    for found in traces:
        # Where the start of either file shows no pid, only reading them can tell.
        found.profiles = profiles if found.pid is None else [*by_pid[found.pid], *by_pid[None]]


def attach_sidecars(traces: list[Found], all_traces: list[Found], entries: list[Entry]) -> None:
    """X.et.json has X.recording.json, in any compression. If either was renamed, their process tells."""
    by_name = {_plain(entry.source.path): entry.source for entry in entries if _is_readable_sidecar(entry)}
    for found in traces:
        found.sidecar = by_name.get(_sidecar_path(found))
    if lacking := [found for found in traces if not found.sidecar and found.pid is not None]:
        named = {by_name.get(_sidecar_path(found)) for found in all_traces}
        by_pid = _by_pid([e.source for e in entries if e.kind is Kind.SIDECAR and e.source not in named])
        for found in lacking:
            if len(by_pid[found.pid]) == 1 == sum(other.pid == found.pid for other in all_traces):
                found.sidecar = by_pid[found.pid][0]
    for found in traces:
        if found.sidecar and belongs(notes := read_sidecar(found.sidecar), found.pid):
            found.rank = notes.get("rank")


def unusable_files(listing: Listing) -> dict[Path, str]:
    """A sentence for each file that could be part of a job, going by its name, and cannot be read."""
    found = dict(listing.unreadable)
    for entry in listing.entries:
        if cause := _why_not_read(entry):
            found[entry.source.path] = f"{entry.source.label}: {cause}."
    return found


def unused_sidecars(traces: list[Found], listing: Listing) -> dict[Path, str]:
    used = {_plain(found.sidecar.path) for found in traces if found.sidecar}
    return {
        path: f"{printable(path)}: no trace here goes with these notes. X.et.json has X.recording.json."
        for entry in listing.entries
        if entry.kind is Kind.SIDECAR and _plain(path := entry.source.path) not in used
    }


def seems_to_go_with(path: Path, found: Found) -> bool:
    """For a file that merely lies next to the trace that was named, perhaps among many other downloads."""
    stem = _TRACE_SUFFIXES.sub("", uncompressed_name(found.entry.source.path.name), count=1)
    is_named_alike = re.match(rf"{re.escape(stem)}[._-]", path.name)
    return bool(is_named_alike or (not found.profiles and _PROFILE_NAME.search(path.name)))


def _plain(path: Path) -> Path:
    return path.with_name(uncompressed_name(path.name) or path.name)


def _sidecar_path(found: Found) -> Path:
    trace = _plain(found.entry.source.path)
    return trace.with_name(f"{_TRACE_SUFFIXES.sub('', trace.name, count=1)}.recording.json")


def _has_sidecar_name(entry: Entry) -> bool:
    return _plain(entry.source.path).name.endswith(".recording.json")


def _is_readable_sidecar(entry: Entry) -> bool:
    return _has_sidecar_name(entry) and not _why_not_read(entry)


def _by_pid(sidecars: list[Source]) -> dict[int | None, list[Source]]:
    found = defaultdict(list)
    for source in sidecars:
        with suppress(InputError):
            found[read_sidecar(source).get("pid")].append(source)
    return found


def _why_not_read(entry: Entry) -> str | None:
    name = uncompressed_name(entry.source.path.name)
    if entry.kind is Kind.OTHER and _DATA_NAME.search(name) and (cause := why_unusable(entry.head)):
        return cause
    if _has_sidecar_name(entry):  # Reading it reports every other fault.
        return "its compressed data is cut off or damaged" if entry.source.is_cut_off() else None
    if entry.kind is Kind.OTHER and _RECORDED_NAME.search(name):
        return "it is cut off or damaged at its start, or is not what its name says"
    return None
