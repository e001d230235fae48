"""Stand-ins for the scalars that a trace loses: Python numbers, and floats rounded to zero."""

import math

from etreplay.operators.traits import base_name

_DIVIDES = frozenset({"div", "divide", "true_divide", "floor_divide", "remainder", "fmod"})
_TINY = 1e-8


def lost_number(name: str, dtype: str) -> bool | int | float | complex:
    """A value for a Python number that the trace did not keep.

    It shrinks its operand, so values stay finite, and is not 0 or 1, which a compiler could optimize away.
    """
    size = 2.0 if base_name(name) in _DIVIDES else 0.5
    return {"bool": True, "int64": 2, "float64": size, "complex128": complex(size, 0.5)}[dtype]


def restore_zero(name: str, parameter: str, value: float) -> float:
    """The likely value of a float that was written as 0.000000."""
    base = base_name(name)
    is_operand = parameter in ("other", "scalar", "scalars")
    cannot_be_zero = (
        parameter in ("eps", "epsilon", "lr", "scale", "scale_factor")
        or (is_operand and (base in _DIVIDES or base == "add"))
        or (base in ("add", "sub") and parameter == "alpha")
        or (base in ("addcmul", "addcdiv") and parameter in ("value", "scalars"))
    )
    return math.copysign(_TINY, value) if cannot_be_zero else value


def looks_rounded(value: float) -> bool:
    """Whether all six recorded decimals are in use, so that more probably followed."""
    return math.isfinite(value) and round(value, 5) != value
