"""The sidecar's `memory`: where in the traced step each block of tensor memory was allocated and freed."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from etreplay.core.recorded import Allocation, DeviceMemory, MemoryKind
from etreplay.trace.kineto.raw import MemoryEvent, memory_events, start_times

ALIVE_MARK = "etreplay|alive"  # Its arguments are the storages that were watched from the start, in order.
WATCHED_MARK = "etreplay|watched|"
FREED_MARK = "etreplay|freed|"
MEMORY_MARKS = ALIVE_MARK, WATCHED_MARK, FREED_MARK


class Watched(NamedTuple):
    """A storage whose death leaves a mark."""

    device: str
    address: int
    nbytes: int
    kind: MemoryKind | None


class Marks(NamedTuple):
    """What the raw trace says."""

    node_ids: Mapping[int, int]  # By record function id.
    storage_ids: Sequence[int]  # Of the storages that were alive at the start.
    names: Mapping[int, str]  # Of the marks, by node id.


@dataclass
class _Block:
    nbytes: int
    made_at: int | None
    freed_at: int | None = None
    storage: int | None = None
    kind: MemoryKind | None = None


class _Device:
    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.latest: dict[int, _Block] = {}  # By address.
        self.live_bytes = self.peak_bytes = 0

    def add(self, address: int, block: _Block) -> None:
        if address in self.latest:  # A thread that is not profiled has freed it.
            self.free(self.latest[address], block.made_at or 0)
        self.blocks.append(block)
        self.latest[address] = block
        self.live_bytes += block.nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def free(self, block: _Block, place: int) -> None:
        if block.freed_at is None:
            block.freed_at = place
            self.live_bytes -= block.nbytes


def memory_by_device(
    kineto: Path, marks: Marks, watched: Sequence[Watched], start_bytes: Mapping[str, int]
) -> dict[str, DeviceMemory]:
    """`start_bytes` is what each GPU's allocator had handed out when the step began."""
    devices: dict[str, _Device] = defaultdict(_Device)
    blocks: dict[int, _Block] = {}  # By the number of their marks.
    for number, (each, storage) in enumerate(zip(watched, marks.storage_ids, strict=False)):
        blocks[number] = _Block(each.nbytes, None, None, storage, each.kind)
        devices[each.device].add(each.address, blocks[number])
    totals = dict(start_bytes)
    for place, event in _in_order(kineto, marks):
        if isinstance(event, MemoryEvent):
            _apply(devices[event.device], event, place)
            if event.device in totals:
                totals[event.device] = max(totals[event.device], event.total_bytes)
        elif event != ALIVE_MARK:
            number = int(event.rpartition("|")[2])
            device = devices[watched[number].device]
            if event.startswith(WATCHED_MARK) and (block := device.latest.get(watched[number].address)):
                blocks[number] = block
            elif number in blocks:
                device.free(blocks[number], place)

    found = {}
    for name, device in devices.items():
        known_bytes = sum(block.nbytes for block in device.blocks if block.made_at is None)
        unknown_bytes = max(start_bytes.get(name, 0) - known_bytes, 0)
        allocations = tuple(Allocation(**vars(block)) for block in device.blocks)
        found[name] = DeviceMemory(totals.get(name, device.peak_bytes), unknown_bytes, allocations)
    return found


def _apply(device: _Device, event: MemoryEvent, place: int) -> None:
    if event.nbytes > 0:
        device.add(event.address, _Block(event.nbytes, place))
    elif event.address in device.latest:
        device.free(device.latest[event.address], place)
    elif event.device != "cpu":  # It is older than the step, and only C++ held it.
        device.blocks.append(_Block(-event.nbytes, None, place))


def _in_order(kineto: Path, marks: Marks) -> list[tuple[int, MemoryEvent | str]]:
    """The allocator's events and the marks, each with the id of the latest node that had begun."""
    starts = sorted(
        (start_us, marks.node_ids[record_id])
        for record_id, start_us in start_times(kineto).items()
        if record_id in marks.node_ids
    )
    places = list(accumulate((node for _, node in starts), max, initial=0))
    events: list[tuple[int, MemoryEvent | str]] = [
        (places[bisect_right(starts, event.at_us, key=lambda start: start[0])], event)
        for event in sorted(memory_events(kineto), key=lambda event: event.at_us)
    ]
    return sorted([*marks.names.items(), *events], key=lambda pair: pair[0])
