"""The report of a gate by time on one pair of results."""

from etreplay.analysis.diff.attribution import OpChange
from etreplay.analysis.gate.by_time import Comparison, Run
from etreplay.analysis.stats import threshold_text
from etreplay.report.document import Document, Listing, Table
from etreplay.report.gate.by_work import work_table
from etreplay.report.gate.causes import (
    calls_text,
    causes_table,
    leading_cause,
    other_kernels,
    parts_table,
    shown_causes,
)
from etreplay.report.gate.verdicts import TONES, failure_phrases, setup_table, verdict_label
from etreplay.report.units import change, duration, durations, size, step_time

_OP_ROWS = 8
_MIN_SHARE_OF_LARGEST = 0.02  # An op whose change is smaller, beside the largest one, is not shown.


def comparison_document(comparison: Comparison) -> Document:
    base, new = comparison.base, comparison.new
    confidence = f"{round(comparison.confidence * 100, 2):g}%"
    facts = [
        ("Base", _run(base)),
        ("New", _run(new)),
        ("Change", f"{change(comparison.change)}, {confidence} interval {interval_text(comparison)}"),
        ("Cause", leading_cause(comparison)),
        ("Batches", comparison.batches),
        ("Unexplained", _unexplained(comparison)),
        ("Machine", _machine(comparison)),
        ("Work", _work(comparison)),
        ("Host work", _host(comparison)),
        ("Recorded", _recorded(base, new) if comparison.times == "replayed" else ""),
        ("Peak memory", _memory(comparison)),
    ]
    if comparison.times == "replayed":
        facts.append(
            ("Coverage", f"{base.replayed:,} of {base.ops:,} ops before, {new.replayed:,} of {new.ops:,} now")
        )
    if comparison.times == "replayed" and not comparison.differences:
        facts.append(("Set-up", "the same trace, environment and settings on both sides"))
    fails = "Also fails the gate" if comparison.time_verdict == "regression" else "Fails the gate"
    sections: list[Table | Listing] = [
        Listing(fails, [failure.message for failure in comparison.failures], "bad"),
        *_explanation(comparison),
        work_table(comparison.work),
        setup_table(comparison.differences),
    ]
    subject = f"threshold {threshold_text(comparison.gate.threshold)}; {comparison.method}"
    return Document(
        _headline(comparison), subject, TONES[comparison.verdict], facts, sections, comparison.warnings
    )


def _headline(comparison: Comparison) -> str:
    timing = time_sentence(comparison)
    failures = failure_phrases(comparison.failures)
    if failures and comparison.time_verdict != "regression":
        is_host = any(failure.code == "more_host_work" for failure in comparison.failures)
        rest = f"{'ops alone' if is_host else 'step time'} {change(comparison.change)}"
        return f"REGRESSION: {comparison.name} {' and '.join(failures)} ({rest})"
    return f"{verdict_label(comparison.verdict)}: {comparison.name} {' and '.join([timing, *failures])}"


def time_sentence(comparison: Comparison) -> str:
    limit, interval = threshold_text(comparison.gate.threshold), interval_text(comparison)
    if comparison.machine and comparison.machine.load_changed and comparison.time_verdict != "regression":
        return f"is at {change(comparison.change)}, but the machine changed too much to judge"
    return {
        "regression": f"takes {comparison.change:.1%} longer ({interval})",
        "improvement": f"takes {-comparison.change:.1%} less time ({interval})",
        "unchanged": f"is at {change(comparison.change)} ({interval}), within the {limit} threshold",
        "inconclusive": f"is at {change(comparison.change)} ({interval}), too noisy to judge against {limit}",
    }[comparison.time_verdict]


def _machine(comparison: Comparison) -> str:
    if comparison.machine is None:
        return ""
    parts = ", ".join(f"{part} {change(amount)}" for part, amount in comparison.machine.parts.items())
    use = "the change and the ops' times allow for that" if comparison.adjusted else "not allowed for"
    return f"a fixed reference took {change(comparison.machine.change)} ({parts}); {use}"


def _work(comparison: Comparison) -> str:
    if comparison.same_work:
        return "the two traces are the same work: the same ops on the same shapes"
    return "the traces differ in their ops or shapes" if comparison.work else ""


def _unexplained(comparison: Comparison) -> str:
    if (share := comparison.unexplained) is None:
        return ""
    if share == 1:
        return "all of the change: no op is known to have changed by more than its noise"
    amount = duration(abs(comparison.base.step_ms * 1e3 * comparison.change * share))
    if share < -0.005:
        return f"none: the ops below changed by {amount} more than the step"
    return f"{abs(share):.0%} of the change ({amount}) is not in the ops below"


def _explanation(comparison: Comparison) -> list[Table | Listing]:
    if comparison.machine and comparison.machine.load_changed:  # Every op would seem to have changed.
        return []
    is_quiet = comparison.verdict == "unchanged" and not any(row.significant for row in comparison.causes)
    overview = [] if is_quiet else [parts_table(comparison), causes_table(comparison)]
    return [*overview, *_op_tables(comparison), other_kernels(comparison)]


def _op_tables(comparison: Comparison) -> list[Table]:
    """Sums, which show a change that is spread over many calls. None merely repeats the causes."""
    operators, modules, lines = (
        _significant_changes(rows, comparison)
        for rows in (comparison.operators, comparison.modules, comparison.lines)
    )
    # Other shapes are a fact, however small or noisy the change in time.
    modules += [row for row in comparison.modules if row.status == "changed" and row not in modules][
        :_OP_ROWS
    ]
    known_us = {round(row.delta_us, 3) for row in shown_causes(comparison)}
    tables = {"By operator": operators, "By module": modules, "By line": lines}
    return [
        _op_table(title, rows)
        for title, rows in tables.items()
        if any(round(row.delta_us, 3) not in known_us or row.status == "changed" for row in rows)
    ]


def _significant_changes(rows: list[OpChange], comparison: Comparison) -> list[OpChange]:
    """The largest significant changes: speed-ups first for an improvement, else slowdowns first."""
    largest = sorted((row for row in rows if row.significant), key=lambda row: -abs(row.delta_us))[:_OP_ROWS]
    largest = [
        row for row in largest if abs(row.delta_us) >= _MIN_SHARE_OF_LARGEST * abs(largest[0].delta_us)
    ]
    return sorted(largest, key=lambda row: row.delta_us, reverse=comparison.time_verdict != "improvement")


def _op_table(title: str, changes: list[OpChange]) -> Table:
    time = durations(value for row in changes for value in (row.base_us, row.new_us))
    rows = [
        [
            row.name + ("" if row.status == "matched" else f" ({row.status})"),
            row.shapes,
            row.source if row.kind == "module" else "",
            calls_text(row),
            time(row.base_us),
            time(row.new_us),
            time(row.delta_us, signed=True),
            time(row.critical_us, signed=True),
        ]
        for row in changes
    ]
    subject = title.removeprefix("By ").capitalize()
    return Table(
        title, [subject, "Shapes", "Source", "Calls", "Base", "New", "Difference", "On the path"], rows, 3
    )


def _run(run: Run) -> str:
    if run.steps is not None:
        return f"{step_time(run.step_ms)} in {run.trace}"
    spread = f"{step_time(min(run.process_ms))} to {step_time(max(run.process_ms))}"
    return f"{step_time(run.step_ms)}; {len(run.process_ms):,} processes, from {spread}"


def _host(comparison: Comparison) -> str:
    if (host := comparison.host) is None or host.base_ms == host.new_ms:
        return ""
    spread = f"a rise of up to {step_time(host.spread_ms)} may be chance"
    return f"{step_time(host.base_ms)} before, {step_time(host.new_ms)} now; {spread}"


def _recorded(base: Run, new: Run) -> str:
    if not base.recorded_ms or not new.recorded_ms or base.recorded_ms == new.recorded_ms:
        return ""
    return f"{step_time(base.recorded_ms)} before, {step_time(new.recorded_ms)} now"


def _memory(comparison: Comparison) -> str:
    if comparison.memory_change is None:
        return ""
    return (
        f"{size(comparison.base.peak_bytes)} before, {size(comparison.new.peak_bytes)} now: "
        f"{change(comparison.memory_change)}, threshold {threshold_text(comparison.gate.memory_threshold)}"
    )


def interval_text(comparison: Comparison) -> str:
    return " to ".join(map(change, comparison.interval))
