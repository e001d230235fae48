"""The report on replays of one trace in several modes."""

from collections.abc import Sequence

from etreplay.analysis.stats import all_samples, quartiles
from etreplay.report.calls import mode_of
from etreplay.report.document import Document, Table
from etreplay.report.units import MISSING, duration, size, step_time
from etreplay.results.model import Result, StepTime, WholeStep


def modes_document(results: Sequence[Result]) -> Document:
    """Speed-ups are over eager if it ran, else over the first."""
    reference = next((result for result in results if mode_of(result) == "eager"), results[0])
    is_whole = all(result.whole_step for result in results)
    headers = ["Mode", "Whole step" if is_whole else "Step", "Middle half", "Speed-up", "Step"]
    headers += ["Peak memory", "Set-up", "Ops replayed"]
    note = ""
    if why := next(filter(None, (result.original.no_host_time for result in results)), None):
        note = f"These are the operators alone, without the host time that a mode saves: {why}."
    table = Table("Modes", headers, [_cells(result, reference, is_whole) for result in results], 1, note)
    facts = [("Original", step_time(reference.original.step_ms) if reference.original.step_ms else "")]
    return Document(_headline(results, reference, is_whole), "", facts=facts, sections=[table])


def _judged(result: Result, is_whole: bool) -> StepTime | WholeStep:
    return result.whole_step if is_whole and result.whole_step else result.step


def _headline(results: Sequence[Result], reference: Result, is_whole: bool) -> str:
    name = reference.trace.name
    timed = [result for result in results if result.step.median_ms]
    if not timed:
        return f"{name}: no mode was timed"
    best = min(timed, key=lambda result: _judged(result, is_whole).median_ms or 0.0)
    text = f"{name} is fastest in {mode_of(best)}, at {step_time(_judged(best, is_whole).median_ms)}"
    if best is not reference and reference.step.median_ms:
        text += f": {_speed_up(best, reference, is_whole)} the speed of {mode_of(reference)}"
    return text + (", but it ran fewer ops" if best.coverage.replayed < reference.coverage.replayed else "")


def _cells(result: Result, reference: Result, is_whole: bool) -> list[str]:
    judged, setup_s = _judged(result, is_whole), result.step.setup_s
    samples = all_samples(judged)
    return [
        mode_of(result),
        step_time(judged.median_ms),
        " to ".join(map(step_time, quartiles(samples))) if samples else MISSING,
        _speed_up(result, reference, is_whole),
        step_time(result.step.median_ms) if is_whole else MISSING,
        size(result.memory.peak_bytes),
        duration(None if setup_s is None else setup_s * 1e6),
        f"{result.coverage.replayed:,} of {result.coverage.ops:,}",
    ]


def _speed_up(result: Result, reference: Result, is_whole: bool) -> str:
    own_ms, reference_ms = (_judged(each, is_whole).median_ms for each in (result, reference))
    return f"{reference_ms / own_ms:.2f}x" if own_ms and reference_ms else MISSING
