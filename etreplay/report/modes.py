"""Replays of one trace in several modes, side by side."""

from collections.abc import Sequence

from etreplay.analysis.samples import all_samples, quartiles
from etreplay.report.document import Document, Table
from etreplay.report.units import MISSING, duration, size, step_time
from etreplay.results.model import Result


def modes_document(results: Sequence[Result]) -> Document:
    """Speed-ups are over eager if it is there, else over the first."""
    reference = next((result for result in results if _mode(result) == "eager"), results[0])
    headers = ["Mode", "Step", "Middle half", "Speed-up", "Peak memory", "Set-up", "Ops replayed"]
    table = Table("Modes", headers, [_cells(result, reference) for result in results])
    facts = [("Original", step_time(reference.original.step_ms) if reference.original.step_ms else "")]
    return Document(_headline(results, reference), "", facts=facts, sections=[table])


def _headline(results: Sequence[Result], reference: Result) -> str:
    name = reference.trace.name
    timed = [result for result in results if result.step.median_ms]
    if not timed:
        return f"{name}: no mode was timed"
    best = min(timed, key=lambda result: result.step.median_ms or 0.0)
    text = f"{name} is fastest in {_mode(best)}, at {step_time(best.step.median_ms)}"
    if best is not reference and reference.step.median_ms:
        text += f": {_speed_up(best, reference)} the speed of {_mode(reference)}"
    return text + (", but it ran fewer ops" if best.coverage.replayed < reference.coverage.replayed else "")


def _cells(result: Result, reference: Result) -> list[str]:
    samples, setup_s = all_samples(result), result.step.setup_s
    return [
        _mode(result),
        step_time(result.step.median_ms),
        " to ".join(map(step_time, quartiles(samples))) if samples else MISSING,
        _speed_up(result, reference),
        size(result.memory.peak_bytes),
        duration(None if setup_s is None else setup_s * 1e6),
        f"{result.coverage.replayed:,} of {result.coverage.ops:,}",
    ]


def _speed_up(result: Result, reference: Result) -> str:
    own_ms, reference_ms = result.step.median_ms, reference.step.median_ms
    return f"{reference_ms / own_ms:.2f}x" if own_ms and reference_ms else MISSING


def _mode(result: Result) -> str:
    return str(result.settings.get("mode", "eager"))
