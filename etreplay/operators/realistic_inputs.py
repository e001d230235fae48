"""Preferences that keep made-up floats finite and at the scale of a real model."""

from math import prod
from typing import Any

from etreplay.operators.domains import Between, Normal, Preferably
from etreplay.operators.rules import Call
from etreplay.operators.traits import base_name

_POSITIVE = Preferably(Between(0.1, 1.0))
_AROUND_ONE = Preferably(Between(0.9, 1.1))
_BIAS = Preferably(Normal(0.02))

_BY_FUNCTION = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "lgamma", "digamma"), _POSITIVE),
    **dict.fromkeys(("acos", "asin", "atanh", "logit", "erfinv"), Preferably(Between(0.1, 0.9))),
    "acosh": Preferably(Between(1.1, 2.0)),
}
_VARIANCES = frozenset(
    {
        "running_var",
        "exp_avg_sqs",
        "max_exp_avg_sqs",
        "state_sums",
        "save_invstd",
        "save_var",
        "rstd",
        "invstd",
    }
)
_RIGHT_FACTORS = frozenset({"mat2", "batch2"})


def preferences(call: Call) -> dict[str, Any]:
    base = base_name(call.name)
    found: dict[str, Any] = {}
    if base in _BY_FUNCTION:
        found["self"] = _BY_FUNCTION[base]
    elif base == "pow" and _is_fraction(call.get("exponent")):
        found["self"] = _POSITIVE
    for name, argument in call.items():
        shape = getattr(argument, "shape", None)
        if name in _VARIANCES:
            found[name] = _POSITIVE
        elif shape is None:
            continue
        elif name in _RIGHT_FACTORS and len(shape) > 1:
            found[name] = _weights(shape[-2])
        elif "weight" in name:
            found[name] = _weights(prod(shape[1:])) if len(shape) > 1 else _AROUND_ONE
        elif "bias" in name or (base == "addmm" and name == "self"):
            found[name] = _BIAS
    return found


def _weights(fan_in: int) -> Preferably:
    """A fan-in initialisation, which keeps the scale of activations from layer to layer."""
    return Preferably(Normal(max(fan_in, 1) ** -0.5))


def _is_fraction(exponent: Any) -> bool:
    return exponent is not None and not isinstance(exponent, int) and exponent not in (1.0, 2.0, 3.0, 4.0)
