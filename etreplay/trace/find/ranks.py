"""Telling which rank wrote each trace, which no field says, and which profile and sidecar go with it."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.core.files import uncompressed_name, why_unusable
from etreplay.core.notice import Notice
from etreplay.core.text import printable
from etreplay.trace import limits
from etreplay.trace.find.listing import TRACE_KINDS, Entry, Kind, Listing, chakra_header
from etreplay.trace.parsing.parsed import Damage
from etreplay.trace.parsing.scanner import header_value
from etreplay.trace.parsing.source import Source
from etreplay.trace.recording.sidecar import is_from_process, read_sidecar

_NAMED_RANK = re.compile(r"(?<![a-z])(?:global)?(?:rank|worker)[-_. =]?([0-9]{1,7})(?![0-9])", re.IGNORECASE)
_CHAKRA_RANK = re.compile(r"(?:(?<![0-9])|(?=\.[0-9]+\.et))\.([0-9]{1,7})\.(?:et|json)$")
_NUMBER = re.compile(r"[0-9]{1,18}")
_STEP_WORD = re.compile(r"(step|iter|iteration|epoch|run|batch|bs|v)[-_.]?$", re.IGNORECASE)
_PID = re.compile(rb'"pid"\s*:\s*"?(\d{1,18})')
_START = re.compile(rb'"ts"\s*:\s*"?(\d{1,19}(?:\.\d+)?)')
_HOST_EVENT = re.compile(rb'"cat"\s*:\s*"(?:cpu_op|user_annotation|Operator)"', re.IGNORECASE)
# In record_param_comms: the world group, or an old trace's unnamed one, then the caller's own rank.
_OWN_RANK = re.compile(rb'(?:"default_pg"\s*\]|\d)\s*,\s*(\d{1,7})\s*,\s*\Z')
_ALL_REDUCE = b'"allreduce"'
_SEARCHED_CHUNKS = 64
_LISTED = 6
_TRACE_SUFFIXES = re.compile(r"(\.et)?(\.json)?$", re.IGNORECASE)
_DATA_NAME = re.compile(r"\.(json|et|tar|tgz|zip)$", re.IGNORECASE)
_RECORDED_NAME = re.compile(
    r"[._-](et|kineto|pt\.trace|recording)(\.json)?$|^(et|kineto)\.json$", re.IGNORECASE
)
_PROFILE_NAME = re.compile(r"kineto|prof|pt\.trace", re.IGNORECASE)


@dataclass(frozen=True)
class Profile:
    """What the start of a Kineto file tells."""

    source: Source
    pids: frozenset[int]  # Empty if the start does not show them.
    rank: int | None
    world_size: int
    start_us: float  # Of some early event, or 0.

    @property
    def likely_rank(self) -> int | None:
        return named_rank(self.source) if self.rank is None else self.rank


@dataclass
class TraceFile:
    """A trace, with what is known of it before it is read."""

    entry: Entry
    pid: int | None
    rank: int | None = None
    sidecar: Source | None = None
    profiles: list[Profile] = field(default_factory=list)


def trace_pid(entry: Entry) -> int | None:
    if entry.kind is Kind.CHAKRA:
        pid = (chakra_header(entry.head) or {}).get("pid")
        return pid if type(pid) is int else None
    found = _PID.search(entry.head.partition(b'"nodes"')[0]) if entry.kind is Kind.ET else None
    return int(found[1]) if found else None


def profiles_among(entries: list[Entry]) -> list[Profile]:
    return [_describe_profile(entry) for entry in entries if entry.kind is Kind.KINETO]


def _describe_profile(entry: Entry) -> Profile:
    info = header_value(entry.head, "distributedInfo")
    if not isinstance(info, dict):  # The table of groups in it may reach past the head.
        text = entry.head.partition(b'"distributedInfo"')[2][:200]
        info = {key: header_value(text, key) for key in ("rank", "world_size")}
    rank, size = (
        n if type(n := info.get(key)) is int and 0 <= n < limits.WORLD_SIZE else None
        for key in ("rank", "world_size")
    )
    pids = map(int, _PID.findall(entry.head)) if _HOST_EVENT.search(entry.head) else ()
    start = _START.search(entry.head)
    epoch_ns = header_value(entry.head, "baseTimeNanoseconds")
    start_us = (float(start[1]) if start else 0.0) + (epoch_ns / 1e3 if type(epoch_ns) is int else 0.0)
    return Profile(entry.source, frozenset(pids), rank, size or 1, start_us)


def named_rank(source: Source) -> int | None:
    path = source.path
    found = (
        _NAMED_RANK.search(path.name)
        or _CHAKRA_RANK.search(uncompressed_name(path.name))
        or _NAMED_RANK.search(path.parent.name)
    )
    return int(found[1]) if found and int(found[1]) < limits.WORLD_SIZE else None


def is_named_for_a_rank(source: Source) -> bool:
    name = uncompressed_name(source.path.name)
    return bool(_NAMED_RANK.search(name) or _CHAKRA_RANK.search(name))


def assign_ranks(traces: list[TraceFile], label: str, warnings: list[Notice]) -> dict[int, TraceFile]:
    """One trace for each rank. Trusted in this order: sidecar, profile, file name, an all-reduce."""
    for found in traces:
        ranks = {profile.rank for profile in found.profiles if found.pid in profile.pids} - {None}
        if found.rank is None:
            found.rank = ranks.pop() if len(ranks) == 1 else named_rank(found.entry.source)
    if any(found.rank is None for found in traces):
        numbered = _ranks_by_numbering(traces)
        for index, found in enumerate(traces):
            if found.rank is None:
                found.rank = numbered[index] if numbered else _rank_in_content(found.entry)
    by_rank: dict[int, list[TraceFile]] = {}
    for found in traces:
        by_rank.setdefault(found.rank or 0, []).append(found)
    return {rank: _choose_trace(candidates, label, warnings) for rank, candidates in sorted(by_rank.items())}


def _ranks_by_numbering(traces: list[TraceFile]) -> list[int] | None:
    """Ranks from the number in which the file names differ, if it is too small to be a pid or a date."""
    paths = [uncompressed_name(str(found.entry.source.path)) for found in traces]
    pids = Counter(found.pid for found in traces if found.pid is not None)
    if len(paths) < 2 or len({_NUMBER.sub("#", path) for path in paths}) > 1:
        return None
    options = []
    for column in zip(*map(_NUMBER.finditer, paths), strict=True):
        numbers = [int(number[0]) for number in column]
        counts_steps = _STEP_WORD.search(paths[0], 0, column[0].start())
        is_pid = all(number == found.pid for number, found in zip(numbers, traces, strict=True))
        is_small = max(numbers) < 16 * len(numbers)
        if len(set(numbers)) == len(numbers) and is_small and not (counts_steps or is_pid):
            options.append(numbers)
    is_distributed = any(b"c10d" in f.entry.head or b"process_group" in f.entry.head for f in traces)
    if len(pids) == 1 and pids.total() > 1 and not is_distributed:
        return None  # Several recordings by one process.
    return min(options, key=max, default=None)


def _rank_in_content(entry: Entry) -> int | None:
    has_table = b"process_group:init" in entry.head
    predates_table = re.search(rb'"schema"\s*:\s*"1\.0\.', entry.head)
    if entry.kind is not Kind.ET or not (has_table or predates_table):
        return None
    for chunk in islice(entry.source.text_chunks(Damage("")), _SEARCHED_CHUNKS):
        position = 0
        while (position := chunk.find(_ALL_REDUCE, position + 1)) > 0:
            found = _OWN_RANK.search(chunk[max(0, position - 200) : position])
            if found and int(found[1]) < limits.WORLD_SIZE:
                return int(found[1])
    return None


def _choose_trace(candidates: list[TraceFile], label: str, warnings: list[Notice]) -> TraceFile:
    """One of a rank's traces: an original rather than its conversion. Otherwise the user must choose."""
    candidates.sort(key=lambda f: (TRACE_KINDS.index(f.entry.kind), _is_linked(f), -f.entry.source.size))
    best = candidates[0]
    if len(candidates) == 1:
        return best
    same_kind = [
        f for f in candidates[1:] if (f.entry.kind, _is_linked(f)) == (best.entry.kind, _is_linked(best))
    ]
    copies = all(found.entry.head == best.entry.head for found in same_kind)
    one_archive = best.entry.source.archive and all(
        f.entry.source.archive == best.entry.source.archive for f in same_kind
    )
    unrelated = any(None not in (f.pid, best.pid) and f.pid != best.pid for f in candidates)
    names = ", ".join(found.entry.source.label for found in candidates[:_LISTED])
    if len(candidates) > _LISTED:
        names += ", ..."
    if unrelated or not (copies or one_archive):
        raise InputError(
            f"{label}: it holds several traces that are not the ranks of one job: {names}. "
            "Name one of them, or put rank0, rank1 and so on in their names."
        )
    warnings.append(Notice("several_traces", f"{label}: of {names}, only the first is used."))
    return best


def _is_linked(found: TraceFile) -> bool:
    return found.entry.kind is Kind.ET and bool(re.search(rb'"(?:inclusive_)?dur"\s*:', found.entry.head))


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
