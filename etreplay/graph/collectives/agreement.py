"""Agreeing, before anything runs, on each call's group and partners, and checking that no rank would hang."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import log2

from etreplay.core.collectives import POINT_TO_POINT, REDUCING, Agreement, Terms
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.recorded import Group
from etreplay.core.text import first_few, name_ranks
from etreplay.graph.collectives.schedule import Issue, Schedule

_ADVICE = "Check that all traces are of one job and one step, or replay one rank alone with --rank N."
_GUESSED = ". The traces do not name their groups, and the guess may be wrong; `etreplay record` saves them"

# How many bits a value of about 1 may grow by.
_HEADROOM = {"float16": 10, "bfloat16": 100, "float32": 100, "float64": 100}


class Grouping:
    """Groups are numbered once for the whole job, so that nothing hashes a long list of ranks twice."""

    def __init__(self, schedules: Mapping[int, Schedule]) -> None:
        keys = {rank: [(group.ranks, group.name) for group in s.groups] for rank, s in schedules.items()}
        ordered = sorted({key for own in keys.values() for key in own}, key=lambda key: (-len(key[0]), key))
        numbers = {key: number for number, key in enumerate(ordered)}
        self.groups = [Group(name, "", ranks, "") for ranks, name in ordered]
        self.chosen: dict[int, dict[int, int]] = {rank: {} for rank in schedules}  # By rank, then node.
        self.guessed: list[tuple[int, Issue]] = []
        self._issues: dict[int, list[Issue]] = {}
        for rank, schedule in schedules.items():
            own = [numbers[key] for key in keys[rank]]
            issues = (event for event in schedule.events if isinstance(event, Issue))
            self._issues[rank] = [i._replace(groups=tuple(own[at] for at in i.groups)) for i in issues]
        if any(len(issue.groups) > 1 for issues in self._issues.values() for issue in issues):
            self._infer_collectives()
            self._infer_transfers()
        for rank, all_issues in self._issues.items():
            for issue in all_issues:
                self.chosen[rank].setdefault(issue.node, issue.groups[0])

    def _infer_collectives(self) -> None:
        """Take, again and again, a group whose members all have the same call next in line."""
        unassigned = _Unassigned(self._issues, self.groups)
        while key := unassigned.next_call():
            first = min(unassigned.ready[key])
            if unassigned.is_ambiguous(key):
                self.guessed.append((first, unassigned.queues[first][0]))
            for rank, issue in unassigned.take(key):
                self.chosen[rank][issue.node] = key[0]

    def _infer_transfers(self) -> None:
        """A peer is a rank within the group, so a send fits only a group in which its receive points back."""
        receives: dict[tuple, deque[Issue]] = defaultdict(deque)
        for rank, issues in self._issues.items():
            for issue in issues:
                for group, peer in self._peers(issue) if issue.kind == "recv" else ():
                    receives[group, peer, rank, issue.tag].append(issue)
        for rank, issues in self._issues.items():
            for send in (issue for issue in issues if issue.kind == "send"):
                fits = []
                for group, peer in self._peers(send):
                    queue = receives[group, rank, peer, send.tag]
                    while queue and queue[0].node in self.chosen[peer]:
                        queue.popleft()
                    if queue and (queue[0].size, queue[0].dtype) == (send.size, send.dtype):
                        fits.append((group, peer, queue[0]))
                if fits:
                    group, peer, receive = fits[0]
                    self.chosen[rank][send.node] = self.chosen[peer][receive.node] = group
                if len({peer for _, peer, _ in fits}) > 1:
                    self.guessed.append((rank, send))

    def _peers(self, issue: Issue) -> list[tuple[int, int]]:
        peer = issue.peer
        members = [(group, self.groups[group].ranks) for group in issue.groups]
        return [
            (group, ranks[peer]) for group, ranks in members if peer is not None and 0 <= peer < len(ranks)
        ]


class _Unassigned:
    """The collectives that have no group yet. A key is a group's number and what a call looks like."""

    def __init__(self, issues: dict[int, list[Issue]], groups: list[Group]) -> None:
        self._sizes = [len(group.ranks) for group in groups]
        self.queues = {
            rank: deque(issue for issue in own if issue.kind not in POINT_TO_POINT)
            for rank, own in issues.items()
        }
        self.ready: dict[tuple, set[int]] = defaultdict(set)  # The ranks that could make that call next,
        self._left: dict[tuple, Counter[int]] = defaultdict(Counter)  # and those that could at all.
        self._complete: list[tuple[int, int, tuple]] = []  # A heap; the largest group has number 0.
        self._put_off: dict[tuple, None] = {}
        self._turns = count()
        for rank, queue in self.queues.items():
            for key in (key for issue in queue for key in _keys(issue)):
                self._left[key][rank] += 1
        for rank in self.queues:
            self._enter(rank)

    def next_call(self) -> tuple | None:
        """The largest, but last of all one that might belong to a larger group whose members are behind."""
        while self._complete:
            key = heappop(self._complete)[2]
            if self._is_complete(key):
                if not self._may_be_larger(key):
                    return key
                self._put_off[key] = None
        self._put_off = dict.fromkeys(filter(self._is_complete, self._put_off))
        sure = (key for key in self._put_off if not self._may_be_larger(key))
        return next(sure, None) or min(self._put_off, key=lambda key: key[0], default=None)

    def is_ambiguous(self, key: tuple) -> bool:
        """Whether all members of another group have such a call left, be it next in line or not."""
        # A group of one rank fits any call, even one whose partners' traces have lost theirs.
        alone = self._sizes[key[0]] == 1
        return any(alone or len(self._left[each]) == self._sizes[each[0]] for each in self._alternatives(key))

    def take(self, key: tuple) -> list[tuple[int, Issue]]:
        taken = [(rank, self.queues[rank].popleft()) for rank in sorted(self.ready[key])]
        for rank, issue in taken:
            for each in _keys(issue):
                self.ready[each].discard(rank)
                self._left[each][rank] -= 1
                if not self._left[each][rank]:
                    del self._left[each][rank]
        for rank, _ in taken:
            self._enter(rank)
        return taken

    def _enter(self, rank: int) -> None:
        for key in _keys(self.queues[rank][0]) if self.queues[rank] else ():
            self.ready[key].add(rank)
            if self._is_complete(key):
                heappush(self._complete, (key[0], next(self._turns), key))

    def _is_complete(self, key: tuple) -> bool:
        return len(self.ready[key]) == self._sizes[key[0]]

    def _alternatives(self, key: tuple) -> set[tuple]:
        return {each for rank in self.ready[key] for each in _keys(self.queues[rank][0])} - {key}

    def _may_be_larger(self, key: tuple) -> bool:
        sizes = self._sizes
        return any(
            len(self._left[each]) == sizes[each[0]] > sizes[key[0]] for each in self._alternatives(key)
        )


def _keys(issue: Issue) -> list[tuple]:
    size = () if issue.kind == "all_to_all" else issue.size
    return [(group, issue.form, issue.dtype, size, issue.peer) for group in issue.groups]


@dataclass
class _Match:
    """The calls of several ranks that complete together."""

    calls: dict[int, Issue]
    absent: int = 0
    blocked: list[int] = field(default_factory=list)


class _DisagreementError(Exception):
    pass


def agree(schedules: Mapping[int, Schedule], job: str) -> Agreement:
    """Takes time in proportion to the number of calls. Raises InputError naming ranks and nodes."""
    if any(type(event) is Issue and event.likely for own in schedules.values() for event in own.events):
        with suppress(_DisagreementError):  # The hints may be wrong.
            return _agree({rank: _narrowed(schedule) for rank, schedule in schedules.items()})
    try:
        return _agree(schedules)
    except _DisagreementError as error:
        raise InputError(f"{job}: the ranks would hang: {error}. {_ADVICE}") from None


def _narrowed(schedule: Schedule) -> Schedule:
    events = [
        event._replace(groups=event.likely) if isinstance(event, Issue) and event.likely else event
        for event in schedule.events
    ]
    return schedule._replace(events=events)


def _agree(schedules: Mapping[int, Schedule]) -> Agreement:
    grouping = Grouping(schedules)
    try:
        completed = _simulate(schedules, _match(schedules, grouping))
    except _DisagreementError as error:
        raise _DisagreementError(f"{error}{_GUESSED if grouping.guessed else ''}") from None
    used = sorted({group for chosen in grouping.chosen.values() for group in chosen.values()})
    positions = {group: position for position, group in enumerate(used)}
    groups = [grouping.groups[group] for group in used]
    agreement = Agreement(groups, set(), {rank: {} for rank in schedules}, _guessed_groups(grouping))
    for match in completed:
        rank, issue = next(iter(match.calls.items()))
        terms = _terms_of(match, positions[grouping.chosen[rank][issue.node]])
        if issue.kind in POINT_TO_POINT:
            agreement.transfer_groups.add(terms.group)
        for rank, issue in match.calls.items():
            agreement.terms[rank][issue.node] = terms
    return agreement


def _terms_of(match: _Match, group: int) -> Terms:
    calls = match.calls.values()
    first_rank, first = next(iter(match.calls.items()))
    if first.kind in POINT_TO_POINT:
        return Terms(group, source=first_rank)
    if first.kind == "all_to_all":
        if first.form == "all_to_all":
            return Terms(group, uneven=len({count for issue in calls for count in issue.sends}) > 1)
        return Terms(group, uneven=any(issue.sends for issue in calls))
    if first.kind not in REDUCING:
        return Terms(group)
    if recorded := next((issue.reduce_op for issue in calls if issue.reduce_op), None):
        return Terms(group, recorded)
    growth = max(issue.depth for issue in calls) * log2(len(calls))
    overflows = growth > _HEADROOM.get(first.dtype or "", growth)
    return Terms(group, "max" if overflows else "sum", overflows)


def _guessed_groups(grouping: Grouping) -> list[Notice]:
    if not grouping.guessed:
        return []
    rank, issue = grouping.guessed[0]
    message = (
        f"The trace does not name the group of {len(grouping.guessed)} collective(s), so the largest that "
        f"fits was taken (first: rank {rank}, node {issue.node}). `etreplay record` saves the groups."
    )
    return [Notice("guessed_group", message)]


def _match(schedules: Mapping[int, Schedule], grouping: Grouping) -> dict[tuple[int, int], _Match]:
    """The n-th call of each member on a group meet, as do the n-th send and receive between two ranks."""
    queues: dict[tuple, dict[int, list[Issue]]] = defaultdict(lambda: defaultdict(list))
    from_anyone: dict[tuple, deque[Issue]] = defaultdict(deque)
    for rank, schedule in schedules.items():
        for issue in (event for event in schedule.events if isinstance(event, Issue)):
            group = grouping.chosen[rank][issue.node]
            members = grouping.groups[group].ranks
            if issue.peer is not None and not 0 <= issue.peer < len(members):
                raise _DisagreementError(
                    f"{_call(rank, issue)} names member {issue.peer} of {name_ranks(members)}"
                )
            if issue.kind not in POINT_TO_POINT:
                queues[group,][rank].append(issue)
            elif issue.peer is None:
                from_anyone[group, rank, issue.tag].append(issue)
            else:
                pair = (rank, members[issue.peer]) if issue.kind == "send" else (members[issue.peer], rank)
                queues[(group, issue.tag, *pair)][rank].append(issue)
    matches = {}
    for key, calls in queues.items():
        members = grouping.groups[key[0]].ranks if len(key) == 1 else key[2:]
        if len(key) > 1:
            _assign_any_source(from_anyone[key[0], key[3], key[1]], calls[key[2]], calls[key[3]])
        for match in _match_in_order(members, calls, schedules):
            matches.update({(rank, issue.node): match for rank, issue in match.calls.items()})
    for (_, rank, _), spare in from_anyone.items():
        if spare:
            raise _DisagreementError(f"no rank sends to {_call(rank, spare[0])}")
    return matches


def _assign_any_source(from_anyone: deque[Issue], sends: list[Issue], receives: list[Issue]) -> None:
    """Give each send that no receive names the first receive from any source that is of its size."""
    for turn, send in enumerate(sends):
        if not from_anyone or len(receives) >= len(sends):
            return
        if turn >= len(receives) or _signature(receives[turn]) != _signature(send):
            fitting = next(
                (each for each in from_anyone if _signature(each) == _signature(send)), from_anyone[0]
            )
            from_anyone.remove(fitting)
            receives.insert(turn, fitting)


def _match_in_order(
    members: tuple[int, ...], calls: dict[int, list[Issue]], schedules: Mapping[int, Schedule]
) -> list[_Match]:
    busiest = max(calls, key=lambda rank: len(calls[rank]))
    if missing := [rank for rank in members if rank not in schedules]:
        raise _DisagreementError(
            f"{_call(busiest, calls[busiest][0])} needs {name_ranks(missing)}, with no trace"
        )
    if outsiders := sorted(calls.keys() - set(members)):
        rank = outsiders[0]
        raise _DisagreementError(f"{_call(rank, calls[rank][0])} is on a group of {name_ranks(members)} only")
    matches = []
    for turn, reference in enumerate(calls[busiest]):
        if short := [rank for rank in members if len(calls[rank]) <= turn]:
            raise _DisagreementError(
                f"{_call(busiest, reference)} has no partner on {name_ranks(short)}, which made {turn} of "
                f"the {len(calls[busiest])} calls between {name_ranks(members)}"
            )
        match = _Match({rank: calls[rank][turn] for rank in members})
        _compare(match, busiest, members)
        match.absent = len(match.calls)
        matches.append(match)
    return matches


def _compare(match: _Match, first: int, members: tuple[int, ...]) -> None:
    reference = match.calls[first]
    expected = _signature(reference)
    for rank, issue in match.calls.items():
        reductions = {issue.reduce_op, reference.reduce_op} - {None} if issue.kind in REDUCING else ()
        if _signature(issue) != expected or len(reductions) > 1:
            raise _DisagreementError(f"{_call(first, reference)} would meet {_call(rank, issue)}")
    if reference.kind == "all_to_all":
        _compare_shares(match, members)


def _signature(issue: Issue) -> tuple:
    if issue.kind in POINT_TO_POINT:
        return issue.dtype, issue.size
    return issue.form, issue.dtype, issue.peer, () if issue.kind == "all_to_all" else issue.size


def _compare_shares(match: _Match, members: tuple[int, ...]) -> None:
    calls = [match.calls[rank] for rank in members]
    if not any(issue.sends for issue in calls) and len({issue.size for issue in calls}) == 1:
        return
    even = [(sum(issue.size) // len(members),) * len(members) for issue in calls]
    sends = [issue.sends or share for issue, share in zip(calls, even, strict=True)]
    for position, (rank, issue) in enumerate(zip(members, calls, strict=True)):
        receives = issue.receives or even[position]
        if len(receives) != len(members) or len(sends[position]) != len(members):
            raise _DisagreementError(
                f"{_call(rank, issue)} has {len(receives)} splits for {name_ranks(members)}"
            )
        for source, expected in enumerate(receives):
            if sends[source][position : position + 1] != (expected,):
                raise _DisagreementError(
                    f"{_call(rank, issue)} expects {expected} elements from "
                    f"{_call(members[source], calls[source])}, "
                    f"which sends {sum(sends[source][position:][:1])}"
                )


def _simulate(schedules: Mapping[int, Schedule], matches: dict[tuple[int, int], _Match]) -> list[_Match]:
    """Run each rank until it waits for a call that a member has yet to make. Returns the calls in order."""
    completed = []
    progress = dict.fromkeys(schedules, 0)
    runnable = deque(schedules)
    while runnable:
        rank = runnable.popleft()
        events = schedules[rank].events
        while progress[rank] < len(events):
            event = events[progress[rank]]
            match = matches[rank, event if isinstance(event, int) else event.node]
            if isinstance(event, Issue):
                match.absent -= 1
                if not match.absent:
                    runnable += match.blocked
                    completed.append(match)
            elif match.absent > 0:
                match.blocked.append(rank)
                break
            progress[rank] += 1
    stuck = [
        _call(rank, matches[rank, event].calls[rank])
        for rank, schedule in schedules.items()
        for event in schedule.events[progress[rank] :][:1]
        if isinstance(event, int)
    ]
    if stuck:
        raise _DisagreementError(f"these wait for each other: {first_few(stuck, 4, '; ')}")
    return completed


def _call(rank: int, issue: Issue) -> str:
    return f"rank {rank} node {issue.node} ({issue.describe()})"
