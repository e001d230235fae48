"""A job: the trace of each rank, and the files that go with it."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from etreplay.errors import InputError
from etreplay.files import StrPath
from etreplay.results.notice import Notice
from etreplay.trace.listing import Entry, Listing, list_beside, list_path
from etreplay.trace.model import Trace
from etreplay.trace.ranks import Found, Profile, assign_ranks, describe_profile, named_rank, trace_pid
from etreplay.trace.read import RankFiles, read_trace
from etreplay.trace.resources import resource_folders
from etreplay.trace.sidecar import belongs, read_sidecar, sidecar_paths
from etreplay.trace.sniff import TRACE_KINDS, Kind
from etreplay.trace.source import Source
from etreplay.trace.text import printable

_SUFFIXES = re.compile(r"(\.(et|json|gz|bz2|xz|tar|tgz|zip))+$")
_RESULT = re.compile(rb'\s*\{\s*"format":\s*\d+,\s*"trace":')
_HOW_TO_RECORD = (
    "Record one with `etreplay record -o DIR -- python train.py`, "
    "or pass torch.profiler.profile an execution_trace_observer."
)


@dataclass
class Job:
    name: str
    path: Path
    files: dict[int, RankFiles]
    warnings: list[Notice] = field(default_factory=list)  # Of the files as a whole; a trace has its own.

    @property
    def ranks(self) -> list[int]:
        return sorted(self.files)

    def read(self, rank: int) -> Trace:
        if rank not in self.files:
            ranks = self.ranks
            have = (
                ", ".join(map(str, ranks))
                if len(ranks) <= 16
                else f"{len(ranks)} from {ranks[0]} to {ranks[-1]}"
            )
            raise InputError(
                f"{printable(self.path)}: there is no trace of rank {rank}. Its ranks are: {have}."
            )
        return read_trace(self.name, self.files[rank])


def open_job(path: StrPath, kineto: StrPath | None = None) -> Job:
    """Find the traces in a file, folder or archive, looking only at the start of each."""
    path = Path(path)
    inside = list_path(path)
    beside = list_beside(path, inside)
    warnings = [*inside.warnings, *(Notice("unreadable_file", str(refusal)) for refusal in inside.refusals)]
    entries = [*inside.entries, *beside.entries]
    profiles = [describe_profile(entry) for entry in entries if entry.kind is Kind.KINETO]
    traces = _traces(inside.entries) or _traces_of_profile(path, inside, beside, warnings)
    if kineto is not None:
        profiles = _named_profiles(Path(kineto))
    _find_companions(traces, entries, profiles)
    by_rank = assign_ranks(traces, printable(path), warnings)
    known_pids = {found.pid for found in _traces(entries)}
    strangers = [profile for profile in profiles if profile.pids.isdisjoint(known_pids)]
    packed: dict[Path, dict[Path, Source]] = defaultdict(dict)
    for name, source in inside.packed_resources.items():
        packed[name.parent][name] = source
    files = {}
    for rank, found in by_rank.items():
        source = found.entry.source
        own = [profile for profile in found.profiles if _rank_of(profile) in (None, found.rank)]
        own = own or (found.profiles if len(by_rank) == 1 else [])
        size = max([max(by_rank) + 1, *(profile.world_size for profile in own if found.pid in profile.pids)])
        files[rank] = RankFiles(source, found.entry.kind, found.rank, size, found.sidecar)
        if kineto is not None and not own:
            own = _stand_ins(profiles, rank, alone=len(by_rank) == 1)
        files[rank].profiles = [profile.source for profile in own]
        files[rank].profiles_named = kineto is not None and bool(own)
        files[rank].strangers = [profile.source for profile in strangers[:1]]
        for folder in resource_folders(source.path):
            files[rank].packed_resources |= packed.get(folder, {})
    return Job(_job_name(path), path, files, warnings)


def _job_name(path: Path) -> str:
    return printable(path.resolve().name if path.is_dir() else _SUFFIXES.sub("", path.name) or path.name)


def _traces(entries: list[Entry]) -> list[Found]:
    return [Found(entry, trace_pid(entry)) for entry in entries if entry.kind in TRACE_KINDS]


def _traces_of_profile(path: Path, inside: Listing, beside: Listing, warnings: list[Notice]) -> list[Found]:
    """What to do when `path` holds no trace. A Kineto file often has its trace beside it."""
    label = printable(path)
    profiles = [describe_profile(entry) for entry in inside.entries if entry.kind is Kind.KINETO]
    if not profiles and inside.refusals:
        raise inside.refusals[0]
    if not profiles and path.is_file() and any(_RESULT.match(entry.head) for entry in inside.entries):
        raise InputError(
            f"{label}: this is a saved result, not a trace. Use `etreplay report` or `etreplay compare`."
        )
    if not profiles:
        raise InputError(f"{label}: {_what_it_is(path, inside)}. {_HOW_TO_RECORD}")
    pids = {pid for profile in profiles for pid in profile.pids}
    traces = [found for found in _traces(beside.entries) if found.pid in pids]
    if not traces:
        what = (
            "it holds only Kineto profiles, which have"
            if path.is_dir()
            else "this is a Kineto profile, which has"
        )
        raise InputError(
            f"{label}: {what} timings but not the tensors that a replay needs, and no Execution Trace "
            f"of the same run lies beside it. {_HOW_TO_RECORD}"
        )
    message = (
        f"{label} is a Kineto profile; using the Execution Trace beside it, {traces[0].entry.source.label}."
    )
    warnings.append(Notice("kineto_given", message))
    return traces


def _what_it_is(path: Path, inside: Listing) -> str:
    if len(inside.entries) != 1 or inside.entries[0].source.path != path:
        return "there is no Execution Trace in it"
    head = inside.entries[0].head
    if not head.strip():
        return "the file is empty, as when a process dies before its observer writes anything"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer and not the trace itself, which `git lfs pull` fetches"
    if re.match(rb'\s*\{\s*"schema"', head):
        return "the file is cut off or damaged before its first node"
    if re.match(rb'\s*\[\s*\{[^{}]*"(comms|compute)"', head):
        return "this is a PARAM basic trace, which is not supported, and not an Execution Trace"
    return "this is not an Execution Trace or a Chakra trace"


def _named_profiles(path: Path) -> list[Profile]:
    profiles = [describe_profile(entry) for entry in list_path(path).entries if entry.kind is Kind.KINETO]
    if not profiles:
        raise InputError(
            f"{printable(path)}: there is no Kineto profile here. "
            "--kineto takes what export_chrome_trace() wrote."
        )
    return profiles


def _find_companions(traces: list[Found], entries: list[Entry], profiles: list[Profile]) -> None:
    sources = {entry.source.path: entry.source for entry in entries}
    by_pid: dict[int | None, list[Profile]] = defaultdict(list)
    for profile in profiles:
        for pid in profile.pids or [None]:
            by_pid[pid].append(profile)
    for found in traces:
        found.sidecar = next(
            (sources[p] for p in sidecar_paths(found.entry.source.path) if p in sources), None
        )
        if found.sidecar and belongs(notes := read_sidecar(found.sidecar), found.pid):
            found.rank = notes.get("rank")
        # Where the start of either file shows no pid, only reading them can tell.
        found.profiles = profiles if found.pid is None else [*by_pid[found.pid], *by_pid[None]]


def _rank_of(profile: Profile) -> int | None:
    return named_rank(profile.source) if profile.rank is None else profile.rank


def _stand_ins(profiles: list[Profile], rank: int, alone: bool) -> list[Profile]:
    """Of the profiles that the user named, those to try for a rank whose own process is in none."""
    ranked = [p for p in profiles if (_rank_of(p) or 0) == rank]
    return ranked or (profiles[:1] if alone else [])
