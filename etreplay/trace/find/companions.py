"""Matching traces with their profiles and sidecars, and reporting such files that cannot be used."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.core.files import uncompressed_name, why_unusable
from etreplay.core.text import printable
from etreplay.trace.find.listing import Entry, Kind, Listing
from etreplay.trace.find.ranks import Profile, TraceFile
from etreplay.trace.parsing.source import Source
from etreplay.trace.recording.sidecar import is_from_process, read_sidecar

_TRACE_SUFFIXES = re.compile(r"(\.et)?(\.json)?$", re.IGNORECASE)
_DATA_NAME = re.compile(r"\.(json|et|tar|tgz|zip)$", re.IGNORECASE)
_RECORDED_NAME = re.compile(
    r"[._-](et|kineto|pt\.trace|recording)(\.json)?$|^(et|kineto)\.json$", re.IGNORECASE
)
_PROFILE_NAME = re.compile(r"kineto|prof|pt\.trace", re.IGNORECASE)


def attach_profiles(traces: list[TraceFile], profiles: list[Profile]) -> None:
    by_pid: dict[int | None, list[Profile]] = defaultdict(list)
    for profile in profiles:
        for pid in profile.pids or [None]:
            by_pid[pid].append(profile)
    for found in traces:
        # Where the start of either file shows no pid, only reading them can tell.
        found.profiles = profiles if found.pid is None else [*by_pid[found.pid], *by_pid[None]]


def attach_sidecars(traces: list[TraceFile], all_traces: list[TraceFile], entries: list[Entry]) -> None:
    """Match X.et.json with X.recording.json, in any compression, or by pid if either was renamed."""
    readable = [entry.source for entry in entries if _has_sidecar_name(entry) and not _why_not_read(entry)]
    by_name = {_uncompressed(source.path): source for source in readable}
    for found in traces:
        found.sidecar = by_name.get(_sidecar_path(found))
    if lacking := [found for found in traces if not found.sidecar and found.pid is not None]:
        named = {by_name.get(_sidecar_path(found)) for found in all_traces}
        by_pid = _by_pid([e.source for e in entries if e.kind is Kind.SIDECAR and e.source not in named])
        for found in lacking:
            same_process = [other for other in all_traces if other.pid == found.pid]
            if len(by_pid[found.pid]) == 1 and len(same_process) == 1:
                found.sidecar = by_pid[found.pid][0]
    for found in traces:
        if found.sidecar and is_from_process(notes := read_sidecar(found.sidecar), found.pid):
            found.rank = notes.get("rank")


def unusable_files(listing: Listing) -> dict[Path, str]:
    """An error message for each file that is named like a part of a job but cannot be read."""
    found = dict(listing.unreadable)
    for entry in listing.entries:
        if cause := _why_not_read(entry):
            found[entry.source.path] = f"{entry.source.label}: {cause}."
    return found


def unused_sidecars(traces: list[TraceFile], listing: Listing) -> dict[Path, str]:
    used = {_uncompressed(found.sidecar.path) for found in traces if found.sidecar}
    return {
        path: f"{printable(path)}: no trace here goes with these notes. X.et.json has X.recording.json."
        for entry in listing.entries
        if entry.kind is Kind.SIDECAR and _uncompressed(path := entry.source.path) not in used
    }


def seems_to_go_with(path: Path, found: TraceFile) -> bool:
    """Whether a file next to the trace is named like a companion, and is no unrelated download."""
    stem = _TRACE_SUFFIXES.sub("", uncompressed_name(found.entry.source.path.name), count=1)
    is_named_alike = re.match(rf"{re.escape(stem)}[._-]", path.name)
    return bool(is_named_alike or (not found.profiles and _PROFILE_NAME.search(path.name)))


def is_named_as_profile(path: Path) -> bool:
    return bool(_PROFILE_NAME.search(path.name))


def _uncompressed(path: Path) -> Path:
    return path.with_name(uncompressed_name(path.name) or path.name)


def _sidecar_path(found: TraceFile) -> Path:
    trace = _uncompressed(found.entry.source.path)
    return trace.with_name(f"{_TRACE_SUFFIXES.sub('', trace.name, count=1)}.recording.json")


def _has_sidecar_name(entry: Entry) -> bool:
    return _uncompressed(entry.source.path).name.endswith(".recording.json")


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
