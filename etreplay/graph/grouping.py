"""Deciding which group each collective ran on, where gloo did not record it."""

from collections import defaultdict, deque
from collections.abc import Mapping

from etreplay.graph.collectives import POINT_TO_POINT
from etreplay.graph.schedule import Issue, Schedule
from etreplay.trace.model import Group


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
        queues = {
            rank: deque(issue for issue in issues if issue.kind not in POINT_TO_POINT)
            for rank, issues in self._issues.items()
        }
        ready: dict[tuple, set[int]] = defaultdict(set)
        complete: set[tuple] = set()

        def keys(rank: int) -> list[tuple]:
            head = queues[rank][0] if queues[rank] else None
            return [(group, *_signature(head)) for group in head.groups] if head else []

        def enter(rank: int) -> None:
            for key in keys(rank):
                ready[key].add(rank)
                if len(ready[key]) == len(self.groups[key[0]].ranks):
                    complete.add(key)

        for rank in queues:
            enter(rank)
        while complete:
            # Groups are numbered from the largest down. Taking a group of one rank could starve a real one.
            key = min(complete, key=lambda key: key[0])
            members = sorted(ready[key])
            others = [other for other in keys(members[0]) if other != key]
            # A group of one rank fits any call, even one whose partners' traces have lost theirs.
            if any(len(members) == 1 or other in complete for other in others):
                self.guessed.append((members[0], queues[members[0]][0]))
            for rank in members:
                for other in keys(rank):
                    ready[other].discard(rank)
                    complete.discard(other)
                self.chosen[rank][queues[rank].popleft().node] = key[0]
            for rank in members:
                enter(rank)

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


def _signature(issue: Issue) -> tuple:
    return issue.form, issue.dtype, () if issue.kind == "all_to_all" else issue.size, issue.peer
