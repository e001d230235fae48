"""Several modes of one trace side by side."""

import math
from collections.abc import Sequence

from etreplay.core.confidence import margin_of_ratio, margin_of_steps
from etreplay.report.calls import mode_of
from etreplay.report.charts.model import Bar, Lane, Lanes
from etreplay.report.document import Document, Table
from etreplay.report.replay.facts import with_interval
from etreplay.report.replay.summary import held_share
from etreplay.report.units import MISSING, duration, size, step_time, with_margin
from etreplay.results.model import Result, StepTime, WholeStep, held_ms

_PROCESS_NOISE = 0.02  # Two processes of one mode differ by about this much, which steps within one hide.


def modes_document(results: Sequence[Result], in_turns: bool = True) -> Document:
    modes, notes = _Modes(results, in_turns), []
    if why := next(filter(None, (result.original.no_host_time for result in results)), None):
        notes.append(f"These are the operators alone, without the host time that a mode saves: {why}.")
    if not in_turns:
        notes.append("The modes ran one after another, so the intervals leave out the machine's drift.")
    headers = ["Mode", "Step", "Speed-up", "Ops alone", "Peak memory", "Set-up", "Ops replayed"]
    table = Table("Modes", headers, list(map(modes.cells, results)), 1, " ".join(notes))
    original_ms = modes.base.original.step_ms
    facts = [("Original", step_time(original_ms) if original_ms else "")]
    return Document(modes.headline(), "", facts=facts, sections=[table])


def modes_chart(results: Sequence[Result]) -> Lanes:
    modes, lanes = _Modes(results, True), []
    for result in results:
        if time_us := ((step := modes.step(result)).median_ms or 0.0) * 1e3:
            factor = math.exp(margin_of_steps(step.samples_ms) or 0.0)
            bar = Bar(time_us / factor, time_us * factor, "step", with_interval(step))
            lanes.append(Lane(mode_of(result), [bar], estimate=time_us))
    note = "If the modes took turns, drift widens these intervals, but not that of the speed-up."
    return Lanes("Each mode's step, with its 95% interval", lanes, note=note)


class _Modes:
    """Speed-ups are over eager mode if it ran, or else over the first."""

    def __init__(self, results: Sequence[Result], in_turns: bool) -> None:
        self.base = next((result for result in results if mode_of(result) == "eager"), results[0])
        self._timed = [result for result in results if result.step.median_ms]
        self._is_whole, self._in_turns = all(result.whole_step for result in results), in_turns

    def headline(self) -> str:
        name = self.base.trace.name
        if not self._timed:
            return f"{name}: no mode was timed"
        best, *others = sorted(self._timed, key=self._ms)
        if tied := [each for each in others if not self._is_slower(each, best)]:
            *some, last = (mode_of(each) for each in (best, *tied))
            text = f"{name} takes {step_time(self._ms(best))} at best, and the timings cannot tell "
            text += f"{', '.join(some)} and {last} apart"
        else:
            text = f"{name} is fastest in {mode_of(best)}, at {step_time(self._ms(best))}"
        if self._ms(self.base) and not any(each is self.base for each in (best, *tied)):
            text += f": {self._speed_up(best)} times the speed of {mode_of(self.base)}"
        return text + ", but it ran fewer ops" * (best.coverage.replayed < self.base.coverage.replayed)

    def cells(self, result: Result) -> list[str]:
        setup_s = result.step.setup_s
        held = f" ({held_share(result)} held)" if self._is_whole and held_ms(result) else ""
        return [
            mode_of(result),
            with_interval(self.step(result)) + held,
            self._speed_up(result),
            step_time(result.step.median_ms) if self._is_whole else MISSING,
            size(result.memory.peak_bytes),
            duration(None if setup_s is None else setup_s * 1e6),
            f"{result.coverage.replayed:,} of {result.coverage.ops:,}",
        ]

    def step(self, result: Result) -> StepTime | WholeStep:
        return result.whole_step if self._is_whole and result.whole_step else result.step

    def _ms(self, result: Result) -> float:
        return self.step(result).median_ms or 0.0

    def _margin(self, first: Result, second: Result) -> float | None:
        one, other = (self.step(each).samples_ms for each in (first, second))
        margin = margin_of_ratio(one, other, self._in_turns)
        return None if margin is None else math.hypot(margin, _PROCESS_NOISE / math.sqrt(len(one)))

    def _is_slower(self, result: Result, best: Result) -> bool:
        margin = self._margin(result, best)
        return margin is not None and self._ms(result) > self._ms(best) * math.exp(margin)

    def _speed_up(self, result: Result) -> str:
        if not (self._ms(result) and self._ms(self.base)):
            return MISSING
        if result is self.base:
            return "1"
        return with_margin(self._ms(self.base) / self._ms(result), self._margin(result, self.base))
