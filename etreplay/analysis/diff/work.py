"""What two steps do, counted without a clock, and which ops and modules a difference comes from."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple

from etreplay.analysis.breakdown.modules import folded_name, without_numbers
from etreplay.analysis.diff.match import match
from etreplay.results.model import OpRow, Result

# In this order, the first that rose is the likeliest cause of the others' rise.
FigureName = Literal["flops", "host_syncs", "communication_bytes", "bytes", "ops", "peak_bytes"]

OLDER_TENSORS = "tensors from before the step"
_MOST_CAUSES = 20
_NUMBERS = re.compile(r"\d+|\[[-\d,.]+\]")  # Plain, or folded as in "[0-11]".


@dataclass(frozen=True)
class Cause:
    """The calls of one operator in one module, or all of a module's, that the other side lacks."""

    name: str
    delta: int  # In its figure's unit.
    status: str  # `added`, `removed`, `changed`, or `kept` for results that now outlive the step.
    shapes: str
    module: str
    source: str
    base_calls: int
    new_calls: int


@dataclass(frozen=True)
class Figure:
    """With several ranks, that of the rank where it rose most."""

    base: int
    new: int
    change: float | None  # None for a rise from nothing.
    rank: int
    ops: list[Cause] = field(default_factory=list)  # Calls that one side lacks, the likeliest cause first.
    modules: list[Cause] = field(default_factory=list)

    def rose_past(self, threshold: float) -> bool:
        return self.change is None or round(self.change, 9) > threshold


class _Call(NamedTuple):
    op: OpRow
    amount: int
    neighbours: tuple[str, str] = ("", "")  # The operators before and after it.


_Calls = dict[int, list[_Call]]  # By rank.


def work_figures(base: Result, new: Result) -> dict[FigureName, Figure]:
    """The figures of work that both results have."""
    figures: dict[FigureName, Figure] = {}
    if not (base.ops and new.ops):
        return figures
    are_counted = _both_have(base, new, lambda op: op.syncs)

    def add(name: FigureName, amount_of: Callable[[OpRow], int | None]) -> None:
        figures[name] = _figure(*(_calls(result, map(amount_of, result.ops)) for result in (base, new)))

    # What only one side has counted must not pass for a change.
    uncounted = {op.name for op in (*base.ops, *new.ops) if op.unknown_cost and op.flops is None}
    add("flops", lambda op: None if op.name in uncounted else op.flops)
    if are_counted:
        add("host_syncs", lambda op: op.syncs)
    figures["communication_bytes"] = _figure(*(_calls(each, _collective_bytes(each)) for each in (base, new)))
    if are_counted:
        add("bytes", lambda op: op.bytes if op.kind == "compute" else 0)
        add("ops", lambda op: op.kind == "compute" and bool(op.bytes))
    if base.memory.estimated_peak_bytes and new.memory.estimated_peak_bytes is not None:
        figures["peak_bytes"] = _peak_figure(base, new)
    return figures


def grown_unknowns(base: Result, new: Result) -> list[str]:
    """The operators of unknown cost that some rank calls more often than before, or on more bytes."""
    names = {op.name for op in (*base.ops, *new.ops) if op.unknown_cost}
    amounts: list[Counter[tuple[str, int, str]]] = [Counter(), Counter()]
    ranks = {op.rank for op in base.ops}
    for result, own in zip((base, new), amounts, strict=True):
        for op in result.ops:
            if op.name in names and op.rank in ranks:
                own.update({(op.name, op.rank, "calls"): 1, (op.name, op.rank, "bytes"): op.bytes or 0})
    return list(dict.fromkeys(name for name, _, _ in amounts[1] - amounts[0]))


def is_same_work(base: Result, new: Result, figures: dict[FigureName, Figure]) -> bool:
    """The same ops on the same shapes, in any order. How long their results are kept may differ."""
    pairs, removed, added = match(base.ops, new.ops, attrgetter("rank", "name", "shapes"))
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


def _figure(base: _Calls, new: _Calls) -> Figure:
    """The figure of the rank where it rose most, or with other ranks on each side, of the busiest."""
    before, after = ({rank: _total(calls) for rank, calls in side.items()} for side in (base, new))
    if before.keys() == after.keys():
        old = rank = max(after, key=lambda each: (_ratio(before[each], after[each]), after[each]))
    else:
        old, rank = (max(side, key=side.__getitem__) for side in (before, after))
    ratio = _ratio(before[old], after[rank])
    causes = _causes(base[old], new[rank]) if ratio != 1 else ([], [])
    return Figure(before[old], after[rank], None if ratio == math.inf else ratio - 1, rank, *causes)


def _ratio(before: int, after: int) -> float:
    return after / before if before > 0 else math.inf if after > 0 else 1.0


def _total(calls: Iterable[_Call]) -> int:
    return sum(call.amount for call in calls)


def _peak_figure(base: Result, new: Result) -> Figure:
    """The estimated peak, since a dry run has that too, and no kernel's scratch memory moves it."""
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
    return Figure(before, after, after / before - 1, rank, ops, modules)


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
        sizes[call.op.module or ""] += call.amount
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
    delta, source = _total(added) - _total(removed), largest[-1].source or ""
    return Cause(name or module, delta, status, shapes, module, source, len(removed), len(added))
