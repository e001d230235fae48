"""For modules loaded with --import: teach etreplay about custom operators."""

from etreplay.operators import substitutes, valid_inputs  # noqa: F401 - built-in rules first, so that a user's win.
from etreplay.operators.domains import Between, Lengths, Made, Mask, Offsets, PositiveDefinite
from etreplay.operators.rules import Call, collective, implementation, inputs, substitute

__all__ = [
    "Between",
    "Call",
    "Lengths",
    "Made",
    "Mask",
    "Offsets",
    "PositiveDefinite",
    "collective",
    "implementation",
    "inputs",
    "substitute",
]
