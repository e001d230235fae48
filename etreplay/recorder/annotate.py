"""Turn the observer's raw file into the final trace, and the notes into the sidecar's `nodes`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from etreplay.files import raise_write_error
from etreplay.recorder import kineto_events
from etreplay.recorder.folder import Draft
from etreplay.recorder.raw_trace import RawNode, RawTrace

NOTE_MARK = "etreplay|note|"
END_MARK = "etreplay|end"
ASIDE_MARK = "etreplay|aside"  # From here to the next note, the ops on this thread are the recorder's.

_ROUNDING = 1e-6  # The observer keeps six decimals.
_STORAGE_ID = 1  # Its place among the numbers that stand for a tensor.

Entries = defaultdict[int, dict[str, Any]]


@dataclass
class Note:
    """What one call was given. Keys are input positions; those of `data` add the place within a list."""

    operator: str
    numbers: dict[int, complex] = field(default_factory=dict)
    lists: dict[int, list[float]] = field(default_factory=dict)
    data: dict[tuple[int, int | None], str] = field(default_factory=dict)
    pinned: list[int] = field(default_factory=list)
    collective: dict[str, str] = field(default_factory=dict)


class Finished(NamedTuple):
    nodes: dict[int, dict[str, Any]]
    has_ops: bool
    reached_end: bool  # False if the observer fell silent before the step ended.
    had_orphans: bool


def finish(draft: Draft, notes: dict[int, Note]) -> Finished:
    """Write `draft.trace`, which is the raw trace without the recorder's marks."""
    entries: Entries = defaultdict(dict)
    with kineto_events.mapped(draft.raw_trace) as text:
        trace = RawTrace(text)
        if not trace.is_finished:
            raise_write_error(draft.raw_trace)
        _add_exact_floats(entries, trace, kineto_events.concrete_inputs(draft.traced_kineto))
        ours = list(_own_nodes(trace))
        for node, note in _noted_nodes(trace, notes):
            _add_note(entries, trace, node, note)
        trace.write(draft.trace, without=ours)
    return Finished(
        dict(sorted(entries.items())),
        has_ops=any("::" in node.name for node in trace.nodes.values()),
        reached_end=any(node.name == END_MARK for node in ours),
        had_orphans=any(node.parent not in trace.nodes for node in trace.nodes.values()),
    )


def _own_nodes(trace: RawTrace) -> Iterator[RawNode]:
    aside: dict[int, bool] = {}
    for node in trace.nodes.values():
        if node.name.startswith((NOTE_MARK, END_MARK, ASIDE_MARK)):
            aside[node.thread] = node.name == ASIDE_MARK
            yield node
        elif aside.get(node.thread) and node.name.startswith("aten::"):
            yield node


def _noted_nodes(trace: RawTrace, notes: dict[int, Note]) -> Iterator[tuple[RawNode, Note]]:
    """A mark's op is its parent or, as gloo's threads scramble parents, the latest of that name."""
    latest: dict[tuple[int, str], RawNode] = {}
    for node in trace.nodes.values():
        if not node.name.startswith(NOTE_MARK):
            latest[node.thread, node.name] = node
            continue
        note = notes[int(node.name.removeprefix(NOTE_MARK))]
        parent = trace.nodes.get(node.parent)
        owner = (
            parent if parent and parent.name == note.operator else latest.get((node.thread, note.operator))
        )
        if owner is not None:
            yield owner, note


def _add_note(entries: Entries, trace: RawTrace, node: RawNode, note: Note) -> None:
    if note.collective:
        entries[node.id].update(note.collective)
    values, _ = trace.inputs(node)
    if not values:
        return
    for position, items in note.lists.items():
        if not any(isinstance(item, complex) for item in items):
            exact = [
                _portable(item) for item in items[: len(values[position])]
            ]  # The observer cuts long lists.
            entries[node.id].setdefault("scalars", {})[position] = exact
    numbers = [(values[position], _portable(number)) for position, number in note.numbers.items()]
    files = [
        (values[at] if item is None else values[at][item], name) for (at, item), name in note.data.items()
    ]
    pinned = {values[position][_STORAGE_ID] for position in note.pinned}
    # The ops around this one were given the very same tensors, and a replay may run one of those instead.
    for holder in (
        (node, *takewhile(_is_compute, trace.ancestors(node))) if numbers or files or pinned else ()
    ):
        for index, (slot, tensor) in enumerate(_tensors(*trace.inputs(holder))):
            if tensor[_STORAGE_ID] in pinned:
                entries[holder.id].setdefault("pinned", []).append(tensor[_STORAGE_ID])
            for noted, number in numbers:
                if tensor == noted and slot is not None:
                    entries[holder.id].setdefault("numbers", {}).setdefault(slot, number)
            for noted, name in files:
                if tensor == noted:
                    entries[holder.id].setdefault("data", {}).setdefault(index, name)


def _is_compute(node: RawNode) -> bool:
    """Labels and pending sends stay open while their tensors change or are freed."""
    return node.name.count("::") == 1 and not node.name.startswith("c10d::")


def _tensors(values: list[Any], types: list[str]) -> Iterator[tuple[int | None, list[Any]]]:
    """Every tensor among the inputs, with its position unless it lies in a list."""
    for position, (value, kind) in enumerate(zip(values, types, strict=False)):
        if kind.startswith("Tensor("):
            yield position, value
        elif "Tensor(" in kind:
            yield from ((None, tensor) for tensor in _listed_tensors(value))


def _listed_tensors(value: Any) -> Iterator[list[Any]]:
    for item in value:
        if isinstance(item, list) and item and isinstance(item[0], int) and isinstance(item[-1], str):
            yield item
        elif isinstance(item, list):
            yield from _listed_tensors(item)


def _add_exact_floats(entries: Entries, trace: RawTrace, concrete: dict[int, list[str]]) -> None:
    for node in trace.nodes.values():
        if node.record_id not in concrete or not trace.mentions(node, b"Double"):
            continue
        inputs = zip(*trace.inputs(node), concrete[node.record_id], strict=False)
        for position, (rounded, kind, text) in enumerate(inputs):
            if "Double" in kind and (exact := _exact(text, rounded)) is not None:
                entries[node.id].setdefault("scalars", {})[position] = exact


def _exact(text: str, rounded: Any) -> float | list[float] | None:
    """The finite float or floats that Kineto printed, if they are what the observer rounded."""
    with suppress(ValueError, TypeError):
        many = isinstance(rounded, list)
        exact = [float(item) for item in text.strip("[]").split(",")]
        if all(abs(a - b) <= _ROUNDING for a, b in zip(exact, rounded if many else [rounded], strict=True)):
            return exact if many else exact[0]
    return None


def _portable(number: complex) -> Any:
    """JSON has neither complex numbers nor infinities."""
    if isinstance(number, complex):
        return [_portable(number.real), _portable(number.imag)]
    return number if math.isfinite(number) else str(number)
