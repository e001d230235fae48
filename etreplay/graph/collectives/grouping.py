"""Deciding which group each collective ran on, where gloo did not record it."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from heapq import heappop, heappush
from itertools import count

from etreplay.core.collectives import POINT_TO_POINT
from etreplay.core.recorded import Group
from etreplay.graph.collectives.schedule import Issue, Schedule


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
