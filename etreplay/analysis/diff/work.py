"""What two steps do, counted without a clock, and which ops and modules a difference comes from."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, partial
from operator import attrgetter
from typing import Literal, NamedTuple

from etreplay.analysis.breakdown.modules import folded_name, without_numbers
from etreplay.analysis.diff.batches import Batches, Weights, masked, weigh
from etreplay.analysis.diff.match import in_columns, match
from etreplay.analysis.diff.sides import steps_of
from etreplay.results.model import OpRow, Result, step_count

# In this order, the first that rose is the likeliest cause of the others' rise.
FigureName = Literal["flops", "host_syncs", "communication_bytes", "bytes", "ops", "peak_bytes"]

OLDER_TENSORS = "tensors from before the step"
_MOST_CAUSES = 20
_CONFIDENCE = 0.999  # Each figure of each rank is tested, and lengths have a long tail.
_NUMBERS = re.compile(r"\d+|\[[-\d,.]+\]")  # Plain, or folded as in "[0-11]".


@dataclass(frozen=True)
class Cause:
    """The calls of one operator in one module, or all of a module's, that the other side lacks."""

    name: str
    delta: float  # In its figure's unit.
    status: str  # `added`, `removed`, `changed`, or `kept` for results that now outlive the step.
    shapes: str
    module: str
    source: str
    base_calls: int
    new_calls: int


@dataclass(frozen=True)
class Figure:
    """With several ranks, that of the rank where it rose most."""

    base: float  # Over several steps it is their mean, and so may not be whole.
    new: float
    change: float | None  # None for a rise from nothing.
    rank: int
    ops: list[Cause] = field(default_factory=list)  # Calls that one side lacks, the likeliest cause first.
    modules: list[Cause] = field(default_factory=list)

    margin: float | None = 0.0  # By how much other batches could move the difference. None if by any amount.

    def rose_past(self, threshold: float) -> bool:
        return self.margin is not None and _exceeds(self.new - self.margin, self.base, threshold)

    def fell_past(self, threshold: float) -> bool:
        return self.margin is not None and self.new + self.margin < self.base * (1 - threshold)

    def may_have_risen(self, threshold: float) -> bool:
        return self.margin is None or _exceeds(self.new + self.margin, self.base, threshold)


def _exceeds(new: float, base: float, threshold: float) -> bool:
    return round(new / base - 1, 9) > threshold if base > 0 else new > 0


class _Call(NamedTuple):
    op: OpRow
    amount: float
    neighbours: tuple[str, str] = ("", "")  # The operators before and after it.


_Calls = dict[int, list[_Call]]  # By rank.


class _Steps:
    """The weights of two results' steps. Each rank has batches of its own."""

    def __init__(self, base: Result, new: Result) -> None:
        self.results = base, new
        self.batches = cache(self._batches)

    def _batches(self, old: int, rank: int) -> Batches:
        if not any(each.trace.steps or each.trace.varies for each in self.results):
            return Batches(Weights([Fraction(1)]), Weights([Fraction(1)]))
        return weigh(steps_of(self.results[0], old)[1], steps_of(self.results[1], rank)[1])

    def split(self, side: int, calls: list[_Call]) -> list[list[_Call]]:
        numbers = self.results[side].trace.steps
        return [[call for call in calls if call.op.step == number] for number in numbers] or [calls]

    def mean_calls(self, side: int, calls: list[_Call], weights: Weights) -> list[_Call]:
        if len(steps := self.split(side, calls)) == 1:
            return calls
        found, factors = [], list(map(float, weights.of_steps))
        for column in in_columns(steps, lambda call: (call.op.name, call.op.module, call.op.source)):
            first, amount = (
                next(iter(column.values())),
                sum(factors[at] * each.amount for at, each in column.items()),
            )
            op = replace(first.op, shapes=masked(each.op.shapes for each in column.values()))
            found.append(first._replace(op=op, amount=float(f"{amount:.12g}")))
        return found

    def figure(self, ranks: tuple[int, int], values: Sequence[Sequence[float]]) -> Figure:
        batches = self.batches(*ranks)
        before, after = (_whole(weights.mean(own)) for weights, own in zip(batches[:2], values, strict=True))
        margin, ratio = batches.margin(values[0], values[1], _CONFIDENCE), _ratio(before, after)
        change = None if ratio == math.inf else ratio - 1
        return Figure(before, after, change, ranks[1], margin=None if margin == math.inf else margin)


def _whole(amount: float) -> float:
    return int(amount) if amount == int(amount) else amount


def work_figures(base: Result, new: Result) -> dict[FigureName, Figure]:
    """The figures of work that both results have."""
    figures: dict[FigureName, Figure] = {}
    if not (base.ops and new.ops):
        return figures
    are_counted = _both_have(base, new, lambda op: op.syncs)
    steps = _Steps(base, new)

    def add(name: FigureName, amount_of: Callable[[OpRow], int | None]) -> None:
        figures[name] = _figure(
            steps, *(_calls(result, map(amount_of, result.ops)) for result in (base, new))
        )

    # What only one side has counted must not pass for a change.
    uncounted = {op.name for op in (*base.ops, *new.ops) if op.unknown_cost and op.flops is None}
    add("flops", lambda op: None if op.name in uncounted else op.flops)
    if are_counted:
        add("host_syncs", lambda op: op.syncs)
    figures["communication_bytes"] = _figure(
        steps, *(_calls(each, _collective_bytes(each)) for each in (base, new))
    )
    if are_counted:
        add("bytes", lambda op: op.bytes if op.kind == "compute" else 0)
        add("ops", lambda op: op.kind == "compute" and bool(op.bytes))
    if base.memory.estimated_peak_bytes and new.memory.estimated_peak_bytes is not None:
        figures["peak_bytes"] = _peak_figure(steps)
    return figures


def describe_batches(base: Result, new: Result) -> str:
    return _Steps(base, new).batches(base.ops[0].rank, new.ops[0].rank).describe()


def grown_unknowns(base: Result, new: Result) -> list[str]:
    """The operators of unknown cost that some rank calls more often than before, or on more bytes."""
    names = dict.fromkeys(op.name for op in (*new.ops, *base.ops) if op.unknown_cost)
    steps = _Steps(base, new)

    def grew(name: str, amount_of: Callable[[OpRow], int | None]) -> bool:
        sides = (_calls(each, (op.name == name and amount_of(op) for op in each.ops)) for each in (base, new))
        return _largest_rise(steps, *sides)[1].may_have_risen(0.0)

    return [name for name in names if grew(name, lambda op: 1) or grew(name, lambda op: op.bytes)]


def is_same_work(base: Result, new: Result, figures: dict[FigureName, Figure]) -> bool:
    """The same ops on the same shapes, in any order. How long their results are kept may differ."""
    steps, sides = _Steps(base, new), []
    for side, result in enumerate((base, new)):
        even = Weights([Fraction(1, step_count(result))] * step_count(result))
        by_rank = _calls(result, (1 for _ in result.ops)).values()
        sides.append([call.op for own in by_rank for call in steps.mean_calls(side, own, even)])
    pairs, removed, added = match(sides[0], sides[1], attrgetter("rank", "name", "shapes"))
    amounts_agree = all(each.base == each.new for name, each in figures.items() if name != "peak_bytes")
    return bool(pairs) and not (removed or added) and amounts_agree


def _both_have(base: Result, new: Result, amount_of: Callable[[OpRow], int | None]) -> bool:
    return all(any(amount_of(op) is not None for op in result.ops) for result in (base, new))


def _calls(result: Result, amounts: Iterable[int | None]) -> _Calls:
    calls: _Calls = {op.rank: [] for op in result.ops}
    names = ["", *(op.name for op in result.ops), ""]
    for position, (op, amount) in enumerate(zip(result.ops, amounts, strict=True)):
        if amount:
            calls[op.rank].append(_Call(op, int(amount), (names[position], names[position + 2])))
    return calls


def _collective_bytes(result: Result) -> list[int]:
    sizes: Counter[tuple[int, int]] = Counter()
    for row in result.collectives:
        sizes[row.rank, row.node] += row.bytes
    return [sizes.pop((op.rank, op.node), 0) for op in result.ops]


def _figure(steps: _Steps, base: _Calls, new: _Calls) -> Figure:
    old, figure = _largest_rise(steps, base, new)
    if figure.base == figure.new:
        return figure
    batches = steps.batches(old, figure.rank)
    calls = steps.mean_calls(0, base[old], batches.base), steps.mean_calls(1, new[figure.rank], batches.new)
    ops, modules = _causes(*calls)
    return replace(figure, ops=ops, modules=modules)


def _largest_rise(steps: _Steps, base: _Calls, new: _Calls) -> tuple[int, Figure]:
    """The base's rank, and the figure where it rose most. With other ranks on each side, of the busiest."""
    ranks = [(rank, rank) for rank in new]
    if base.keys() != new.keys():
        ranks = [
            (max(base, key=lambda rank: _total(base[rank])), max(new, key=lambda rank: _total(new[rank])))
        ]
    figures = {
        old: steps.figure(
            (old, rank), [list(map(_total, steps.split(*each))) for each in enumerate((base[old], new[rank]))]
        )
        for old, rank in ranks
    }
    return max(
        figures.items(),
        key=lambda item: (_ratio(item[1].base, item[1].new - (item[1].margin or 0)), item[1].new),
    )


def _ratio(before: float, after: float) -> float:
    return after / before if before > 0 else math.inf if after > 0 else 1.0


def _total(calls: Iterable[_Call]) -> float:
    return sum(call.amount for call in calls)


def _peak_figure(steps: _Steps) -> Figure:
    """The estimated peak, since a dry run has that too, and no kernel's scratch memory moves it."""
    base, new = steps.results
    before, after = base.memory.estimated_peak_bytes or 0, new.memory.estimated_peak_bytes or 0
    (old, at_old_peak), (rank, at_new_peak) = _at_peak(base), _at_peak(new)
    knows_ops = _both_have(base, new, lambda op: op.at_peak_bytes)
    ops, modules = _causes(at_old_peak, at_new_peak) if knows_ops and before != after else ([], [])
    if after > before and _both_have(base, new, lambda op: op.kept_bytes):
        # What a step keeps beyond its end piles up, so it comes before the heap that earlier steps left.
        kept = [_calls(result, (op.kept_bytes for op in result.ops)) for result in (base, new)]
        leaks = _causes(kept[0].get(old, []), kept[1].get(rank, []))
        older = sum(cause.delta for cause in ops if cause.name == OLDER_TENSORS and not cause.module)
        if older > (after - before) / 2 or any(2 * cause.delta > after - before for cause in leaks[0]):
            ops, modules = _leaks_first(leaks[0], ops), _leaks_first(leaks[1], modules)
    if steps.batches(old, rank).are_exact:
        return Figure(before, after, after / before - 1, rank, ops, modules)
    # The largest batch that a side happened to get would decide.
    rows = steps_of(base, old)[0], steps_of(new, rank)[0]
    peaks = [[max((op.live_bytes or 0 for op in own), default=0) for own in side] for side in rows]
    return replace(steps.figure((old, rank), peaks), ops=ops, modules=modules)


def _leaks_first(leaks: list[Cause], at_peak: list[Cause]) -> list[Cause]:
    def place(cause: Cause) -> tuple[str, str]:
        return "" if cause.name == cause.module else cause.name, _NUMBERS.sub("", cause.module)

    first = {place(cause): replace(cause, status="kept") for cause in leaks if cause.delta > 0}
    rest = (each for each in at_peak if each.name == OLDER_TENSORS or place(each) not in first)
    return [*first.values(), *rest][:_MOST_CAUSES]


def _at_peak(result: Result) -> tuple[int, list[_Call]]:
    """The fullest rank, and all that is alive at its peak."""
    memory = result.memory
    rank = memory.largest[0].rank if memory.largest else result.ops[0].rank
    calls = _calls(result, (op.at_peak_bytes for op in result.ops)).get(rank, [])
    older = Counter(memory.by_module)
    older.subtract(_by_module(calls))
    calls += [_Call(OpRow(rank, 0, OLDER_TENSORS, module=path), size) for path, size in (+older).items()]
    rest = (memory.estimated_peak_bytes or 0) - _total(calls)
    return rank, [*calls, _Call(OpRow(rank, 0, OLDER_TENSORS), rest)] if rest > 0 else calls


def _by_module(calls: list[_Call]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for call in calls:
        sizes[call.op.module or ""] += int(call.amount)
    return sizes


def _causes(base: list[_Call], new: list[_Call]) -> tuple[list[Cause], list[Cause]]:
    """The causes of a change by operator, and by module. The largest in its direction comes first."""
    sign = 1 if _total(new) >= _total(base) else -1
    removed, added = _without_partners(base, new)
    # An optimizer's work only follows the parameters, so a module that was resized is the better lead.
    resized = {call.op.module for call in removed} & {call.op.module for call in added} - {None}

    on_both = {call.op.module for call in base} & {call.op.module for call in new}

    def ranked(label: Callable[[OpRow], str | None]) -> list[Cause]:
        groups: dict[tuple[bool, str, str], tuple[list[_Call], list[_Call]]] = defaultdict(lambda: ([], []))
        for side, calls in enumerate((removed, added)):
            for call in calls:
                if (name := label(call.op)) is not None:
                    follows = bool(resized) and not call.op.module
                    groups[follows, name, without_numbers(call.op.module or "")][side].append(call)
        causes = [(follows, _cause(name, *sides, on_both)) for (follows, name, _), sides in groups.items()]
        causes.sort(key=lambda pair: (sign * pair[1].delta < 0, pair[0], -abs(pair[1].delta)))
        return [cause for _, cause in causes if cause.delta][:_MOST_CAUSES]

    return ranked(lambda op: op.name), ranked(lambda op: "" if op.module else None)


def _without_partners(base: list[_Call], new: list[_Call]) -> tuple[list[_Call], list[_Call]]:
    """Cancel equal calls, those in the likest places first, so that what is left is where the change is.

    Source lines and the numbers in module paths shift with any edit, so they need not agree.
    """

    def key(parts: int, call: _Call) -> Hashable:
        return (
            call.op.name,
            call.op.shapes,
            call.amount,
            (call.op.module, call.neighbours, call.op.source)[:parts],
        )

    return match(base, new, *(partial(key, parts) for parts in (3, 2, 1, 0)))[1:]


def _cause(name: str, removed: list[_Call], added: list[_Call], on_both: set[str | None]) -> Cause:
    """Without a name, it goes by its module. Shapes and source are those of the largest forward call."""
    largest = [
        max(side, key=lambda call: (call.op.phase != "backward", call.amount)).op
        for side in (removed, added)
        if side
    ]
    module = folded_name(list(dict.fromkeys(call.op.module or "" for call in (*removed, *added))))
    stays = not name and any(call.op.module in on_both for call in (*removed, *added))
    status = "changed" if stays or (removed and added) else "added" if added else "removed"
    shapes = " to ".join(
        dict.fromkeys(op.shapes for op in largest if op.shapes and op.name == largest[-1].name)
    )
    delta, source = _whole(round(_total(added) - _total(removed), 4)), largest[-1].source or ""
    return Cause(name or module, delta, status, shapes, module, source, len(removed), len(added))
