"""Which ops, collectives and modules a change in step time came from."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from etreplay.analysis.breakdown.modules import folded_name, without_numbers
from etreplay.analysis.diff.match import match
from etreplay.analysis.stats import MIN_PROCESSES, Gate, independent_estimate, inlier_positions
from etreplay.results.model import CollectiveRow, OpRow, Result

_STEP_COUNTER = re.compile(r"#\d+$")  # As in "step#12", which names one iteration.
_MIN_SHARE = 0.005  # Of all op time. A smaller change is never significant.
_MAX_CHANGES = 20

_Rows = list[OpRow | CollectiveRow]
# How often a module calls each operator on each set of shapes.
_Work = frozenset[tuple[tuple[str, str], int]]


class _Key(NamedTuple):
    name: str
    kind: str
    shapes: str = ""
    scope: str = ""
    module: str = ""  # Only that of an op whose module does other work than before.
    is_changed_module: bool = False


@dataclass(frozen=True)
class OpChange:
    """The change in the summed time of all calls with one name, shapes and scope.

    With several ranks, times are the mean over the ranks.
    """

    name: str
    delta_us: float
    kind: str  # `compute`, `collective`, or `module` for all of a module's own ops.
    shapes: str
    scope: str
    status: str  # `matched`, `added`, `removed`, or `changed` for a module with other ops or shapes.
    base_us: float
    new_us: float
    base_calls: int
    new_calls: int
    significant: bool  # It is past the threshold and the noise, so the report names it.
    share: float | None  # Of the change in step time, if there was one.
    module: str = ""  # Empty if its calls have several.
    source: str = ""  # That of its costliest call.


class Attribution(NamedTuple):
    ops: list[OpChange]  # By operator, shapes and scope.
    operators: list[OpChange]  # By operator alone, which shows a change that is spread thinly.
    modules: list[OpChange]

    def unexplained(self) -> float:
        """The share of the step's change that the significant rows leave, counting no op twice."""
        whole = {row.name: row for row in self.operators if row.significant}
        by_op = [*whole.values(), *(row for row in self.ops if row.significant and row.name not in whole)]
        by_module = [row for row in self.modules if row.significant]
        return min((1 - sum(row.share or 0.0 for row in rows) for rows in (by_op, by_module)), key=abs)


def attribute(base: Result, new: Result, step_delta_us: float | None, gate: Gate) -> Attribution:
    """Match the ops of two results and list the largest changes, from slowdowns to speed-ups."""
    # A compiled step has no times for single ops, which does not mean that they were removed.
    with_ops = all(any(op.replay_us is not None for op in result.ops) for result in (base, new))
    modules = _Modules(base, new)
    before, after = _groups(base, with_ops, modules), _groups(new, with_ops, modules)
    if not before or not after:
        return Attribution([], [], [])
    ranks = (_rank_count(base), _rank_count(new))

    def changes(
        before: dict[_Key, _Rows], after: dict[_Key, _Rows], renames: dict[_Key, _Key]
    ) -> list[OpChange]:
        return _changes(_regrouped(before, renames), _regrouped(after, renames), ranks, step_delta_us, gate)

    return Attribution(
        changes(before, after, _common_keys(before, after)),
        changes(before, after, {key: _Key(key.name, key.kind) for key in before | after}),
        changes(modules.groups(base), modules.groups(new), {}),
    )


class _Modules:
    """The modules of two results. Layers that are alike in each of the two get one name."""

    def __init__(self, base: Result, new: Result) -> None:
        works = _work_by_module(base), _work_by_module(new)
        alike: dict[tuple[str, _Work | None, _Work | None], list[str]] = defaultdict(list)
        for path in works[0] | works[1] if all(works) else ():
            alike[without_numbers(path), works[0].get(path), works[1].get(path)].append(path)
        self._names = {
            path: name for paths in alike.values() for name in [folded_name(paths)] for path in paths
        }
        self.changed = {
            self._names[paths[0]]
            for (_, *sides), paths in alike.items()
            if all(sides) and sides[0] != sides[1]
        }
        # Of each one's largest forward op, on each side.
        self._shapes: dict[tuple[int, str | None], str] = {}
        for side, result in enumerate((base, new)):
            for op in sorted(result.ops, key=lambda op: (op.phase != "backward", op.bytes or 0)):
                self._shapes[side, self._names.get(op.module or "")] = op.shapes

    def key(self, op: OpRow, scope: str) -> _Key:
        name = self._names.get(op.module or "")
        if self.changed and op.module is None and op.phase == "optimizer":
            return _Key(op.name, op.kind, "", scope)  # Its shapes only follow those of the parameters.
        return _Key(op.name, op.kind, op.shapes, scope, name if name and name in self.changed else "")

    def groups(self, result: Result) -> dict[_Key, _Rows]:
        groups: dict[_Key, _Rows] = defaultdict(list)
        for op in result.ops:
            if (
                op.replay_us is not None
                and op.kind == "compute"
                and (name := self._names.get(op.module or ""))
            ):
                old, new = self._shapes.get((0, name)), self._shapes.get((1, name))
                shapes = f"{old} to {new}" if name in self.changed and old != new else ""
                groups[_Key(name, "module", shapes, is_changed_module=name in self.changed)].append(op)
        return groups


def _work_by_module(result: Result) -> dict[str, _Work]:
    calls: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for op in result.ops:
        if op.module and op.kind == "compute":
            calls[op.module][op.name, op.shapes] += 1
    return {path: frozenset(own.items()) for path, own in calls.items()}


def _groups(result: Result, with_ops: bool, modules: _Modules) -> dict[_Key, _Rows]:
    """The timed collectives and, if `with_ops`, the timed ops.

    A collective counts once, by its latency, which includes its launch op and its wait op.
    """
    groups: dict[_Key, _Rows] = defaultdict(list)
    collectives = [row for row in result.collectives if row.replay_us is not None]
    collective_scopes = {(row.rank, row.node): "" for row in collectives}
    for op in result.ops:
        scope = " / ".join(_STEP_COUNTER.sub("", label) for label in op.scope)
        if (op.rank, op.node) in collective_scopes:
            collective_scopes[op.rank, op.node] = scope
        elif with_ops and op.replay_us is not None and op.kind != "wait":
            groups[modules.key(op, scope)].append(op)
    for row in collectives:
        shapes = f"{row.bytes:,} bytes on {len(row.group):,} ranks"
        groups[_Key(row.kind, "collective", shapes, collective_scopes[row.rank, row.node])].append(row)
    return groups


def _rank_count(result: Result) -> int:
    return len({op.rank for op in result.ops} | {row.rank for row in result.collectives})


def _common_keys(before: dict[_Key, _Rows], after: dict[_Key, _Rows]) -> dict[_Key, _Key]:
    """One key for calls that only moved to another scope, or got other shapes within one module."""
    _, removed, added = match(before, after, lambda key: key)
    scopeless, shapeless = partial(_Key._replace, scope=""), partial(_Key._replace, shapes="")
    moved = {scopeless(old) for old, _ in match(removed, added, scopeless)[0]}
    reshaped = {
        shapeless(old): old._replace(shapes=f"{old.shapes} to {now.shapes}")
        for old, now in match(removed[::-1], added[::-1], shapeless)[0][::-1]
        if old.module
    }
    return {
        key: reshaped.get(shapeless(key)) or (scopeless(key) if scopeless(key) in moved else key)
        for key in (*removed, *added)
    }


def _regrouped(groups: dict[_Key, _Rows], renames: dict[_Key, _Key]) -> dict[_Key, _Rows]:
    merged: dict[_Key, _Rows] = defaultdict(list)
    for key, rows in groups.items():
        merged[renames.get(key, key)] += rows
    return merged


def _changes(
    before: dict[_Key, _Rows],
    after: dict[_Key, _Rows],
    ranks: tuple[int, int],
    step_delta_us: float | None,
    gate: Gate,
) -> list[OpChange]:
    times = {
        key: (_total_us(before.get(key, [])) / ranks[0], _total_us(after.get(key, [])) / ranks[1])
        for key in before | after
    }
    min_delta_us = _MIN_SHARE * sum(base_us for base_us, _ in times.values())
    # Bonferroni's correction, over the ops that are large enough to be flagged at all.
    tested = [pair for pair in times.values() if max(pair) >= min_delta_us]
    confidence = 1 - (1 - gate.confidence) / max(len(tested), 1)
    changes = []
    ranked = sorted(times, key=lambda key: (not key.is_changed_module, -abs(times[key][1] - times[key][0])))
    for key in ranked[:_MAX_CHANGES]:
        base_us, new_us = times[key]
        delta_us = new_us - base_us
        status = "matched"
        if key not in before:
            status = "added"
        elif key not in after:
            status = "removed"
        if abs(delta_us) < min_delta_us / 5 and status == "matched" and not key.is_changed_module:
            continue
        calls = len(before.get(key, [])), len(after.get(key, []))
        significant = abs(delta_us) >= min_delta_us
        if significant and status == "matched":
            past_threshold = abs(delta_us) >= gate.threshold * base_us
            significant = past_threshold and _beyond_noise(
                before[key], after[key], ranks, delta_us, confidence
            )
        status = "changed" if key.is_changed_module else status
        share = delta_us / step_delta_us if step_delta_us else None
        identity = (key.kind, key.shapes, key.scope, status)
        site = _site(after.get(key) or before[key])
        changes.append(
            OpChange(key.name, delta_us, *identity, base_us, new_us, *calls, significant, share, *site)
        )
    return sorted(changes, key=lambda change: -change.delta_us)


def _site(rows: _Rows) -> tuple[str, str]:
    ops = [row for row in rows if isinstance(row, OpRow)]
    paths = list(dict.fromkeys(op.module or "" for op in ops))
    module = folded_name(paths) if len(set(map(without_numbers, paths))) == 1 else ""
    return module, (max(ops, key=lambda op: op.replay_us or 0.0).source or "") if ops else ""


def _total_us(rows: _Rows) -> float:
    return sum(row.replay_us or 0.0 for row in rows)


def _beyond_noise(
    before: _Rows, after: _Rows, ranks: tuple[int, int], delta_us: float, confidence: float
) -> bool:
    base, new = _process_totals(before, ranks[0]), _process_totals(after, ranks[1])
    if min(len(base), len(new)) < MIN_PROCESSES or min(*base, *new) <= 0:
        return False
    kept_base, kept_new = inlier_positions(base, new)
    estimate = independent_estimate([base[i] for i in kept_base], [new[i] for i in kept_new], confidence)
    return estimate.low > 0 if delta_us > 0 else estimate.high < 0


def _process_totals(rows: _Rows, ranks: int) -> list[float]:
    return [sum(times) / ranks for times in zip(*(row.repeats_us or [] for row in rows), strict=False)]
