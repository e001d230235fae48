"""Putting a graph's captured ops into the trace wherever it was launched, as if they had run there."""

import json
import zlib
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from etreplay.core.recorded import TensorRef, leaves
from etreplay.recorder.observe import captures
from etreplay.recorder.observe.allocations import BLOCKS_MARK, InGraphs, show_blocks, shown_storages
from etreplay.recorder.observe.annotate import Note
from etreplay.recorder.observe.captured_ops import CapturedOps, CaptureObserver, element_type, living
from etreplay.torch_private import graphs
from etreplay.torch_private.graphs import Block, Context
from etreplay.torch_private.recording import RangeOf, close_label, open_label, set_observed
from etreplay.trace.et.raw import Attrs, RawNode, RawTrace
from etreplay.trace.model import GRAPH_LABEL

Ranges = dict[TensorRef, tuple[int, int]]

_FIRST_SPARE_ID = 1 << 32  # No tensor of the step has so high an id.
_on_launch: list[Callable[[CapturedOps], None]] = []  # Launches get a label only while there is one.


def observe_capture(graph: object) -> Context:
    """For `captures.observers`."""
    observer = CaptureObserver()

    @contextmanager
    def inside() -> Iterator[None]:
        with observer.observing():
            yield
        if ops := observer.ops:
            captures.around_its_launches(
                lambda: _labelled(ops) if _on_launch else nullcontext(), is_innermost=True
            )

    return inside()


@contextmanager
def _labelled(ops: CapturedOps) -> Iterator[None]:
    _on_launch[-1](ops)
    label = open_label(f"{GRAPH_LABEL}{ops.number}")
    try:
        yield
    finally:
        close_label(label)


@contextmanager
def labelled_launches(callback: Callable[[CapturedOps], None] = lambda ops: None) -> Iterator[None]:
    _on_launch.append(callback)
    try:
        yield
    finally:
        _on_launch.remove(callback)


class GraphLaunches:
    """Those of the traced step."""

    def __init__(self, range_of: RangeOf) -> None:
        self._range_of = range_of
        self._ranges: dict[str, tuple[CapturedOps, Ranges]] = {}  # By label, as at its first launch.
        self._blocks = list({block[:2]: block for ops in living for block in _blocks_of(ops)}.values())
        self._active = graphs.active_blocks() if self._blocks else []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it once the observer runs, and before that sees a tensor. Inductor makes new storages for its
        graphs' memory in every step, and these give them their ids."""
        shown = show_blocks(self._blocks)
        with labelled_launches(self._before_launch):
            yield
        del shown

    def _before_launch(self, ops: CapturedOps) -> None:
        if (label := f"{GRAPH_LABEL}{ops.number}") not in self._ranges:
            set_observed(False)
            try:
                self._ranges[label] = (
                    ops,
                    {ref: self._range(ref, ops.inputs[ref.storage]) for ref in ops.integers},
                )
            finally:
                set_observed(True)

    def _range(self, ref: TensorRef, block: Block) -> tuple[int, int]:
        """During a capture no tensor can be read, but at a launch the graph's inputs can."""
        empty = torch.empty(0, dtype=getattr(torch, element_type(ref)), device=ref.device)
        low, high = self._range_of(
            empty.set_(graphs.storage_at(block), ref.offset, ref.shape, ref.strides or ())
        )
        return int(low), int(high)

    @property
    def notes(self) -> dict[int, Note]:
        return {number: note for ops, _ in self._ranges.values() for number, note in ops.notes.items()}

    def open_in(self, path: Path) -> "Opened":
        """Rewrites the observer's file."""
        if not self._ranges:
            return Opened({}, {}, InGraphs([], []))
        trace = RawTrace(path.read_bytes())
        ids = dict(
            zip((block[:2] for block in self._blocks), shown_storages(trace, BLOCKS_MARK), strict=False)
        )
        splicer = _Splicer(trace, self._ranges, ids)
        with path.open("wb") as file:
            file.writelines(splicer.texts())
        made = {block[:2] for ops, _ in self._ranges.values() for block in ops.outputs.values()}
        left_over = [block for block in self._active if block[:2] in made]
        memory = [*splicer.memory, *splicer.frees({block[:2] for block in left_over})]
        return Opened(splicer.entries, splicer.site_numbers, InGraphs(memory, left_over))


class Opened(NamedTuple):
    entries: dict[int, dict[str, Any]]  # For the sidecar, by the id of each launch's label.
    site_numbers: dict[int, int]
    memory: InGraphs


def _blocks_of(ops: CapturedOps) -> list[Block]:
    return [*ops.inputs.values(), *ops.outputs.values()]


class _Splicer:
    """A launch's nodes take the ids that follow those within its label, and all later nodes move up."""

    def __init__(
        self,
        trace: RawTrace,
        launched: dict[str, tuple[CapturedOps, Ranges]],
        ids: dict[tuple[int, int], int],
    ) -> None:
        """`ids` has the trace's id for each device and address."""
        self._trace, self._launched, self._ids = trace, launched, ids
        self.entries: dict[int, dict[str, Any]] = {}
        self.site_numbers: dict[int, int] = {}
        self.memory: list[tuple[int, Block]] = []
        self._latest: dict[int, int] = {}  # For each of `ids` that a launch has allocated again.
        self._unfreed: dict[int, Block] = {}  # The graphs' results, by their new ids.
        self._last_uses: dict[int, int] = {}  # The latest node, likewise.
        labels = [node for node in trace.nodes.values() if node.name in launched]
        self._last_within = {label.id: label.id for label in labels}
        self._owners = dict(self._last_within)
        for node in (node for node in trace.nodes.values() if node.parent in self._owners):
            self._owners[node.id] = self._owners[node.parent]
            self._last_within[self._owners[node.id]] = node.id
        self._places = sorted(self._last_within.values())
        self._shifts = list(accumulate((launched[label.name][0].last_id for label in labels), initial=0))

    def _moved(self, id: int) -> int:
        return id + self._shifts[bisect_left(self._places, id)]

    def texts(self) -> Iterator[bytes]:
        yield self._trace.header
        for node in self._trace.in_end_order:
            attrs: Attrs = {}
            if node.id in self._last_within:
                yield from self._captured(node)
            elif node.id in self._owners:  # torch sets the graph's random state, as it will in a replay.
                attrs = {"starts_graph": True}
            ids = self._moved(node.id), self._moved(node.parent)
            yield self._trace.text_of(node, *ids, attrs, partial(self._new_ids, ids[0]))

    def _new_ids(self, node: int, tensor: int, storage: int) -> tuple[int, int]:
        storage = self._latest.get(storage, storage)
        if storage in self._unfreed:
            self._last_uses[storage] = max(self._last_uses[storage], node)
        return tensor, storage

    def frees(self, lasting: Container[tuple[int, int]]) -> list[tuple[int, Block]]:
        """For the results that were freed outside any capture, as a loss is. That follows their last use."""
        return [
            (self._last_uses[id], block._replace(nbytes=-block.nbytes))
            for id, block in self._unfreed.items()
            if block[:2] not in lasting
        ]

    def _captured(self, label: RawNode) -> Iterator[bytes]:
        (ops, ranges), base = self._launched[label.name], self._moved(self._last_within[label.id])
        own, spare = RawTrace(zlib.decompress(ops.text)), _FIRST_SPARE_ID + base
        known = {id: self._ids[block[:2]] for id, block in ops.inputs.items() if block[:2] in self._ids}
        known = {id: self._latest.get(at, at) for id, at in known.items()}

        def new_ids(tensor: int, storage: int) -> tuple[int, int]:
            return self._new_ids(
                end, tensor and spare + tensor, storage and known.get(storage, spare + storage)
            )

        end, freed = base + ops.last_id, {event[:2] for _, event in ops.memory if event.nbytes < 0}
        attrs = {"graph": len(self.entries) + 1, "tid": label.thread}
        for node in own.in_end_order:
            parent = base + node.parent if node.parent else self._moved(label.id)
            yield own.text_of(node, base + node.id, parent, attrs | _range_attr(own, node, ranges), new_ids)
        self._unfreed = {id: block for id, block in self._unfreed.items() if block[:2] not in freed}
        self._unfreed |= {spare + id: block for id, block in ops.outputs.items()}
        self._last_uses |= {spare + id: end for id in ops.outputs}
        self._latest |= {self._ids[b[:2]]: spare + id for id, b in ops.outputs.items() if b[:2] in self._ids}
        self.entries[self._moved(label.id)] = {"launchers": [id and base + id for id in ops.launchers]}
        self.site_numbers |= {base + id: number for id, number in ops.site_numbers.items()}
        self.memory += [(base + place, event) for place, event in ops.memory]


def _range_attr(trace: RawTrace, node: RawNode, ranges: Ranges) -> dict[str, str]:
    tensors = enumerate(leaves(trace.inputs(node), TensorRef)) if ranges else ()
    found = {at: ranges[key] for at, ref in tensors if (key := ref._replace(id=0)) in ranges}
    return {"tensor_range": json.dumps(found, separators=(",", ":"))} if found else {}
