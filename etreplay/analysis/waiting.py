"""Which ranks of the original job waited for which."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from etreplay.results.model import CollectiveRow, Result

# No rank can finish one of these before every rank has joined it.
_MEETINGS = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})


@dataclass
class Waiting:
    rank: int
    calls: int = 0
    came_last: int = 0
    total_us: float = 0.0
    waited_us: float = 0.0


def original_waiting(result: Result) -> list[Waiting]:
    """The least waiting first.

    The ranks end a call at about the same time, so the one with the shortest call came last, and the others
    waited for the difference. That needs no common clock.
    """
    ranks: dict[int, Waiting] = {}
    for rows in _calls(result):
        times = {row.rank: row.original_us for row in rows if row.original_us is not None}
        if len(times) < max(len(rows[0].group), 2):
            continue
        shortest_us = min(times.values())
        for rank, time_us in times.items():
            own = ranks.setdefault(rank, Waiting(rank))
            own.calls += 1
            own.came_last += time_us == shortest_us
            own.total_us += time_us
            own.waited_us += time_us - shortest_us
    return sorted(ranks.values(), key=lambda own: own.waited_us)


def _calls(result: Result) -> list[list[CollectiveRow]]:
    """Each call's rows, one for each rank that has it."""
    calls: dict[tuple, list[CollectiveRow]] = defaultdict(list)
    seen: Counter[tuple] = Counter()
    for row in result.collectives:
        if row.kind in _MEETINGS:
            key = (row.kind, *row.group)
            seen[row.rank, key] += 1
            calls[key, seen[row.rank, key]].append(row)
    return list(calls.values())
