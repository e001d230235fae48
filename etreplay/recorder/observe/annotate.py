"""Turn the observer's raw file into the final trace, and the notes into the sidecar's `nodes`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from etreplay.core.files import mapped, raise_write_error
from etreplay.core.recorded import TensorRef, leaves
from etreplay.core.variation import StepSize
from etreplay.operators import traits
from etreplay.recorder.folder import Draft
from etreplay.recorder.observe.allocations import (
    ADDRESSES_MARK,
    ALIVE_MARK,
    MEMORY_MARKS,
    Marks,
    shown_storages,
)
from etreplay.trace.et.kernel_files import Source
from etreplay.trace.et.raw import RawNode, RawTrace
from etreplay.trace.kineto.raw import OPERATOR
from etreplay.trace.recording.notes import json_number

NOTE_MARK = "etreplay|note|"
END_MARK = "etreplay|end"
SITE_MARK = "etreplay|site|"  # It follows the ops that its thread ran at that site.
OWN_OPS_MARK = "etreplay|aside"  # From here to the next note, the ops on this thread are the recorder's.

_ROUNDING = 1e-6  # The observer keeps six decimals.
_IDENTITY = slice(6)  # Of a TensorRef: its ids, its place and size, and its device.

Entries = defaultdict[int, dict[str, Any]]


@dataclass
class Note:
    """What one call was given. Keys are input positions; those of `data` add the place within a list."""

    operator: str
    numbers: dict[int, complex] = field(default_factory=dict)
    lists: dict[int, list[float]] = field(default_factory=dict)
    data: dict[tuple[int, int | None], str] = field(default_factory=dict)
    pinned: list[int] = field(default_factory=list)
    floats: dict[int, float] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)  # Of a collective or a Triton launch.
    source: Source | None = None
    packed: dict[int, int | list[int]] = field(default_factory=dict)


class Finished(NamedTuple):
    nodes: dict[int, dict[str, Any]]
    operators: set[str]
    reached_end: bool  # False if the observer fell silent before the step ended.
    had_orphans: bool
    memory_marks: Marks
    site_numbers: dict[int, int]  # By node id.
    sources: dict[int, Source]  # Of Triton launches, likewise.
    sizes: dict[int, StepSize]  # By the step's number.


def finish(draft: Draft, notes: dict[int, Note], profiled: Mapping[int, bytes], with_sizes: bool) -> Finished:
    """Write `draft.trace`: the raw trace without the recorder's marks. `profiled` has the exact numbers."""
    entries: Entries = defaultdict(dict)
    with mapped(draft.raw_trace) as text:
        trace = RawTrace(text)
        if not trace.is_finished:
            raise_write_error(draft.raw_trace)
        _add_exact_floats(entries, trace, profiled)
        ours = list(_own_nodes(trace))
        noted = list(_noted_nodes(trace, notes))
        for node, note in noted:
            _add_note(entries, trace, node, note)
        memory_marks = _memory_marks(trace)
        sources = {node.id: note.source for node, note in noted if note.source}
        kernels = {id: {"kernel_backend": "triton", "kernel_file": own.file} for id, own in sources.items()}
        sizes = trace.step_sizes(set(ours)) if with_sizes else {}
        trace.write(draft.trace, ours, kernels)
    return Finished(
        dict(sorted(entries.items())),
        operators=set(filter(OPERATOR.fullmatch, {node.name for node in trace.in_end_order})),
        reached_end=any(node.name == END_MARK for node in ours),
        had_orphans=any(node.parent not in trace.nodes for node in trace.nodes.values()),
        memory_marks=memory_marks,
        site_numbers=site_numbers(trace, set(ours)),
        sources=sources,
        sizes=sizes,
    )


def site_numbers(trace: RawTrace, ours: set[RawNode]) -> dict[int, int]:
    """By the id of each node that is not `ours`."""
    numbers, following = {}, {}
    for node in reversed(trace.nodes.values()):
        if node.name.startswith(SITE_MARK):
            following[node.thread] = int(node.name.removeprefix(SITE_MARK))
        elif node.thread in following and node not in ours:
            numbers[node.id] = following[node.thread]
    return dict(reversed(numbers.items()))


def _memory_marks(trace: RawTrace) -> Marks:
    marks = [node for node in trace.nodes.values() if node.name.startswith(MEMORY_MARKS)]
    return Marks(
        {node.record_id: node.id for node in trace.nodes.values() if node.record_id},
        shown_storages(trace, ALIVE_MARK),
        shown_storages(trace, ADDRESSES_MARK),
        {node.id: node.name for node in marks},
    )


def _own_nodes(trace: RawTrace) -> Iterator[RawNode]:
    in_own_ops: dict[int, bool] = {}
    for node in trace.nodes.values():
        if node.name.startswith((NOTE_MARK, END_MARK, OWN_OPS_MARK)):
            in_own_ops[node.thread] = node.name == OWN_OPS_MARK
            yield node
        elif node.name.startswith((*MEMORY_MARKS, SITE_MARK)) or (
            in_own_ops.get(node.thread) and node.name.startswith(traits.ATEN)
        ):
            yield node


def _noted_nodes(trace: RawTrace, notes: dict[int, Note]) -> Iterator[tuple[RawNode, Note]]:
    """Each note with its op: the mark's parent or, as gloo scrambles parents, the latest op of that name."""
    latest: dict[tuple[int, str], RawNode] = {}
    for node in trace.nodes.values():
        if not node.name.startswith(NOTE_MARK):
            latest[node.thread, node.name] = node
            continue
        note = notes[int(node.name.removeprefix(NOTE_MARK))]
        parent = trace.nodes.get(node.parent)
        # After a collective, that one may pass for the parent of the next one's mark.
        is_owner = parent and parent.name == note.operator and not parent.name.startswith(traits.C10D)
        if owner := parent if is_owner else latest.get((node.thread, note.operator)):
            yield owner, note


def _add_note(entries: Entries, trace: RawTrace, node: RawNode, note: Note) -> None:
    if note.attrs:
        entries[node.id].update(note.attrs)
    for position, number in note.floats.items():
        entries[node.id].setdefault("scalars", {})[position] = json_number(number)
    if note.packed:
        entries[node.id]["packed"] = note.packed
    values = trace.inputs(node)
    if not values:
        return
    for position, items in note.lists.items():
        if not any(isinstance(item, complex) for item in items):
            kept = items[: len(values[position])]  # The observer cuts long lists.
            entries[node.id].setdefault("scalars", {})[position] = [json_number(item) for item in kept]
    numbers = [(values[position], json_number(number)) for position, number in note.numbers.items()]
    files = [
        (values[at] if item is None else values[at][item], name) for (at, item), name in note.data.items()
    ]
    pinned = {values[position].storage for position in note.pinned}
    if not (numbers or files or pinned):
        return
    # The ops around this one were given the very same tensors, and a replay may run one of those instead.
    for op in (node, *takewhile(_is_compute, trace.ancestors(node))):
        tensors = (
            (position if tensor is given else None, tensor)
            for position, given in enumerate(trace.inputs(op))
            for tensor in leaves([given], TensorRef)
        )
        for index, (slot, tensor) in enumerate(tensors):
            if tensor.storage in pinned:
                entries[op.id].setdefault("pinned", []).append(tensor.storage)
            for noted, number in numbers:
                if tensor[_IDENTITY] == noted[_IDENTITY] and slot is not None:
                    entries[op.id].setdefault("numbers", {}).setdefault(slot, number)
            for noted, name in files:
                if tensor[_IDENTITY] == noted[_IDENTITY]:
                    entries[op.id].setdefault("data", {}).setdefault(index, name)


def _is_compute(node: RawNode) -> bool:
    """False for labels and collectives, which stay open while their tensors change or are freed."""
    return node.name.count("::") == 1 and not node.name.startswith(traits.C10D)


def _add_exact_floats(entries: Entries, trace: RawTrace, concrete: Mapping[int, bytes]) -> None:
    known: dict[tuple[object, bytes], dict[int, Any]] = {}  # Layers repeat, and decoding takes long.
    for node in trace.nodes.values():
        if node.record_id not in concrete or not trace.has_floats(node):
            continue
        if (kind := (trace.inputs_without_ids(node), concrete[node.record_id])) not in known:
            inputs = enumerate(zip(trace.inputs(node), json.loads(kind[1]), strict=False))
            exact = {at: _exact(text, rounded) for at, (rounded, text) in inputs if leaves([rounded], float)}
            known[kind] = {at: number for at, number in exact.items() if number is not None}
        if known[kind]:
            entries[node.id].setdefault("scalars", {}).update(known[kind])


def _exact(text: str, rounded: Any) -> float | list[float] | None:
    """The finite float or floats that Kineto printed, if they are what the observer rounded."""
    with suppress(ValueError, TypeError):
        many = isinstance(rounded, list)
        exact = [float(item) for item in text.strip("[]").split(",")]
        if all(abs(a - b) <= _ROUNDING for a, b in zip(exact, rounded if many else [rounded], strict=True)):
            return exact if many else exact[0]
    return None
