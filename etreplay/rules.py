"""For modules loaded with --import: teach etreplay about custom operators."""

# The built-in rules register first, so that a user's win.
from etreplay.operators import substitutes as _substitutes  # noqa: F401
from etreplay.operators import valid_inputs as _valid_inputs  # noqa: F401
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
