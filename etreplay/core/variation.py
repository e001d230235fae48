"""Whether a loop's steps differ in their work, and after how many they repeat."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from etreplay.core.recorded import elements_in

MOST_STEPS = 16  # That stand for a loop by default.
MOST_CALLS = 200_000  # In all of those steps. A trace takes about a kilobyte for each.
MOST_SECONDS = 30.0  # For the steps of each further phase of a recording, at their usual speed.

_UNLIKE = 0.02
_LOGGING_CALLS = 12  # Reading a loss makes about so many.
_ENOUGH_PAIRS = 6  # Fewer steps could match an earlier round by chance.


class Variation(NamedTuple):
    """The steps differ."""

    period: int | None = None  # None if they were not seen to repeat, so that any few are only a sample.


class StepSize:
    """By operator, its calls and the elements of their inputs.

    Sums hide a change that costs nothing, as when tokens go to other experts.
    """

    def __init__(self) -> None:
        self.calls, self.elements = Counter[str](), Counter[str]()

    def add(self, name: str, shapes: str, count: int = 1) -> None:
        self.calls[name] += count
        self.elements[name] += count * (elements_in(shapes) + 1)

    def is_like(self, other: "StepSize") -> bool:
        """Weights can dwarf a batch, so the share of the calls that changed counts too."""
        calls, elements = self.calls | other.calls, self.elements | other.elements
        changes = {name: abs(self.elements[name] - other.elements[name]) for name in elements}
        changed_calls = sum(calls[name] * change / elements[name] for name, change in changes.items())
        return sum(changes.values()) <= _UNLIKE * elements.total() and changed_calls <= max(
            _UNLIKE * calls.total(), _LOGGING_CALLS
        )


def repeats_after(sizes: Mapping[int, StepSize], period: int) -> bool:
    """Whether the steps, given by their numbers, show such a cycle."""
    first: dict[int, int] = {}
    pairs = [(first.setdefault(number % period, number), number) for number in sizes]
    is_shown = len(sizes) - len(first) >= min(period, _ENOUGH_PAIRS)
    return is_shown and all(sizes[earlier].is_like(sizes[later]) for earlier, later in pairs)
