"""A job: the trace of each rank, and the files that go with it."""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from etreplay.core.collector import long_lived
from etreplay.core.errors import InputError
from etreplay.core.files import FINISHED_DRAFT, StrPath, uncompressed_name, why_unusable
from etreplay.core.notice import Notice
from etreplay.core.progress import progress
from etreplay.core.side_by_side import side_by_side
from etreplay.core.text import printable
from etreplay.trace.et.resources import Resources, resource_folders
from etreplay.trace.find.chakra_groups import ChakraGroups
from etreplay.trace.find.listing import TRACE_KINDS, Entry, Kind, Listing, list_beside, list_path
from etreplay.trace.find.profile_windows import captures_for, choose_window, without_captures
from etreplay.trace.find.ranks import (
    Profile,
    TraceFile,
    assign_ranks,
    attach_profiles,
    attach_sidecars,
    is_named_as_profile,
    is_named_for_a_rank,
    named_rank,
    profiles_among,
    seems_to_go_with,
    trace_pid,
    unusable_files,
    unused_sidecars,
)
from etreplay.trace.loop import default_steps
from etreplay.trace.model import Node, Trace
from etreplay.trace.parsing.source import Source
from etreplay.trace.read import RankFiles, read_nodes, read_trace, stands_for_profile
from etreplay.trace.recording.authorship import RESULT
from etreplay.trace.recording.sidecar import is_recorded_with, read_sidecar, timed_mode
from etreplay.trace.steps import labelled_steps

Found = TypeVar("Found")

_SUFFIXES = re.compile(r"(\.(et|json|tar|tgz|zip|kineto|pt\.trace))+$")
_HOW_TO_RECORD = (
    "Record one with `etreplay record -o DIR -- python train.py`, "
    "or pass torch.profiler.profile an execution_trace_observer."
)


@dataclass
class Job:
    """The files of all ranks. `open_job`, with the same arguments, opens it again in another process."""

    name: str
    path: Path
    kineto: Path | None  # The profile that the user named.
    files: dict[int, RankFiles]
    groups: ChakraGroups
    inputs: list[Path]  # The files on disk that no output may replace.
    warnings: list[Notice]  # Of the files as a whole; a trace has its own.
    unreadable: list[str]  # Why each file that looks like a part of the job could not be used.
    has_other_steps: bool = False  # In profiles that were not chosen.
    _latest: tuple[int, Trace] | None = None
    steps: list[int] | None = None  # Those that all ranks take by default, once they are known.

    @property
    def ranks(self) -> list[int]:
        return sorted(self.files)

    @property
    def is_folder_of_ranks(self) -> bool:
        """Whether it was meant to hold a whole job, however few files it has now."""
        return self.path.is_dir() and all(is_named_for_a_rank(f.source) for f in self.files.values())

    @property
    def timed_mode(self) -> str | None:
        """The mode that the original was timed in, if its ops were traced in another."""
        files = self.files[self.ranks[0]]
        if files.kind is Kind.KINETO:
            return self.read().timed_mode
        notes = read_sidecar(files.sidecar) if files.sidecar else {}
        return timed_mode(notes) or ("cuda-graph" if notes.get("graphs") is True else None)

    def read(self, rank: int | None = None) -> Trace:
        """A rank's trace, by default the first. Only the latest is cached: all may not fit in memory."""
        rank = self.ranks[0] if rank is None else rank
        if self._latest is None or self._latest[0] != rank:
            self._latest = None
            self._latest = rank, self._read(rank)
        return self._latest[1]

    def forget(self) -> None:
        """Free the cached trace, if it was read since the collector last looked. Its nodes form cycles."""
        self._latest = None
        gc.collect(0)

    def for_each_rank(
        self, work: Callable[[int], Found], label: str, ranks: Sequence[int] = (), may_fork: bool = False
    ) -> list[Found]:
        """With `may_fork`, the work must be fit for `side_by_side`."""
        ranks = ranks or self.ranks

        def one(rank: int) -> Found:
            found = work(rank)
            if len(ranks) > 1:
                self.forget()
            return found

        with long_lived():
            each = side_by_side(one, ranks) if may_fork else map(one, ranks)
            return list(progress(each, label, total=len(ranks), unit="rank"))

    def _read(self, rank: int) -> Trace:
        if rank not in self.files:
            ranks = self.ranks
            have = ", ".join(map(str, ranks))
            if len(ranks) > 16:
                have = f"{len(ranks)} from {ranks[0]} to {ranks[-1]}"
            raise InputError(
                f"{printable(self.path)}: there is no trace of rank {rank}. Its ranks are: {have}."
            )
        trace = read_trace(self.name, self.files[rank])
        if self.files[rank].kind not in (Kind.ET, Kind.KINETO):
            self.groups.add_to(trace)
        if self.steps is None and len(self.files) > 1 and len(sizes := labelled_steps(trace)) > 1:
            first = self.ranks[0]
            leading = trace if rank == first else read_trace(self.name, self.files[first])
            self.steps = default_steps(leading, labelled_steps(leading) or sizes)
        trace.job_steps = self.steps or ()
        return trace

    def with_step(self, step: int | str | None) -> "Job":
        return open_job(self.path, self.kineto, step) if self.has_other_steps and step is not None else self


def open_job(path: StrPath, kineto: StrPath | None = None, step: int | str | None = None) -> Job:
    """Find the traces in a file, folder or archive. Where their starts do not tell which, it reads some."""
    path = Path(path)
    inside = list_path(path)
    beside = list_beside(path, inside)
    warnings = [Notice("salvaged", message) for message in inside.cut_off]
    entries = [*inside.entries, *beside.entries]
    profiles = profiles_among(entries)
    if not (traces := _traces(inside.entries)):
        traces = _traces_of_profile(path, inside, beside, warnings)
        profiles = profiles_among(inside.entries)
    if not traces:
        return _job_of_profiles(path, kineto, inside, profiles, warnings, step)
    if kineto is not None:
        profiles = _named_profiles(Path(kineto))
    all_traces = _traces(entries)
    attach_profiles(traces, profiles)
    attach_sidecars(traces, all_traces, entries)
    unusable = _unusable(traces, inside, beside)
    warnings += [Notice("unreadable_file", message) for message in unusable.values()]
    if path.is_dir() and any(path.glob(f"{FINISHED_DRAFT}*")):
        message = (
            f"{printable(path)}: a newer recording into it did not finish on every rank, so this is the "
            "older one. If the ranks write to different machines, record into an empty folder."
        )
        warnings.append(Notice("older_recording", message))
    by_rank = assign_ranks(traces, printable(path), warnings)
    known_pids = {found.pid for found in all_traces}
    unrelated_profiles = [profile for profile in profiles if profile.pids.isdisjoint(known_pids)]
    packed: dict[Path, dict[Path, Source]] = defaultdict(dict)
    for name, source in inside.packed_resources.items():
        packed[name.parent][name] = source
    files = {}
    for rank, found in by_rank.items():
        source = found.entry.source
        own = [profile for profile in found.profiles if profile.likely_rank in (None, found.rank)]
        own = own or (found.profiles if len(by_rank) == 1 else [])
        size = max([max(by_rank) + 1, *(profile.world_size for profile in own if found.pid in profile.pids)])
        files[rank] = RankFiles(source, found.entry.kind, found.rank, size, found.sidecar)
        if kineto is not None and not own:
            own = _fallback_profiles(profiles, rank, alone=len(by_rank) == 1)
        files[rank].profiles = [profile.source for profile in own]
        files[rank].profiles_named = kineto is not None and bool(own)
        files[rank].unrelated_profiles = [profile.source for profile in unrelated_profiles[:1]]
        files[rank].is_from_cut_archive = bool(inside.cut_off)
        for folder in resource_folders(source.path):
            files[rank].packed_resources |= packed.get(folder, {})
    lists = [entry.source for entry in entries if entry.kind is Kind.GROUPS]
    groups = ChakraGroups(lists, partial(_nodes_by_rank, by_rank, beside.entries))
    inputs = [path, *unusable, *_files_read(files, entries, profiles if kineto else [])]
    named = Path(kineto) if kineto else None
    return Job(_job_name(path), path, named, files, groups, inputs, warnings, list(unusable.values()))


def input_files(path: StrPath, kineto: StrPath | None = None) -> list[Path]:
    """The files that no output may overwrite, even if `path` holds no job that can be opened."""
    with suppress(InputError):
        return open_job(path, kineto).inputs
    found = [Path(named) for named in (path, kineto) if named]
    for named in tuple(found):
        with suppress(InputError):
            listing = list_path(named)
            found += unusable_files(listing)
            found += [entry.source.on_disk.path for entry in listing.entries if entry.kind is not Kind.OTHER]
    return found


def _files_read(files: dict[int, RankFiles], entries: list[Entry], named: list[Profile]) -> set[Path]:
    """The job's files on disk, including the traces and sidecars of ranks that were not asked for."""
    is_chakra = any(own.kind is not Kind.ET for own in files.values())
    kinds = (Kind.ET, Kind.SIDECAR, Kind.GROUPS) if is_chakra else (Kind.ET, Kind.SIDECAR)
    sources: list[Source | None] = [entry.source for entry in entries if entry.kind in kinds]
    sources += [profile.source for profile in named]
    for own in files.values():
        sources += [own.source, own.sidecar, *own.profiles, *Resources(own.source, {}).sources()]
    return {source.on_disk.path for source in sources if source}


def _unusable(traces: list[TraceFile], inside: Listing, beside: Listing) -> dict[Path, str]:
    near = {
        path: message for path, message in unusable_files(beside).items() if seems_to_go_with(path, traces[0])
    }
    return unused_sidecars(traces, inside) | unusable_files(inside) | near


def _nodes_by_rank(by_rank: dict[int, TraceFile], beside: list[Entry]) -> Iterator[tuple[int, list[Node]]]:
    """Every rank's nodes, even if only one rank's file was named: X.0.et has X.1.et beside it."""
    entries = {rank: found.entry for rank, found in by_rank.items()}
    patterns = {re.sub(r"\d+", "#", entry.source.path.name) for entry in entries.values()}
    for entry in beside:
        is_sibling = entry.kind in TRACE_KINDS and re.sub(r"\d+", "#", entry.source.path.name) in patterns
        if is_sibling and (rank := named_rank(entry.source)) is not None:
            entries.setdefault(rank, entry)
    return ((rank, read_nodes(entry.source, entry.kind)) for rank, entry in entries.items())


def _job_name(path: Path) -> str:
    name = _SUFFIXES.sub("", uncompressed_name(path.name)) or path.name
    return printable(path.resolve().name if path.is_dir() else name)


def _traces(entries: list[Entry]) -> list[TraceFile]:
    return [TraceFile(entry, trace_pid(entry)) for entry in entries if entry.kind in TRACE_KINDS]


def _traces_of_profile(
    path: Path, inside: Listing, beside: Listing, warnings: list[Notice]
) -> list[TraceFile]:
    """The traces beside `path`, if any, where it is a Kineto profile. Otherwise raises, saying what it is."""
    label = printable(path)
    profiles = profiles_among(inside.entries)
    unusable = unusable_files(inside)
    lacks_only_profiles = profiles and all(map(is_named_as_profile, unusable))
    if unusable and path not in unusable and not lacks_only_profiles:
        listed = " ".join(list(unusable.values())[:3])
        raise InputError(
            f"{label}: it holds no trace that can be read. {len(unusable):,} file(s) cannot: {listed}"
        )
    if not profiles and path.is_file() and any(RESULT.match(entry.head) for entry in inside.entries):
        raise InputError(
            f"{label}: this is a saved result, not a trace. Use `etreplay report` or `etreplay compare`."
        )
    if not profiles:
        raise InputError(f"{label}: {_what_it_is(path, inside)}")
    nearby = _traces(beside.entries)
    attach_sidecars(nearby, nearby, beside.entries)
    traces = [found for found in nearby if any(_is_one_run(found, profile) for profile in profiles)]
    if not traces:
        for other, message in unusable_files(beside).items():
            if other.name.partition(".")[0] == path.name.partition(".")[0]:
                raise InputError(f"{label}: the trace beside this Kineto profile cannot be read. {message}")
        return []
    message = (
        f"{label} is a Kineto profile; using the Execution Trace beside it, {traces[0].entry.source.label}."
    )
    warnings.append(Notice("kineto_given", message))
    return traces


def _is_one_run(found: TraceFile, profile: Profile) -> bool:
    source = found.entry.source
    if found.pid not in profile.pids:
        return False
    is_recorded = found.sidecar and is_recorded_with(profile.source, source.path)
    return bool(is_recorded) or stands_for_profile(source, found.entry.kind, profile.source)


def _job_of_profiles(
    path: Path,
    kineto: StrPath | None,
    inside: Listing,
    profiles: list[Profile],
    warnings: list[Notice],
    step: int | str | None,
) -> Job:
    label = printable(path)
    if kineto is not None:
        raise InputError(
            f"{label}: this is a Kineto profile, which has its own times. --kineto goes with an Execution "
            "Trace; leave it out."
        )
    found, profiles = profiles, without_captures(profiles)
    window, files = choose_window(profiles, step), {}
    for rank, profile in window.items():
        size = max(profile.world_size, max(window) + 1)
        files[rank] = RankFiles(profile.source, Kind.KINETO, profile.likely_rank, size)
        files[rank].is_from_cut_archive = bool(inside.cut_off)
        files[rank].captures = captures_for(profile, found)
    sources = [*(each.source for each in found), *(each for own in files.values() for each in own.captures)]
    if has_others := len(profiles) > len(window):
        message = (
            f"{label} holds {len(profiles):,} profiles. The job is taken to be that of "
            f"{window[min(window)].source.label}; name a file or give --step for another."
        )
        warnings.append(Notice("several_profiles", message))
    unusable = unusable_files(inside)
    warnings += [Notice("unreadable_file", message) for message in unusable.values()]
    inputs = [path, *unusable, *(source.on_disk.path for source in sources)]
    groups = ChakraGroups([], lambda: iter(()))
    return Job(
        _job_name(path), path, None, files, groups, inputs, warnings, list(unusable.values()), has_others
    )


def _what_it_is(path: Path, inside: Listing) -> str:
    if len(inside.entries) != 1 or inside.entries[0].source.path != path:
        return f"there is no Execution Trace in it. {_HOW_TO_RECORD}"
    kind, head = inside.entries[0].kind, inside.entries[0].head
    if cause := why_unusable(head):
        return f"{cause}." if head.strip() else f"{cause}. {_HOW_TO_RECORD}"
    if len(head) < 256 and inside.entries[0].source.is_cut_off():
        return "its compressed data is cut off or damaged. Copy or pack it again."
    if kind in (Kind.SIDECAR, Kind.GROUPS):
        return f"this is no trace, but the {kind.value} for one. Name the trace, or the folder."
    if re.match(rb'\s*\{\s*"schema"', head):
        return f"the file is cut off or damaged before its first node. {_HOW_TO_RECORD}"
    if re.match(rb'\s*\[\s*\{[^{}]*"(comms|compute)"', head):
        return f"this is a PARAM basic trace, which is not supported. {_HOW_TO_RECORD}"
    return f"this is not an Execution Trace or a Chakra trace. {_HOW_TO_RECORD}"


def _named_profiles(path: Path) -> list[Profile]:
    listing = list_path(path)
    profiles = profiles_among(listing.entries)
    if not profiles and (unusable := unusable_files(listing)):
        raise InputError(next(iter(unusable.values())))
    if not profiles:
        raise InputError(
            f"{printable(path)}: there is no Kineto profile here. "
            "--kineto takes what export_chrome_trace() wrote."
        )
    return profiles


def _fallback_profiles(profiles: list[Profile], rank: int, alone: bool) -> list[Profile]:
    """Of the profiles that the user named, those to try for a rank whose own process is in none."""
    ranked = [profile for profile in profiles if (profile.likely_rank or 0) == rank]
    return ranked or (profiles[:1] if alone else [])
