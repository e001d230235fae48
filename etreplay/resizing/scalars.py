"""Numbers that change values but no shape, such as a mean's divisor. They need only stay valid."""

import math
from contextlib import suppress
from typing import Any

from etreplay.recorded import Exact
from etreplay.resizing.integers import Integers, NoFitError, Shapes

_POWERS = (1, -1, 2, -2, 0.5, -0.5)


def resized_scalar(values: tuple[Any, ...], integers: Integers, own: Shapes = ()) -> Any:
    """It follows the size where the recordings show how. Otherwise the recorded value stays."""
    last = values[-1]
    if all(type(value) is int for value in values) and values not in integers.from_data:
        with suppress(NoFitError):
            return integers.value(values, own) or last  # A divisor must not become zero.
    if not all(isinstance(value, float) for value in values):
        return last
    for power in _POWERS:
        factors = [value / size**power for value, size in zip(values, integers.sizes, strict=True)]
        if all(math.isclose(factor, factors[-1]) for factor in factors):
            new = factors[-1] * integers.size**power
            may_be_probability = all(0 <= value <= 1 for value in values)
            return last if may_be_probability and new > 1 else Exact(new)
    return last
