"""Which transfers of the ranks are one call, and how the ranks' clocks differ."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from statistics import fmean, median
from typing import NamedTuple

from etreplay.core.recorded import Kernel, is_transfer
from etreplay.timeline.model import RankProfile
from etreplay.trace.events import Channel

_GLOO_SEND = "gloo:send"
_CLOCK_ERROR_US = 100.0  # What is left after aligning.


class Member(NamedTuple):
    rank: int
    kernel: Kernel


class Meeting(NamedTuple):
    """Members that could not finish before the last of them had come."""

    members: list[Member]
    is_whole: bool  # No rank of the call lacks a file.


class Met(NamedTuple):
    """A transfer that met other ranks, on its own rank's clock."""

    last_came_us: float
    end_us: float
    is_whole: bool


class _Call(NamedTuple):
    members: list[Member]
    channel: Channel


def find_meetings(profiles: Sequence[RankProfile]) -> tuple[list[Meeting], dict[int, float]]:
    """The meetings, and by rank what turns its clock into the first rank's."""
    calls, world_size = _calls(profiles), max(profile.world_size for profile in profiles)
    offsets_us = _offsets_us(calls, profiles)
    meetings = [
        Meeting(members, len(call.members) >= (call.channel.size or world_size))
        for call in calls
        for members in _together(call.members, offsets_us)
    ]
    return meetings, offsets_us


def meeting_times(meetings: list[Meeting], offsets_us: dict[int, float]) -> dict[int, dict[Kernel, Met]]:
    """By rank. A batch of sends and receives waits for the last of its partners."""
    met: dict[int, dict[Kernel, Met]] = defaultdict(dict)
    for members, is_whole in meetings:
        if len(members) == 1 and not is_whole:
            continue
        came_us = max(kernel.start_us + offsets_us[rank] for rank, kernel in members)
        left_us = min(kernel.end_us + offsets_us[rank] for rank, kernel in members)
        for rank, kernel in members:
            end_us = left_us - offsets_us[rank] if _is_pending(kernel) else kernel.end_us
            others_us, _, were_whole = met[rank].get(kernel, (-inf, inf, True))
            met[rank][kernel] = Met(
                max(came_us - offsets_us[rank], others_us), end_us, is_whole and were_whole
            )
    return met


def _calls(profiles: Sequence[RankProfile]) -> list[_Call]:
    """Calls are counted anew in each step, since the ranks' profiles need not begin at the same one."""
    calls: dict[tuple, _Call] = {}
    for profile in profiles:
        steps, seen = profile.events.steps, Counter[tuple]()
        starts_us = [step.start_us for step in steps]
        for launch in profile.events.runtime:
            for kernel in (each for each in launch.kernels if is_transfer(each.name)):
                begun = bisect_right(starts_us, launch.start_us)
                step = steps[begun - 1].number if begun else None
                for channel in launch.channels or [Channel("all", kernel.name)]:
                    key = step, *_identity(channel, kernel, profile)
                    seen[key] += 1
                    calls.setdefault((*key, seen[key]), _Call([], channel)).members.append(
                        Member(profile.rank, kernel)
                    )
    return list(calls.values())


def _identity(channel: Channel, kernel: Kernel, profile: RankProfile) -> tuple:
    if channel.kind in ("all", "rooted"):
        return channel.group or kernel.name, profile.rank if channel.size == 1 else None
    peer = 1 - profile.rank if channel.peer is None and profile.world_size == 2 else channel.peer
    return (
        (channel.group, profile.rank, peer) if channel.kind == "send" else (channel.group, peer, profile.rank)
    )


def _offsets_us(calls: list[_Call], profiles: Sequence[RankProfile]) -> dict[int, float]:
    """Ranks leave a collective together. Where none links two ranks, their first steps start together."""
    pairs: dict[int, dict[int, list[tuple[Kernel, Kernel]]]] = defaultdict(lambda: defaultdict(list))
    for (first, *others), channel in calls:
        for other in others if channel.kind != "rooted" else ():
            pairs[first.rank][other.rank].append((first.kernel, other.kernel))
            pairs[other.rank][first.rank].append((other.kernel, first.kernel))
    offsets_us: dict[int, float] = {}
    for profile in profiles:
        if profile.rank not in offsets_us:
            offsets_us[profile.rank] = profiles[0].events.steps[0].start_us - profile.events.steps[0].start_us
            reached = [profile.rank]
            for known in reached:
                for rank in sorted(pairs[known].keys() - offsets_us.keys()):
                    offsets_us[rank] = offsets_us[known] + _difference_us(pairs[known][rank])
                    reached.append(rank)
    return offsets_us


def _difference_us(pairs: list[tuple[Kernel, Kernel]]) -> float:
    """The first clock minus the second."""
    if ends_us := [first.end_us - second.end_us for first, second in pairs if not _is_pending(first)]:
        return median(ends_us)
    # The quickest message each way bounds it, as when computers set their clocks.
    least_us = [first.start_us - second.end_us for first, second in pairs if first.name == _GLOO_SEND]
    most_us = [first.end_us - second.start_us for first, second in pairs if first.name != _GLOO_SEND]
    return fmean([*sorted(least_us)[-1:], *sorted(most_us)[:1]])


def _is_pending(kernel: Kernel) -> bool:
    """gloo shows a send or a receive until it is waited for, although it is over once either side has."""
    return kernel.name.startswith((_GLOO_SEND, "gloo:recv"))


def _together(members: list[Member], offsets_us: dict[int, float]) -> Iterator[list[Member]]:
    """A rank that had left before another came did not wait for it: it was a root, or in another group."""
    while members:
        last_us = max(kernel.start_us + offsets_us[rank] for rank, kernel in members) - _CLOCK_ERROR_US
        yield [each for each in members if each.kernel.end_us + offsets_us[each.rank] >= last_us]
        members = [each for each in members if each.kernel.end_us + offsets_us[each.rank] < last_us]
