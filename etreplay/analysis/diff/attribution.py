"""What a change in step time came from: parts that add up, and the calls, modules and lines behind it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

from etreplay.analysis.breakdown.modules import folded_name, without_numbers
from etreplay.analysis.diff.pairs import Pair, Part
from etreplay.analysis.stats import MIN_PROCESSES, Gate, independent_estimate, inlier_positions
from etreplay.results.costs import UNNAMED, Cost

ALL_HOST_WORK = "all through the step"
_MIN_SHARE = 0.005  # Of all op time. A smaller change is never significant.
_MAX_CHANGES = 20
_OWN_ROW_SHARE = 0.2  # Of the change in host work. The places that have less share a row.
_HOST_NOISE = 0.75  # Two processes can differ by this share in the gaps between their ops.
_KINDS = {"op": "compute", "transfer": "collective"}


@dataclass(frozen=True)
class OpChange:
    """The change in the summed time of some calls. With several ranks or steps, times are their mean."""

    name: str
    delta_us: float
    kind: str  # `compute`, `collective`, `module`, `line`, `host`, `loading`, `waiting`, `sync` or `other`.
    shapes: str  # A star is a size that varies from step to step.
    scope: str
    status: str  # `matched`, `added`, `removed`, or `changed` for a module with other ops or shapes.
    base_us: float
    new_us: float
    base_calls: float
    new_calls: float
    significant: bool  # It is past the threshold and the noise, so the report names it.
    share: float | None  # Of the change in step time, if there was one.
    module: str = ""  # Empty if its calls have several.
    source: str = ""  # That of the call that changed most.
    part: Part = "kernels"  # The one of `parts` that most of it counts for.
    critical_us: float = 0.0  # What it added to the step. Other work hid the rest of `delta_us`.
    phase: str = ""
    inner: str = ""  # The op inside it that does the work.
    base_kernels: list[str] = field(default_factory=list)  # With the next, only if it chose other kernels.
    new_kernels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PartChange:
    critical_us: float  # What it added to the step. These add up to the step's change.
    total_us: float  # Whether or not other work hid it.


class Attribution(NamedTuple):
    parts: dict[Part, PartChange]
    causes: list[OpChange]  # Of all parts, the likeliest first.
    ops: list[OpChange]  # By operator, shapes and scope.
    operators: list[OpChange]  # By operator alone, which shows a change that is spread thinly.
    modules: list[OpChange]
    lines: list[OpChange]

    def unexplained(self) -> float:
        """The share of the step's change that the significant rows leave, counting no op twice."""
        whole = {row.name: row for row in self.operators if row.significant}
        by_op = [
            *whole.values(),
            *(row for row in self.ops if row.significant and (row.inner or row.name) not in whole),
        ]
        by_module = [row for row in self.modules if row.significant]
        return min((1 - sum(row.share or 0.0 for row in rows) for rows in (by_op, by_module)), key=abs)


def attribute(pairs: list[Pair], step_delta_us: float | None, gate: Gate, drift: float = 1.0) -> Attribution:
    """`drift` is the factor by which the host may just have been slower, which makes no call significant."""
    ops = [pair for pair in pairs if pair.call.kind in _KINDS]
    rows = _Rows(pairs, step_delta_us, gate, drift)
    modules, parts = _Modules(ops), _parts(pairs)

    def by_shapes(pair: Pair) -> Hashable:
        scope = pair.call.scope if not (pair.base and pair.new) or pair.base.scope == pair.new.scope else ""
        return (
            pair.call.name,
            _shapes(pair),
            scope,
            modules.name(pair) in modules.changed and modules.name(pair),
        )

    computing = [pair for pair in ops if pair.call.kind == "op"]
    return Attribution(
        parts,
        _causes(pairs, rows, parts),
        rows.largest(ops, by_shapes),
        rows.largest(ops, _operator, lambda row, own: _summed(row, _operator(own[0]), row.kind)),
        rows.largest([pair for pair in computing if pair.call.module], modules.name, modules.row),
        rows.largest(
            [pair for pair in computing if pair.call.source],
            lambda pair: pair.call.source,
            lambda row, own: _summed(row, row.source, "line"),
        ),
    )


def _parts(pairs: list[Pair]) -> dict[Part, PartChange]:
    critical_us, total_us = dict.fromkeys(get_args(Part), 0.0), dict.fromkeys(get_args(Part), 0.0)
    for pair in (each for each in pairs if each.call.kind != "sync"):
        critical_us[pair.part] += pair.critical_us
        total_us[pair.part] += pair.delta_us
        critical_us["overlap"] += pair.exposed_us
    total_us["overlap"] = critical_us["overlap"]
    return {part: PartChange(critical_us[part], total_us[part]) for part in critical_us}


def _causes(pairs: list[Pair], rows: "_Rows", parts: dict[Part, PartChange]) -> list[OpChange]:
    def place(pair: Pair) -> Hashable:
        status = pair.base is None, pair.new is None
        return pair.part, pair.call.name, _shapes(pair), without_numbers(pair.call.module), status

    groups = _grouped((pair for pair in pairs if pair.call.kind != "sync"), place)
    least_us, spread = _OWN_ROW_SHARE * abs(parts["host"].critical_us), list[Pair]()
    causes = []
    for own in groups:
        if own[0].part == "host" and abs(sum(pair.critical_us for pair in own)) <= max(
            least_us, rows.least_us
        ):
            spread += own
        else:
            causes.append(own)
    found = [rows.row(own) for own in sorted(causes, key=_size)[-4 * _MAX_CHANGES :]]
    if spread:
        found.append(_summed(rows.row(spread), ALL_HOST_WORK, "host"))
    found += _overlap(pairs, rows, parts["overlap"].critical_us)
    significant_us = sum(row.critical_us for row in found if row.significant)
    sign = 1 if (significant_us or sum(part.critical_us for part in parts.values())) >= 0 else -1
    notable = [row for row in found if max(abs(row.critical_us), abs(row.delta_us)) >= rows.least_us / 5 > 0]
    notable.sort(
        key=lambda row: (
            not (row.significant and sign * row.critical_us > 0),
            -sign * row.critical_us,
            -abs(row.delta_us),
        )
    )
    return notable[:_MAX_CHANGES]


def _overlap(pairs: list[Pair], rows: "_Rows", exposed_us: float) -> list[OpChange]:
    """One row, named after the wait for the GPU that came or went, or else after what it laid bare."""
    if not exposed_us:
        return []
    sign = 1 if exposed_us > 0 else -1
    syncs = [
        pair for pair in pairs if pair.call.kind == "sync" and (pair.base if sign > 0 else pair.new) is None
    ]
    if syncs:
        own = [max(syncs, key=lambda pair: sign * pair.delta_us)]
    else:
        groups = _grouped(pairs, lambda pair: (pair.call.kind, pair.call.name))
        own = max(groups, key=lambda group: sign * sum(pair.exposed_us for pair in group))
        # Whether ops had hidden a transfer or the transfer them, it is the transfer that moved.
        transfers = [
            each for each in groups if each[0].part == "transfer" and 2 * _sum(each, 1) > abs(exposed_us)
        ]
        own = max(transfers, key=lambda each: _sum(each, 1), default=own) if own[0].call.kind == "op" else own
    row = replace(
        rows.row(own),
        part="overlap",
        delta_us=exposed_us,
        critical_us=exposed_us,
        base_kernels=[],
        new_kernels=[],
    )
    return [replace(row, significant=abs(exposed_us) >= rows.least_in_step_us, share=rows.share(exposed_us))]


class _Modules:
    """Layers that are alike on each of the two sides get one name."""

    def __init__(self, pairs: list[Pair]) -> None:
        by_path = {own[0].call.module: own for own in _grouped(pairs, lambda pair: pair.call.module)}
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for path, own in by_path.items():
            work = Counter(tuple(side and (side.name, side.shapes) for side in pair) for pair in own)
            alike[without_numbers(path), frozenset(work.items())].append(path)
        self._names = {
            path: name for paths in alike.values() for name in [folded_name(paths)] for path in paths
        }
        self.changed = {
            self._names[path]
            for path, own in by_path.items()
            if path and all(map(any, zip(*own, strict=True))) and not all(pair.is_same_work for pair in own)
        }

    def name(self, pair: Pair) -> str:
        return self._names.get(pair.call.module, "")

    def row(self, row: OpChange, pairs: list[Pair]) -> OpChange:
        """Its shapes are those of the costliest forward call that has new ones."""
        row = replace(_summed(row, name := self.name(pairs[0]), "module"), module=row.module)
        reshaped = [pair for pair in pairs if pair.base and pair.new and not pair.is_same_work]
        shown = max(
            reshaped, key=lambda pair: (pair.call.phase != "backward", pair.call.total_us), default=None
        )
        return (
            replace(row, status="changed", shapes=_shapes(shown) if shown else "")
            if name in self.changed
            else row
        )


class _Rows:
    def __init__(self, pairs: list[Pair], step_delta_us: float | None, gate: Gate, drift: float) -> None:
        self._step_delta_us, self._gate, self._drift = step_delta_us, gate, drift
        ops_us = sum(pair.base.total_us for pair in pairs if pair.base and pair.call.kind in _KINDS)
        step_us = sum(pair.base.critical_us for pair in pairs if pair.base)
        self.least_us, self.least_in_step_us = _MIN_SHARE * ops_us, gate.threshold * step_us

    def largest(
        self,
        pairs: list[Pair],
        key: Callable[[Pair], Hashable],
        finish: Callable[[OpChange, list[Pair]], OpChange] = lambda row, _: row,
    ) -> list[OpChange]:
        """The largest changes, from slowdowns to speed-ups. Other work is a fact, however small its time."""
        groups = _grouped(pairs, key)
        tested = sum(max(_sum(own, 0), _sum(own, 1)) >= self.least_us for own in groups)
        rows = (finish(self.row(own, tested), own) for own in sorted(groups, key=_size)[-4 * _MAX_CHANGES :])
        kept = [row for row in rows if abs(row.delta_us) >= self.least_us / 5 or row.status != "matched"]
        kept.sort(key=lambda row: (row.status != "changed", -abs(row.delta_us)))
        return sorted(kept[:_MAX_CHANGES], key=lambda row: -row.delta_us)

    def share(self, critical_us: float) -> float | None:
        return critical_us / self._step_delta_us if self._step_delta_us else None

    def row(self, pairs: list[Pair], tested: int = _MAX_CHANGES) -> OpChange:
        """`tested` is how many rows could have been flagged, for Bonferroni's correction."""
        leading = max(pairs, key=lambda pair: abs(pair.delta_us))
        call, (before, after) = (
            leading.call,
            ([each for each in side if each] for side in zip(*pairs, strict=True)),
        )
        base_us, new_us, critical_us = _sum(pairs, 0), _sum(pairs, 1), sum(pair.critical_us for pair in pairs)
        paths = list(dict.fromkeys(pair.call.module for pair in pairs))
        kernels = [list(dict.fromkeys(side.kernels)) if side else [] for side in leading]
        is_other = (
            leading.base
            and leading.new
            and all(kernels)
            and {*kernels[0]} != {*kernels[1]}
            and [UNNAMED] not in kernels
        )
        return OpChange(
            call.name,
            new_us - base_us,
            _KINDS.get(call.kind, call.kind),
            _shapes(leading),
            call.scope if len({each.scope for each in (*before, *after)}) == 1 else "",
            "matched" if before and after else "added" if after else "removed",
            base_us,
            new_us,
            _count(before),
            _count(after),
            self._is_significant(pairs, before, after, tested),
            self.share(critical_us),
            folded_name(paths) if len(set(map(without_numbers, paths))) == 1 else "",
            call.source,
            leading.part,
            critical_us,
            call.phase,
            call.inner,
            kernels[0] if is_other else [],
            kernels[1] if is_other else [],
        )

    def _is_significant(self, pairs: list[Pair], before: list[Cost], after: list[Cost], tested: int) -> bool:
        base_us, new_us = _sum(pairs, 0), _sum(pairs, 1)
        expected_us = sum(each.total_us * (self._drift if each.is_on_host else 1.0) for each in before)
        delta_us = min(new_us - base_us, new_us - expected_us, key=abs)
        least_us = self.least_us if pairs[0].call.kind in _KINDS else self.least_in_step_us
        if abs(delta_us) < least_us or (new_us - base_us) * (new_us - expected_us) <= 0:
            return False
        if not (before and after):
            return True
        least_share = _HOST_NOISE if before[0].kind == "host" else self._gate.threshold
        if abs(delta_us) < max(least_share * min(base_us, new_us), abs(expected_us - base_us)):
            return False
        base, new = (
            list(map(sum, zip(*(each.samples_us for each in side), strict=False))) for side in (before, after)
        )
        if not (base or new):  # Steps that differ are no samples of one time.
            return True
        if min(len(base), len(new)) < MIN_PROCESSES or min(*base, *new) <= 0:
            return False
        kept_base, kept_new = inlier_positions(base, new)
        confidence = 1 - (1 - self._gate.confidence) / max(tested, 1)
        estimate = independent_estimate([base[i] for i in kept_base], [new[i] for i in kept_new], confidence)
        return estimate.low > 0 if delta_us > 0 else estimate.high < 0


def _grouped(pairs: Iterable[Pair], key: Callable[[Pair], Hashable]) -> list[list[Pair]]:
    groups: dict[Hashable, list[Pair]] = defaultdict(list)
    for pair in pairs:
        groups[key(pair)].append(pair)
    return list(groups.values())


def _size(pairs: list[Pair]) -> float:
    return abs(sum(pair.delta_us for pair in pairs)) + abs(sum(pair.critical_us for pair in pairs))


def _sum(pairs: list[Pair], side: int) -> float:
    return sum(cost.total_us for pair in pairs if (cost := pair[side]))


def _count(costs: list[Cost]) -> float:
    calls = round(sum(cost.calls for cost in costs), 2)
    return int(calls) if calls == int(calls) else calls


def _shapes(pair: Pair) -> str:
    """An optimizer's only follow those of the parameters, so they say nothing new."""
    texts = list(dict.fromkeys(side.shapes for side in pair if side and side.shapes))
    if len(texts) > 1 and pair.call.phase == "optimizer" and not pair.call.module:
        return ""
    return " to ".join(texts)


def _operator(pair: Pair) -> str:
    names = [side.inner or side.name for side in pair if side]
    return (
        " to ".join(dict.fromkeys(names))
        if all(side and side.inner for side in pair)
        else pair.call.inner or pair.call.name
    )


def _summed(row: OpChange, name: str, kind: str) -> OpChange:
    """A row of unlike calls."""
    row = replace(row, name=name, kind=kind, shapes="", scope="", inner="", base_kernels=[], new_kernels=[])
    return replace(row, source="") if kind == "host" else row
