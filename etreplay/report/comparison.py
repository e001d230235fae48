"""The report on a comparison or a suite of them, as Documents."""

from etreplay.analysis.attribution import OpChange
from etreplay.analysis.comparison import Comparison, Run, Suite
from etreplay.report.document import Document, Listing, Table, Tone, first_lines, part_note
from etreplay.report.units import change, counted, durations, size, step_time
from etreplay.results.notice import Notice

Outcome = Comparison | Suite

TONES: dict[str, Tone] = {
    "regression": "bad",
    "inconclusive": "warning",
    "improvement": "good",
    "unchanged": "good",
}
_OP_ROWS = 8
_MIN_SHARE_OF_LARGEST = 0.02  # An op whose change is smaller, beside the largest one, is not shown.
_SUITE_ROWS = 100
_DETAILED_RESULTS = 5
_FAILURES = {
    "memory": "uses more memory",
    "lost_coverage": "lost coverage",
    "salvaged": "rests on a salvaged trace",
    "mismatch": "failed verification",
}


def comparisons_of(outcome: Outcome) -> list[Comparison]:
    return outcome.results if isinstance(outcome, Suite) else [outcome]


def outcome_documents(outcome: Outcome) -> list[Document]:
    """One for a pair. For a suite, an overview and then the first results that need a look."""
    if isinstance(outcome, Comparison):
        return [comparison_document(outcome)]
    notable = [result for result in outcome.results if result.verdict != "unchanged"][:_DETAILED_RESULTS]
    return [_suite_document(outcome, notable), *map(comparison_document, notable)]


def comparison_document(comparison: Comparison) -> Document:
    base, new = comparison.base, comparison.new
    confidence = f"{round(comparison.confidence * 100, 2):g}%"
    facts = [
        ("Base", _run(base)),
        ("New", _run(new)),
        ("Change", f"{change(comparison.change)}, {confidence} interval {_interval(comparison)}"),
        ("Recorded", _recorded(base, new)),
        ("Memory", _memory(comparison)),
        ("Coverage", f"{base.replayed:,} of {base.ops:,} ops before, {new.replayed:,} of {new.ops:,} now"),
    ]
    if not comparison.differences:
        facts.append(("Set-up", "the same trace, environment and settings on both sides"))
    differences = [[row.name, _value(row.base), _value(row.new)] for row in comparison.differences]
    note = part_note(30, len(differences))
    fails = "Also fails the gate" if comparison.time_verdict == "regression" else "Fails the gate"
    sections: list[Table | Listing] = [
        Listing(fails, [failure.message for failure in comparison.failures], "bad"),
        *_op_tables(comparison),
        Table("Differences in set-up", ["What", "Base", "New"], differences[:30], 3, note),
    ]
    subject = f"threshold {_threshold(comparison.gate.threshold)}; {comparison.method}"
    return Document(
        _headline(comparison), subject, TONES[comparison.verdict], facts, sections, comparison.warnings
    )


def _headline(comparison: Comparison) -> str:
    timing = time_sentence(comparison)
    failures = dict.fromkeys(_FAILURES.get(failure.code, failure.code) for failure in comparison.failures)
    if failures and comparison.time_verdict != "regression":
        return (
            f"REGRESSION: {comparison.name} {' and '.join(failures)} (step time {change(comparison.change)})"
        )
    return f"{_label(comparison.verdict)}: {comparison.name} {' and '.join([timing, *failures])}"


def time_sentence(comparison: Comparison) -> str:
    limit, interval = _threshold(comparison.gate.threshold), _interval(comparison)
    return {
        "regression": f"takes {comparison.change:.1%} longer ({interval})",
        "improvement": f"takes {-comparison.change:.1%} less time ({interval})",
        "unchanged": f"is at {change(comparison.change)} ({interval}), within the {limit} threshold",
        "inconclusive": f"is at {change(comparison.change)} ({interval}), too noisy to judge against {limit}",
    }[comparison.time_verdict]


def _suite_document(suite: Suite, notable: list[Comparison]) -> Document:
    verdicts = [result.verdict for result in suite.results]
    tally = [f"{verdicts.count(verdict):,} {verdict}" for verdict in dict.fromkeys(verdicts)]
    if suite.failures:
        tally.append(f"{len(suite.failures):,} missing")
    rows = [
        [
            result.name,
            result.verdict + "".join(f", {failure.code}" for failure in result.failures),
            step_time(result.base.step_ms),
            step_time(result.new.step_ms),
            change(result.change),
            _interval(result),
            change(result.memory_change),
        ]
        for result in suite.results[:_SUITE_ROWS]
    ]
    headers = ["Result", "Verdict", "Base", "New", "Change", "Interval", "Memory"]
    brief = [result for result in suite.results if not any(result is other for other in notable)]
    differences = dict.fromkeys(
        f"{row.name}: {_value(row.base)} to {_value(row.new)}"
        for result in brief
        for row in result.differences
    )
    sections: list[Table | Listing] = [
        Table("Results", headers, rows, 2, part_note(_SUITE_ROWS, len(suite.results))),
        Listing("Fails the gate", first_lines([failure.message for failure in suite.failures], 20), "bad"),
        Listing("Differences in set-up", first_lines(list(differences), 20)),
    ]
    warnings = [Notice(w.code, f"{result.name}: {w.message}") for result in brief for w in result.warnings]
    threshold = _threshold(suite.results[0].gate.threshold)
    subject = f"threshold {threshold}; intervals are widened for the suite's size"
    results = counted(len(verdicts) + len(suite.failures), "result")
    headline = f"{_label(suite.verdict)}: a suite of {results} ({', '.join(tally)})"
    return Document(headline, subject, TONES[suite.verdict], [], sections, [*suite.warnings, *warnings])


def _label(verdict: str) -> str:
    return verdict.capitalize() if TONES[verdict] == "good" else verdict.upper()


def _op_tables(comparison: Comparison) -> list[Table]:
    ops, operators, modules = (
        _significant_changes(rows, comparison)
        for rows in (comparison.ops, comparison.operators, comparison.modules)
    )
    # Other shapes are a fact, however small or noisy the change in time.
    modules += [row for row in comparison.modules if row.status == "changed" and row not in modules][
        :_OP_ROWS
    ]
    changed = comparison.time_verdict in ("regression", "improvement")
    title = "Ops responsible" if changed else "Ops that changed"
    by_module = _op_table(title.replace("Ops", "Modules"), modules)
    reworked = {row.name for row in modules if row.status == "changed"}
    if reworked:  # Their ops would only repeat their rows.
        return [
            by_module,
            _op_table("Other ops that changed", [row for row in ops if row.module not in reworked]),
        ]
    if changed and not ops and not operators:
        largest = sorted(comparison.ops, key=lambda row: -row.delta_us * comparison.change)[:3]
        return [
            by_module,
            _op_table("Largest op changes", largest, "No single op changed by more than its own noise."),
        ]
    repeats_ops = [(row.name, row.delta_us) for row in ops] == [(row.name, row.delta_us) for row in operators]
    added, removed = ({row.name for row in ops if row.status == status} for status in ("added", "removed"))
    if added & removed and operators:  # A new shape shows as one op added and one removed.
        return [_op_table(title, operators), _op_table("By shape and scope", ops), by_module]
    return [
        _op_table(title, ops),
        _op_table("Summed by operator", [] if repeats_ops else operators),
        by_module,
    ]


def _significant_changes(rows: list[OpChange], comparison: Comparison) -> list[OpChange]:
    """The largest significant changes: speed-ups first for an improvement, else slowdowns first."""
    largest = sorted((row for row in rows if row.significant), key=lambda row: -abs(row.delta_us))[:_OP_ROWS]
    largest = [
        row for row in largest if abs(row.delta_us) >= _MIN_SHARE_OF_LARGEST * abs(largest[0].delta_us)
    ]
    return sorted(largest, key=lambda row: row.delta_us, reverse=comparison.time_verdict != "improvement")


def _op_table(title: str, changes: list[OpChange], note: str = "") -> Table:
    time = durations(value for row in changes for value in (row.base_us, row.new_us))
    rows = [
        [
            row.name + ("" if row.status == "matched" else f" ({row.status})"),
            row.shapes,
            row.scope,
            "" if row.kind == "module" else row.module,
            row.source,
            f"{row.base_calls:,}" + (f" to {row.new_calls:,}" if row.new_calls != row.base_calls else ""),
            time(row.base_us),
            time(row.new_us),
            time(row.delta_us, signed=True),
            "" if row.share is None else f"{row.share:.0%}",
        ]
        for row in changes
    ]
    subject = "Module" if changes and changes[0].kind == "module" else "Operator"
    headers = [subject, "Shapes", "Scope", "Module", "Source", "Calls", "Base", "New", "Difference", "Share"]
    return Table(title, headers, rows, 5, note)


def _run(run: Run) -> str:
    spread = f"{step_time(min(run.process_ms))} to {step_time(max(run.process_ms))}"
    return f"{step_time(run.step_ms)}; {len(run.process_ms):,} processes, from {spread}"


def _recorded(base: Run, new: Run) -> str:
    if not base.recorded_ms or not new.recorded_ms or base.recorded_ms == new.recorded_ms:
        return ""
    return f"{step_time(base.recorded_ms)} before, {step_time(new.recorded_ms)} now; not gated"


def _memory(comparison: Comparison) -> str:
    if comparison.memory_change is None:
        return ""
    return (
        f"{size(comparison.base.peak_bytes)} before, {size(comparison.new.peak_bytes)} now: "
        f"{change(comparison.memory_change)}, threshold {_threshold(comparison.gate.memory_threshold)}"
    )


def _interval(comparison: Comparison) -> str:
    return " to ".join(map(change, comparison.interval))


def _threshold(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def _value(value: object) -> str:
    return "not set" if value is None else str(value)
