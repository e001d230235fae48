"""Choosing a job's profiles, where a folder has several for each rank, or some of other processes.

A window is one stretch of the run, which each rank saved in a file of its own.
"""

import math
import re
from collections import defaultdict
from statistics import median_high
from typing import NamedTuple

from etreplay.trace.find.listing import Kind, list_path
from etreplay.trace.find.ranks import Profile, profiles_among, unusable_files
from etreplay.trace.kineto.read import GPU_CATEGORIES, HOST_CATEGORIES, KinetoFile
from etreplay.trace.model import STEP_LABEL
from etreplay.trace.parsing.parsed import Damage
from etreplay.trace.parsing.source import Source

_CAPTURE_FOLDER = "capture_traces"
_MOST_READ = 5
_LABEL_BYTES = 64


class _Contents(NamedTuple):
    is_one_process: bool
    has_kernels: bool
    events: int
    span_us: float


def without_captures(profiles: list[Profile]) -> list[Profile]:
    """A server saves the profile of its graphs' capture beside that of its steps."""
    return [each for each in profiles if each.source.path.parent.name != _CAPTURE_FOLDER] or profiles


def captures_for(profile: Profile, found: list[Profile]) -> list[Source]:
    """Those of its rank. `found` lacks them if the profile's own file was named."""
    folder = profile.source.path.parent / _CAPTURE_FOLDER
    if folder.is_dir():
        listing = list_path(folder)
        found, unreadable = profiles_among(listing.entries), unusable_files(listing)
        # A profile that is cut off within its header looks like any other JSON.
        unknown = (
            e.source.path for e in listing.entries if e.kind is Kind.OTHER and b"schemaVersion" in e.head
        )
        unreadable |= dict.fromkeys(unknown, "")
        damaged = [entry.source for entry in listing.entries if entry.source.path in unreadable]
    else:
        found, damaged = [each for each in found if each.source.path.parent == folder], []
    own = [each for each in found if (each.likely_rank or 0) == (profile.likely_rank or 0)]
    return [*(each.source for each in own or found), *damaged]


def choose_window(profiles: list[Profile], step: int | str | None) -> dict[int, Profile]:
    """One profile for each rank: those with that step, or else a set that is warm and complete."""
    # Beside the ranks of a job, a file without one is a front end's, or a merged copy.
    ranked = [profile for profile in profiles if profile.likely_rank is not None]
    by_rank: dict[int, list[Profile]] = defaultdict(list)
    for profile in ranked or profiles:
        by_rank[profile.likely_rank or 0].append(profile)
    leading = by_rank[min(by_rank)]
    if len(leading) > 1 and isinstance(step, int):
        leading = [profile for profile in leading if _has_step(profile, step)] or leading
    leader = _typical(leading, by_rank) if len(leading) > 1 else leading[0]
    return {
        rank: leader if rank == min(by_rank) else _nearest(leader, by_rank[rank]) for rank in sorted(by_rank)
    }


def _typical(candidates: list[Profile], by_rank: dict[int, list[Profile]]) -> Profile:
    usual_size = median_high(profile.source.size for profile in candidates)
    sampled = sorted(candidates, key=lambda profile: abs(profile.source.size - usual_size))
    read = {profile: _read(profile) for profile in sampled[:_MOST_READ]}
    usual_events = median_high(each.events for each in read.values())

    def merit(profile: Profile) -> tuple[bool, ...]:
        own = read[profile]
        is_whole = all(
            _apart_us(profile, _nearest(profile, each)) <= own.span_us for each in by_rank.values()
        )
        return own.is_one_process, own.has_kernels, 2 * own.events >= usual_events, is_whole

    best = max(map(merit, read))
    sound = [profile for profile in read if merit(profile) == best]
    sound.sort(key=lambda profile: read[profile].span_us / max(read[profile].events, 1))
    return sound[(len(sound) - 1) // 2]


def _read(profile: Profile) -> _Contents:
    pids, events, has_kernels, start_us, end_us = set(), 0, False, math.inf, -math.inf
    for event in KinetoFile(profile.source).events():
        is_kernel = event.category in GPU_CATEGORIES
        if (is_kernel or event.category in HOST_CATEGORIES) and event.start_us + event.duration_us > 0:
            events, has_kernels = events + 1, has_kernels or is_kernel
            start_us, end_us = min(start_us, event.start_us), max(end_us, event.start_us + event.duration_us)
            if event.category == "cpu_op":
                pids.add(event.pid)
    return _Contents(len(pids) == 1, has_kernels, events, max(end_us - start_us, 0.0))


def _has_step(profile: Profile, step: int) -> bool:
    label, tail = re.compile(rf'{STEP_LABEL}{step}"'.encode()), b""
    for chunk in profile.source.text_chunks(Damage("")):
        if label.search(tail + chunk):
            return True
        tail = chunk[-_LABEL_BYTES:]
    return False


def _nearest(leader: Profile, candidates: list[Profile]) -> Profile:
    return min(candidates, key=lambda profile: _apart_us(leader, profile))


def _apart_us(one: Profile, other: Profile) -> float:
    return abs(one.start_us - other.start_us)
