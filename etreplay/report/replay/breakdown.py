"""What bounds a step and where its time goes, in parts that add up to the headline's time."""

from collections import defaultdict
from typing import NamedTuple

from etreplay.analysis.breakdown.modules import Branch, folded_name, module_tree, without_numbers
from etreplay.analysis.breakdown.parts import StepParts
from etreplay.report import units
from etreplay.report.document import Table, without_start
from etreplay.results.model import OpRow, Result

_NAMED_MODULES = 3
_DIVIDED_SHARE = 0.5  # A module with more of the time says little, so its submodules are named instead.


class _Part(NamedTuple):
    name: str
    time_us: float
    place: str = ""
    calls: int = 0


def describe_bounds(parts: StepParts) -> str:
    first, *others = (
        f"{bound} {units.percent(us / parts.total_us)}" for bound, us in parts.by_bound().items()
    )
    return f"{first}, then {', '.join(others)}" if others else first


def time_table(result: Result, parts: StepParts, limit: int, width: int) -> Table:
    """At most `limit` parts, and their total. A terminal cuts names to `width`."""
    between = "GPU idle, waiting for the host" if parts.on_gpu else "host, between the ops"
    fixed = [
        _Part(between, parts.between_us),
        _Part("held, not measured", parts.held_us),
        _Part("exposed communication", parts.communication_us),
        _Part("ops, not timed one by one", 0.0 if parts.ops else parts.ops_us),
    ]
    fixed, operators = [part for part in fixed if part.time_us > 0], _operators(parts)
    room = limit - len(fixed)
    named, rest = (
        (operators, []) if len(operators) <= room else (operators[: room - 1], operators[room - 1 :])
    )
    shown = sorted([*named, *fixed], key=lambda part: -part.time_us)
    if rest:
        time_us, calls = sum(part.time_us for part in rest), sum(part.calls for part in rest)
        shown.append(_Part(f"{len(rest):,} other operators", time_us, "", calls))
    shown.append(_Part("Step", parts.total_us))
    time = units.durations([parts.total_us])
    rows = [
        [
            name,
            place,
            f"{calls:,}" if calls else "",
            time(time_us),
            units.percent(time_us / parts.total_us),
        ]
        for name, time_us, place, calls in shown
    ]
    title = "Where the time goes" + (f", on rank {parts.rank}" if result.step.rank_median_ms else "")
    headers = ["Part", "Costliest in", "Calls", "Time", "Share"]
    return Table(title, headers, rows, 2, _modules(result, parts, width), single_lines=True, width=width)


def _operators(parts: StepParts) -> list[_Part]:
    calls: dict[str, list[tuple[OpRow, float]]] = defaultdict(list)
    for op, time_us in parts.ops:
        calls[op.name].append((op, time_us))
    operators = [
        _Part(name, sum(time_us for _, time_us in own), _main_place(own), len(own))
        for name, own in calls.items()
    ]
    return sorted(operators, key=lambda part: -part.time_us)


def _main_place(calls: list[tuple[OpRow, float]]) -> str:
    """The layers, or else the line, in which these calls take longest."""
    times: dict[str, float] = defaultdict(float)
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for op, time_us in calls:
        place = "(optimizer)" if op.phase == "optimizer" else op.source or ""
        place = _module_name(op.module, op.module_class or "") if op.module else place
        kind = without_numbers(place) if op.module else place
        times[kind] += time_us
        places[kind][place] = None
    return folded_name(list(places[max(times, key=times.__getitem__)]))


def _module_name(path: str, module_class: str) -> str:
    """The layers of a Sequential have only numbers, which would read as figures."""
    return path if any(map(str.isalpha, path)) else f"{module_class} {path}".strip()


def _modules(result: Result, parts: StepParts, width: int) -> str:
    tree = module_tree(result) if parts.ops else None
    if tree is None or not (total_us := tree.totals["replay_us"]):
        return ""
    shares: dict[str, float] = defaultdict(float)

    def add(branch: Branch) -> None:
        own_us = branch.totals["replay_us"]
        below_us = sum(child.totals["replay_us"] for child in branch.children)
        if own_us > _DIVIDED_SHARE * total_us and below_us > _DIVIDED_SHARE * own_us:
            for child in branch.children:
                add(child)
        elif own_us:
            name = _module_name(branch.path, branch.module_class) if branch.path else branch.name.strip("()")
            shares[name] += own_us / total_us * parts.ops_us / parts.total_us

    add(tree)
    largest = sorted(shares, key=lambda name: -shares[name])[:_NAMED_MODULES]
    named = (f"{without_start(name, width)} ({units.percent(shares[name])})" for name in largest)
    return f"Modules: {', '.join(named)}"
