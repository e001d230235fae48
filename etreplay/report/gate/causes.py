"""The explanation of a change in time: its parts, and the causes behind them."""

from etreplay.analysis.diff.attribution import OpChange
from etreplay.analysis.diff.pairs import Part
from etreplay.analysis.gate.by_time import Comparison
from etreplay.core.recorded import describe_site
from etreplay.report.document import Table
from etreplay.report.units import duration, durations

PART_TITLES: dict[Part, str] = {
    "kernels": "The same ops",
    "work": "Work added or removed",
    "host": "Host work",
    "loading": "Loading",
    "transfer": "Transfer",
    "waiting": "Waiting",
    "overlap": "Lost overlap",
    "other": "Other",
}
_ROWS, _KERNEL_WIDTH = 8, 70
_LEAST_SHARE = 0.02  # Of the largest row.


def describe_cause(row: OpChange) -> str:
    what = f"host work {row.name}" if row.kind == "host" else row.name
    what += f" ({row.inner})" if row.inner else ""
    if row.part == "overlap":
        lost = row.critical_us > 0
        if row.kind == "sync":
            return f"{what} {'now waits' if lost else 'no longer waits'} for the GPU"
        return f"{what}, {'no longer' if lost else 'now'} overlapped"
    if row.part == "waiting" and not what.startswith("waiting"):
        return f"waiting for {what}"
    return what + ("" if row.status == "matched" else f", {row.status}")


def leading_cause(comparison: Comparison) -> str:
    if (
        comparison.verdict == "unchanged"
        or not comparison.causes
        or not (row := comparison.causes[0]).significant
    ):
        return ""
    sign = "+" if row.critical_us >= 0 else "-"
    where = describe_site(row.module, row.source)
    return f"{describe_cause(row)}{where}: {sign}{duration(abs(row.critical_us))}"


def parts_table(comparison: Comparison) -> Table:
    parts = comparison.parts
    time = durations(us for part in parts.values() for us in (part.critical_us, part.total_us))
    rows = [
        [PART_TITLES[name], time(part.critical_us, signed=True), time(part.total_us, signed=True)]
        for name, part in parts.items()
        if time(abs(part.critical_us)) != time(0.0) or time(abs(part.total_us)) != time(0.0)
    ]
    rows += [["The step", time(sum(part.critical_us for part in parts.values()), signed=True), ""]] * (
        len(rows) > 1
    )
    return Table("Parts of the change", ["Part", "On the critical path", "In all"], rows)


def shown_causes(comparison: Comparison) -> list[OpChange]:
    rows = [row for row in comparison.causes if row.significant] or comparison.causes[:3]
    largest_us = max((abs(row.critical_us) for row in rows), default=0.0)
    return [row for row in rows if abs(row.critical_us) > _LEAST_SHARE * largest_us][:_ROWS]


def causes_table(comparison: Comparison) -> Table:
    causes = shown_causes(comparison)
    time = durations(us for row in causes for us in (row.base_us, row.new_us, row.critical_us))
    rows = [
        [
            describe_cause(row),
            row.shapes,
            row.module,
            row.source,
            calls_text(row) if row.kind in ("compute", "collective") else "",
            time(row.base_us),
            time(row.new_us),
            time(row.critical_us, signed=True),
        ]
        for row in causes
    ]
    note = (
        "" if all(row.significant for row in causes) else "None of these changed by more than its own noise."
    )
    headers = ["Cause", "Shapes", "Module", "Source", "Calls", "Base", "New", "On the path"]
    return Table("Causes", headers, rows, 4, note)


def other_kernels(comparison: Comparison) -> Table:
    rows = sorted(
        (row for row in comparison.ops if row.new_kernels and row.significant),
        key=lambda row: -abs(row.delta_us),
    )
    cells = [
        [row.name, row.shapes, ", ".join(row.base_kernels), ", ".join(row.new_kernels)]
        for row in rows[: _ROWS // 2]
    ]
    return Table(
        "Ops that chose other kernels", ["Operator", "Shapes", "Before", "Now"], cells, 4, width=_KERNEL_WIDTH
    )


def calls_text(row: OpChange) -> str:
    return " to ".join(dict.fromkeys(f"{calls:,}" for calls in (row.base_calls, row.new_calls)))
