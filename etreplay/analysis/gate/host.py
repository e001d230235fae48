"""Whether the host's work between the ops has grown, as with a slower data loader.

Each side's comes from one recording, so repeats of the replay say nothing about its noise.
"""

from dataclasses import dataclass
from statistics import median

from etreplay.analysis.stats import Gate
from etreplay.core.notice import Notice
from etreplay.results.model import Result

# How far two recordings of one program differ, as `benchmarks.gate.host` measures it.
_SPREAD_RATIO, _SPREAD_MS = 1.75, 0.5
# Another process stops the ops far more often than the short gaps between them, and for a time slice or two.
_STOPPED_SHARE, _MOST_STOPPED_MS = 0.25, 10.0
_MOST_RECORDED_RATIO = 4.0  # The same for the recorded step, where only that is known.


@dataclass(frozen=True)
class HostChange:
    base_ms: float
    new_ms: float
    spread_ms: float  # A rise of up to this may be chance.
    step_change: float  # By how much the rise lengthens the whole step. A GPU's work may hide some of it.

    def is_regression(self, gate: Gate) -> bool:
        return self.new_ms - self.base_ms > self.spread_ms and self.step_change > gate.threshold


def host_change(base: Result, new: Result) -> HostChange | None:
    """The change in the host's work. None unless both results have a whole step."""
    before, after = base.whole_step, new.whole_step
    if not (before and after and before.median_ms) or before.host_ms is None or after.host_ms is None:
        return None
    sides = (before, base.step), (after, new.step)
    exposed = [whole.median_ms - (whole.held_ms or 0) - (step.median_ms or 0) for whole, step in sides]
    rises_ms = [after.host_ms - before.host_ms, exposed[1] - exposed[0]]
    stopped_ms = 0.0
    if (recorded := _recorded_ms(base, new)) and recorded[0] != recorded[1]:  # They are two recordings.
        rises_ms.append(recorded[1] - recorded[0])  # Other steps than the profiled ones must show it too.
        lost_in_ops_ms = max(rises_ms[-1] - max(rises_ms[0], 0.0), 0.0)
        stopped_ms = min(lost_in_ops_ms * _STOPPED_SHARE, _MOST_STOPPED_MS)
    usual_ms = before.host_ms * max(_slowdown_while_recorded(base, new), 1.0)
    spread_ms = usual_ms * _SPREAD_RATIO + _SPREAD_MS + stopped_ms - before.host_ms
    return HostChange(before.host_ms, after.host_ms, spread_ms, min(rises_ms) / before.median_ms)


def host_failures(
    base: Result, new: Result, change: HostChange | None, ops_change: float, gate: Gate
) -> list[Notice]:
    recorded = _recorded_ms(base, new)
    most = max(1 + ops_change, 1 + gate.threshold) * _MOST_RECORDED_RATIO
    if change and change.is_regression(gate):
        rise = (
            f"The host's work between the ops rose from {change.base_ms:.4g} to {change.new_ms:.4g} ms, "
            f"which lengthens the step by {change.step_change:.1%}."
        )
    elif not change and recorded and recorded[1] > most * recorded[0] + _SPREAD_MS:
        rise = (
            f"The recorded step rose from {recorded[0]:.4g} to {recorded[1]:.4g} ms, far more than its ops."
        )
    else:
        return []
    return [Notice("more_host_work", f"{rise} Look for new time in Python or in loading data.")]


def _recorded_ms(base: Result, new: Result) -> tuple[float, float] | None:
    before, after = base.original, new.original
    are_alike = before.source == after.source == "unprofiled" and before.device == after.device
    return (before.step_ms, after.step_ms) if are_alike and before.step_ms and after.step_ms else None


def _slowdown_while_recorded(base: Result, new: Result) -> float:
    """How much slower the new recording's machine was, by the host time of the ops that both have."""
    sides: list[dict[tuple[str, str], list[float]]] = [{}, {}]
    for result, calls in zip((base, new), sides, strict=True):
        for op in result.ops:
            if op.original_host_us and op.kind == "compute" and not op.syncs:
                calls.setdefault((op.name, op.shapes), []).append(op.original_host_us)
    ratios = [median(times) / median(sides[0][key]) for key, times in sides[1].items() if key in sides[0]]
    return median(ratios) if ratios else 1.0
