"""Matching the ops of one step with those of another, by keys that get ever looser."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def match(
    base: Iterable[Item], new: Iterable[Item], *keys: Callable[[Item], Hashable]
) -> tuple[list[tuple[Item, Item]], list[Item], list[Item]]:
    """The pairs, and what is left of each side. Items with one key pair up in order, and the rest go on."""
    pairs, removed, added = [], list(base), list(new)
    for key in keys:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for position, item in enumerate(added):
            waiting[key(item)].append(position)
        partners = [(item, own.popleft() if (own := waiting[key(item)]) else None) for item in removed]
        pairs += [(item, added[position]) for item, position in partners if position is not None]
        removed = [item for item, position in partners if position is None]
        added = [added[position] for position in sorted(at for own in waiting.values() for at in own)]
    return pairs, removed, added


def in_columns(steps: Sequence[Sequence[Item]], key: Callable[[Item], Hashable]) -> list[dict[int, Item]]:
    """The items of several steps that stand for one another, each by its step's position."""
    columns: dict[tuple[Hashable, int], dict[int, Item]] = defaultdict(dict)
    for position, step in enumerate(steps):
        seen: Counter[Hashable] = Counter()
        for item in step:
            seen[own := key(item)] += 1
            columns[own, seen[own]][position] = item
    return list(columns.values())
