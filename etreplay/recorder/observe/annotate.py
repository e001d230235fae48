"""Turn the observer's raw file into the final trace, and the notes into the sidecar's `nodes`."""

import json
import math
import mmap
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from etreplay.core.files import raise_write_error
from etreplay.operators import traits
from etreplay.recorder.folder import Draft
from etreplay.recorder.observe import kineto_events
from etreplay.recorder.observe.allocations import ALIVE_MARK, MEMORY_MARKS, Marks

NOTE_MARK = "etreplay|note|"
END_MARK = "etreplay|end"
SITE_MARK = "etreplay|site|"  # It follows the ops that its thread ran at that site.
OWN_OPS_MARK = "etreplay|aside"  # From here to the next note, the ops on this thread are the recorder's.

_OPERATOR = re.compile(r"\w+::\w+")
_ROUNDING = 1e-6  # The observer keeps six decimals.
_STORAGE_ID = 1  # Its place among the numbers that stand for a tensor.

Entries = defaultdict[int, dict[str, Any]]
_NODE = re.compile(
    rb'\n *\{\n *"id": (\d+), "name": "(.*?)", "ctrl_deps": (\d+),\n *"inputs": ([^\n]*),\n'
    rb'.*?"rf_id", "type": "uint64", "value": (\d+).*?"tid", "type": "uint64", "value": (\d+)',
    re.DOTALL,
)


@dataclass
class Note:
    """What one call was given. Keys are input positions; those of `data` add the place within a list."""

    operator: str
    numbers: dict[int, complex] = field(default_factory=dict)
    lists: dict[int, list[float]] = field(default_factory=dict)
    data: dict[tuple[int, int | None], str] = field(default_factory=dict)
    pinned: list[int] = field(default_factory=list)
    collective: dict[str, str] = field(default_factory=dict)
    packed: dict[int, int | list[int]] = field(default_factory=dict)


class Finished(NamedTuple):
    nodes: dict[int, dict[str, Any]]
    operators: set[str]
    reached_end: bool  # False if the observer fell silent before the step ended.
    had_orphans: bool
    memory_marks: Marks
    site_numbers: dict[int, int]  # By node id.


class RawNode(NamedTuple):
    id: int
    name: str
    parent: int
    record_id: int
    thread: int
    start: int  # This and the spans are byte offsets in the file.
    parent_span: tuple[int, int]
    inputs_span: tuple[int, int]


class RawTrace:
    """The observer's file as it wrote it, of which only the few nodes that matter are parsed.

    A trace can be larger than the memory that is left, and one quote in a label makes it invalid JSON.
    """

    def __init__(self, text: mmap.mmap) -> None:
        self._text = text
        self._in_file_order = [_node(found) for found in _NODE.finditer(text)]
        self._inputs: dict[int, tuple[list[Any], list[str]]] = {}
        self.nodes = {node.id: node for node in sorted(self._in_file_order)}  # In start order.
        self._step = next(
            (node for node in self.nodes.values() if node.name.startswith("ProfilerStep#")), None
        )
        if self._step and self._step.parent not in self.nodes:  # Its parent is the recorder's stack padding.
            threads = (node for node in self.nodes.values() if node.name.endswith("|thread]"))
            top = next((node.id for node in threads if node.thread == self._step.thread), self._step.parent)
            self.nodes[self._step.id] = self._step._replace(parent=top)
        self.is_finished = bool(self.nodes) and b'"finish_ts"' in text[-100:]

    def mentions(self, node: RawNode, word: bytes) -> bool:
        return self._text.find(word, *node.inputs_span) >= 0

    def inputs(self, node: RawNode) -> tuple[list[Any], list[str]]:
        """Values and types; empty if the observer garbled them."""
        if node.id not in self._inputs:
            try:
                inputs = json.loads(self._text[slice(*node.inputs_span)])
                self._inputs[node.id] = inputs["values"], inputs["types"]
            except ValueError:
                self._inputs[node.id] = [], []
        return self._inputs[node.id]

    def ancestors(self, node: RawNode) -> Iterator[RawNode]:
        while node.parent < node.id and node.parent in self.nodes:
            node = self.nodes[node.parent]
            yield node

    def write(self, path: Path, without: list[RawNode]) -> None:
        """Copy the file without the given nodes, and give every node a parent that is in the copy."""
        dropped = {node.id for node in without}
        ends = [node.start for node in self._in_file_order[1:]] + [len(self._text)]
        with path.open("wb") as file:
            file.write(self._text[: self._in_file_order[0].start])
            for node, end in zip(self._in_file_order, ends, strict=True):
                if node.id not in dropped:
                    before, after = node.parent_span
                    parent = self._surviving_parent(self.nodes[node.id], dropped)
                    file.write(b"%b%d%b" % (self._text[node.start : before], parent, self._text[after:end]))

    def _surviving_parent(self, node: RawNode, dropped: set[int]) -> int:
        parent, step = node.parent, self._step
        for _ in dropped:
            if parent not in dropped:
                break
            parent = self.nodes[parent].parent
        # A label that was still open when the step ended, or an op that raised, never got its node.
        if parent and parent not in self.nodes and step and step.thread == node.thread and step.id < node.id:
            return step.id
        return parent


def _node(found: re.Match[bytes]) -> RawNode:
    name = found[2].decode(errors="replace")
    numbers = int(found[3]), int(found[5]), int(found[6])
    return RawNode(int(found[1]), name, *numbers, found.start(), found.span(3), found.span(4))


def finish(draft: Draft, notes: dict[int, Note]) -> Finished:
    """Write `draft.trace`, which is the raw trace without the recorder's marks."""
    entries: Entries = defaultdict(dict)
    with kineto_events.mapped(draft.raw_trace) as text:
        trace = RawTrace(text)
        if not trace.is_finished:
            raise_write_error(draft.raw_trace)
        if draft.traced_kineto.exists():
            _add_exact_floats(entries, trace, kineto_events.concrete_inputs(draft.traced_kineto))
        ours = list(_own_nodes(trace))
        for node, note in _noted_nodes(trace, notes):
            _add_note(entries, trace, node, note)
        memory_marks = _memory_marks(trace)
        trace.write(draft.trace, without=ours)
    return Finished(
        dict(sorted(entries.items())),
        operators={node.name for node in trace.nodes.values() if _OPERATOR.fullmatch(node.name)},
        reached_end=any(node.name == END_MARK for node in ours),
        had_orphans=any(node.parent not in trace.nodes for node in trace.nodes.values()),
        memory_marks=memory_marks,
        site_numbers=_site_numbers(trace, set(ours)),
    )


def _site_numbers(trace: RawTrace, ours: set[RawNode]) -> dict[int, int]:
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
        {node.record_id: node.id for node in trace.nodes.values()},
        [
            tensor[_STORAGE_ID]
            for node in marks
            if node.name == ALIVE_MARK
            for tensor in trace.inputs(node)[0]
        ],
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
        owner = (
            parent if parent and parent.name == note.operator else latest.get((node.thread, note.operator))
        )
        if owner is not None:
            yield owner, note


def _add_note(entries: Entries, trace: RawTrace, node: RawNode, note: Note) -> None:
    if note.collective:
        entries[node.id].update(note.collective)
    if note.packed:
        entries[node.id]["packed"] = note.packed
    values, _ = trace.inputs(node)
    if not values:
        return
    for position, items in note.lists.items():
        if not any(isinstance(item, complex) for item in items):
            kept = items[: len(values[position])]  # The observer cuts long lists.
            entries[node.id].setdefault("scalars", {})[position] = [_json_number(item) for item in kept]
    numbers = [(values[position], _json_number(number)) for position, number in note.numbers.items()]
    files = [
        (values[at] if item is None else values[at][item], name) for (at, item), name in note.data.items()
    ]
    pinned = {values[position][_STORAGE_ID] for position in note.pinned}
    if not (numbers or files or pinned):
        return
    # The ops around this one were given the very same tensors, and a replay may run one of those instead.
    for op in (node, *takewhile(_is_compute, trace.ancestors(node))):
        for index, (slot, tensor) in enumerate(_tensors(*trace.inputs(op))):
            if tensor[_STORAGE_ID] in pinned:
                entries[op.id].setdefault("pinned", []).append(tensor[_STORAGE_ID])
            for noted, number in numbers:
                if tensor == noted and slot is not None:
                    entries[op.id].setdefault("numbers", {}).setdefault(slot, number)
            for noted, name in files:
                if tensor == noted:
                    entries[op.id].setdefault("data", {}).setdefault(index, name)


def _is_compute(node: RawNode) -> bool:
    """False for labels and collectives, which stay open while their tensors change or are freed."""
    return node.name.count("::") == 1 and not node.name.startswith(traits.C10D)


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


def _json_number(number: complex) -> Any:
    """A number in a form that JSON allows, which has neither complex numbers nor infinities."""
    if isinstance(number, complex):
        return [_json_number(number.real), _json_number(number.imag)]
    return number if math.isfinite(number) else str(number)
