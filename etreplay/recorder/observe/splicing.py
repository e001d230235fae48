"""Putting a graph's captured ops into the trace wherever it was launched, as if they had run there."""

import json
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from etreplay.core.recorded import TensorRef, leaves
from etreplay.recorder.observe.allocations import MEMORY_MARKS, InGraphs
from etreplay.recorder.observe.captured_ops import CapturedOps
from etreplay.torch_private.graphs import Block
from etreplay.trace.et.raw import Attrs, RawNode, RawTrace

Ranges = dict[TensorRef, tuple[int, int]]  # Of a graph's integer inputs.
Place = tuple[int, int]  # A device and an address.

_FIRST_SPARE_ID = 1 << 32  # No tensor of the step has so high an id.


class GraphMemory:
    """Which allocation lies at each address that graphs use, as the step goes on.

    Inductor's graphs also use memory that the allocator holds to be free. What was allocated or freed outside
    any capture, as a loss is, counts from its first use or to its last.
    """

    def __init__(self, ids: dict[Block, int], active: list[Block]) -> None:
        """`ids` has the trace's storage ids. The `active` blocks were in use as the step began."""
        self._ids = {block[:2]: id for block, id in ids.items()}
        self._active = {block[:2]: block for block in active}
        self._unborn = {id: block for block, id in ids.items() if block[:2] not in self._active}
        self._latest: dict[int, int] = {}  # For each of `ids` that a launch has allocated again.
        self._last_uses: dict[int, tuple[int, Block]] = {}  # By storage id, where no capture frees it.
        self._events: list[tuple[int, Block]] = []
        self._left_over: dict[Place, Block] = {}

    def id_at(self, block: Block) -> int | None:
        return self._ids.get(block[:2])

    def used(self, storage: int, node: int) -> int:
        """Returns the id of the allocation that is there now."""
        storage = self._latest.get(storage, storage)
        if block := self._unborn.pop(storage, None):
            self._events.append((node - 1, block))
            self._last_uses[storage] = node, block
        elif storage in self._last_uses:
            self._last_uses[storage] = max(self._last_uses[storage], (node, self._last_uses[storage][1]))
        return storage

    def launched(self, ops: CapturedOps, base: int, spare: int) -> None:
        """`base` and `spare` have been added to the ids of its nodes and of its storages."""
        self._events += [(base + node, event) for node, event in ops.memory]
        for event in {event[:2]: event for _, event in reversed(ops.memory)}.values():
            if event.nbytes < 0 and (id := self.id_at(event)):
                self._last_uses.pop(self._latest.get(id, id), None)
        for own, block in ops.outputs.items():
            self._last_uses[spare + own] = base + ops.last_id, block
            if own in ops.tensors and (id := self.id_at(block)):  # Others are a library's workspaces.
                self._latest[id] = spare + own
            if self._active.get(block[:2]) == block:
                self._left_over[block[:2]] = block

    def outcome(self) -> InGraphs:
        latest = {block[:2]: id for id, (_, block) in self._last_uses.items()}
        frees = [
            (node, block._replace(nbytes=-block.nbytes))
            for id, (node, block) in self._last_uses.items()
            if block[:2] not in self._left_over or latest[block[:2]] != id
        ]
        return InGraphs(self._events + frees, list(self._left_over.values()))


class Splicer:
    """A launch's nodes take the ids that follow those within its label, and all later nodes move up."""

    def __init__(
        self, trace: RawTrace, launched: dict[str, tuple[CapturedOps, Ranges]], memory: GraphMemory
    ) -> None:
        """`launched` goes by the name of the label."""
        self._trace, self._launched, self._memory = trace, launched, memory
        self.entries: dict[int, dict[str, Any]] = {}
        self.site_numbers: dict[int, int] = {}
        labels = [node for node in trace.nodes.values() if node.name in launched]
        self._last_within = {label.id: label.id for label in labels}
        self._owners = dict(self._last_within)
        for node in (node for node in trace.nodes.values() if node.parent in self._owners):
            self._owners[node.id] = self._owners[node.parent]
            self._last_within[self._owners[node.id]] = node.id
        self._places = sorted(self._last_within.values())
        self._shifts = list(accumulate((launched[label.name][0].last_id for label in labels), initial=0))

    def texts(self) -> Iterator[bytes]:
        yield self._trace.header
        for node in self._trace.in_end_order:
            attrs: Attrs = {}
            if node.id in self._last_within:
                yield from self._captured(node)
            elif node.id in self._owners:  # torch sets the graph's random state, as it will in a replay.
                attrs = {"starts_graph": True}
            id, is_mark = self._moved(node.id), node.name.startswith(MEMORY_MARKS)
            new_ids = None if is_mark else partial(self._in_step, id)
            yield self._trace.text_of(node, id, self._moved(node.parent), attrs, new_ids)

    def _moved(self, id: int) -> int:
        return id + self._shifts[bisect_left(self._places, id)]

    def _in_step(self, node: int, tensor: int, storage: int) -> tuple[int, int]:
        return tensor, self._memory.used(storage, node)

    def _captured(self, label: RawNode) -> Iterator[bytes]:
        (ops, ranges), base = self._launched[label.name], self._moved(self._last_within[label.id])
        own, spare = RawTrace(zlib.decompress(ops.text)), _FIRST_SPARE_ID + base
        inputs = {id: found for id, block in ops.inputs.items() if (found := self._memory.id_at(block))}

        def new_ids(node: int, tensor: int, storage: int) -> tuple[int, int]:
            new = (
                self._memory.used(inputs[storage], node) if storage in inputs else storage and spare + storage
            )
            return tensor and spare + tensor, new

        attrs = {"graph": len(self.entries) + 1, "tid": label.thread}
        for node in own.in_end_order:
            id, parent = base + node.id, base + node.parent if node.parent else self._moved(label.id)
            yield own.text_of(node, id, parent, attrs | _range_attr(own, node, ranges), partial(new_ids, id))
        self._memory.launched(ops, base, spare)
        launchers = [id and base + id for id in ops.launchers]
        self.entries[self._moved(label.id)] = {
            "launchers": launchers,
            "kernels": ops.kernels,
            "branches": ops.branches,
        }
        self.site_numbers |= {base + id: number for id, number in ops.site_numbers.items()}


def _range_attr(trace: RawTrace, node: RawNode, ranges: Ranges) -> dict[str, str]:
    tensors = enumerate(leaves(trace.inputs(node), TensorRef)) if ranges else ()
    found = {at: ranges[key] for at, ref in tensors if (key := ref._replace(id=0)) in ranges}
    return {"tensor_range": json.dumps(found, separators=(",", ":"))} if found else {}
