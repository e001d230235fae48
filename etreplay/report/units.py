"""Numbers for people: few digits, and a dash for what was not measured."""

import math
from collections.abc import Callable, Iterable

MISSING = "-"

_TIME_UNITS = ((1e6, "s"), (1e3, "ms"), (1.0, "µs"))


def figure(value: float, digits: int = 3) -> str:
    """About `digits` significant digits, and never an exponent."""
    if not value or not math.isfinite(value):
        return f"{value:.0f}"
    decimals = digits - 1 - math.floor(math.log10(abs(value)))
    return f"{value:,.{min(max(decimals, 0), 4)}f}"


def with_margin(ratio: float, margin: float | None) -> str:
    """As in "0.98 ± 0.02", with no digit that the margin leaves in doubt. `margin` is relative."""
    if margin is None:
        return figure(ratio)
    doubt = max(ratio * margin, 0.001)
    decimals = max(-math.floor(math.log10(doubt * 1.05)), 0)  # 0.0098 is to read 0.01, and not 0.010.
    return f"{ratio:,.{decimals}f} ± {doubt:,.{decimals}f}"


def duration(time_us: float | None, digits: int = 3) -> str:
    if time_us is None:
        return MISSING
    scale, unit = next((unit for unit in _TIME_UNITS if abs(time_us) >= unit[0]), _TIME_UNITS[-1])
    return f"{figure(time_us / scale, digits)} {unit}"


def step_time(time_ms: float | None) -> str:
    return duration(None if time_ms is None else time_ms * 1e3, 4)


def durations(times_us: Iterable[float | None]) -> Callable[..., str]:
    """A formatter that gives a whole table one unit and one count of decimals, so that it lines up."""
    largest = max((abs(time_us) for time_us in times_us if time_us is not None), default=0.0)
    scale, unit = (1e3, "ms") if largest >= 1e3 else (1.0, "µs")
    decimals = 1 if largest / scale >= 1000 or unit == "µs" else 2 if largest / scale >= 10 else 3

    def show(time_us: float | None, signed: bool = False) -> str:
        if time_us is None:
            return MISSING
        rounded = round(time_us / scale, decimals) or 0.0  # Never "-0.000".
        return f"{rounded:{'+' if signed else ''},.{decimals}f} {unit}"

    return show


def size(count: float | None) -> str:
    """Files give 0 for a size that they do not know, so that gets a dash too."""
    return byte_count(count) if count else MISSING


def byte_count(count: float) -> str:
    power = min(max(int(abs(count)).bit_length() - 1, 0) // 10, 4)
    return f"{figure(count / 1024**power)} {'KMGT'[power - 1]}iB" if power else f"{count:,.0f} B"


def rate(per_second: float | None, unit: str) -> str:
    if per_second is None:
        return MISSING
    scale, prefix = (1e12, "T") if per_second >= 1e12 else (1e9, "G")
    return f"{figure(per_second / scale)} {prefix}{unit}/s"


def flop_count(count: float) -> str:
    count = round(count)
    power = min((len(str(abs(count))) - 1) // 3, 5)
    return f"{figure(count / 1000**power)} {'kMGTP'[power - 1]}FLOP" if power else f"{count} FLOP"


def percent(share: float | None) -> str:
    """A share as a percentage that never rounds to 0% or 100%, since "100%" of the ops must mean all."""
    if share is None:
        return MISSING
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def change(fraction: float | None) -> str:
    """A relative change as a signed percentage, or from tenfold as a factor, which is easier to read."""
    if fraction is None:
        return MISSING
    return f"{fraction + 1:,.0f}x" if fraction >= 9 else f"{fraction:+.1%}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
