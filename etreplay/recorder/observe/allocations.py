"""The original's tensor memory: what is alive as the traced step starts, and where blocks come and go."""

import gc
import math
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from etreplay.core.recorded import Allocation, DeviceMemory, MemoryKind
from etreplay.torch_private.graphs import Block, storage_at
from etreplay.torch_private.recording import gpus_in_use, gradients_of, mark, set_observed, storages_of
from etreplay.trace.et.raw import RawTrace
from etreplay.trace.kineto.raw import MemoryEvent, memory_events
from etreplay.transforms.scrub.magnitudes import magnitude

ALIVE_MARK = "etreplay|alive"  # Its arguments are the storages that were watched from the start, in order.
BLOCKS_MARK = "etreplay|blocks"  # Likewise for blocks of the GPU's allocator.
WATCHED_MARK = "etreplay|watched|"
FREED_MARK = "etreplay|freed|"
ADDRESSES_MARK = "etreplay|addresses"  # And for each address at which the step allocated.
MEMORY_MARKS = ALIVE_MARK, ADDRESSES_MARK, BLOCKS_MARK, WATCHED_MARK, FREED_MARK
_TENSORS_IN_A_MARK = 1000  # The observer cuts long argument lists short.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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
    address_ids: Sequence[int]  # For `LiveTensors.addresses`.
    names: Mapping[int, str]  # Of the marks, by node id.


class InGraphs(NamedTuple):
    """A launch allocates nothing, but uses what its capture did. That counts as if it happened there."""

    events: list[tuple[int, Block]]  # Each after the node that it follows.
    left_over: list[Block]  # Their results of the step before, which the allocator counts all the time.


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
        self.correction = 0  # What graphs add to the allocator's count.
        self._captured: dict[int, _Block] = {}  # Their living blocks, by address.

    def apply_captured(self, event: Block, place: int) -> None:
        """What was freed between two captures shows only when its memory is used again."""
        start, end = event.address, event.address + abs(event.nbytes)
        for address in [at for at, block in self._captured.items() if at < end and start < at + block.nbytes]:
            block = self._captured.pop(address)
            block.freed_at, self.correction = place, self.correction - block.nbytes
        if event.nbytes > 0:
            self.blocks.append(self._captured.setdefault(start, _Block(event.nbytes, place)))
            self.correction += event.nbytes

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
    kineto: Path, starts_us: Mapping[int, float], marks: Marks, tensors: "LiveTensors", in_graphs: InGraphs
) -> dict[str, DeviceMemory]:
    watched, ids = tensors.watched, dict(zip(tensors.addresses, marks.address_ids, strict=False))
    devices: dict[str, _Device] = defaultdict(_Device)
    blocks: dict[int, _Block] = {}  # By the number of their marks.
    made_in_graphs = {(_name(block), block.address) for _, block in in_graphs.events if block.nbytes > 0}
    for number, (each, storage) in enumerate(zip(watched, marks.storage_ids, strict=False)):
        if (each.device, each.address) not in made_in_graphs:
            blocks[number] = _Block(each.nbytes, None, None, storage, each.kind)
            devices[each.device].add(each.address, blocks[number])
    for old in in_graphs.left_over:
        devices[_name(old)].correction -= old.nbytes
    counted = dict(tensors.start_bytes)
    start_bytes = {name: nbytes + devices[name].correction for name, nbytes in counted.items()}
    totals = dict(start_bytes)
    for place, event in _in_order(kineto, starts_us, marks, in_graphs.events):
        if not isinstance(event, str):
            if isinstance(event, Block):
                devices[name := _name(event)].apply_captured(event, place)
            else:
                _apply(devices[name := event.device], event, place, ids.get((name, event.address)))
                counted[name] = event.total_bytes
            if name in totals:
                totals[name] = max(totals[name], counted[name] + devices[name].correction)
        elif event.startswith((WATCHED_MARK, FREED_MARK)):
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


def _name(block: Block) -> str:
    return f"cuda:{block.device}"


def _apply(device: _Device, event: MemoryEvent, place: int, storage: int | None) -> None:
    if event.nbytes > 0:
        device.add(event.address, _Block(event.nbytes, place, storage=storage))
    elif event.address in device.latest:
        device.free(device.latest[event.address], place)
    elif event.device != "cpu":  # It is older than the step, and only C++ held it.
        device.blocks.append(_Block(-event.nbytes, None, place))


def _in_order(
    kineto: Path, starts_us: Mapping[int, float], marks: Marks, captured: list[tuple[int, Block]]
) -> list[tuple[int, MemoryEvent | Block | str]]:
    """The allocator's events and the marks, each with the id of the latest node that had begun."""
    starts = sorted(
        (start_us, marks.node_ids[record_id])
        for record_id, start_us in starts_us.items()
        if record_id in marks.node_ids
    )
    places = list(accumulate((node for _, node in starts), max, initial=0))
    events: list[tuple[int, MemoryEvent | Block | str]] = [
        (places[bisect_right(starts, (event.at_us, math.inf))], event)
        for event in sorted(memory_events(kineto), key=lambda event: event.at_us)
    ]
    return sorted([*marks.names.items(), *events, *captured], key=lambda pair: pair[0])


class LiveTensors:
    """The profiler reports no free of a CPU tensor that is older than the profile, or that gloo frees."""

    def __init__(self) -> None:
        self.watched: list[Watched] = []  # A mark's number is a position here.
        self.start_bytes: dict[str, int] = {}  # By GPU, as its allocator counts.
        self.addresses: list[tuple[str, int]] = []  # Each with its device.
        self._references: list[weakref.ref] = []
        self._storages, floats = _live_storages()
        self._scalars = _scalar_values([storage for storage, _ in self._storages], floats)
        self._views = [_empty_view(storage) for storage, _ in self._storages]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it once the observer runs."""
        _show(ALIVE_MARK, self._views)
        self._views.clear()
        self._storages.reverse()
        while self._storages:
            self._watch(*self._storages.pop())
        self.start_bytes = {f"cuda:{index}": torch.cuda.memory_allocated(index) for index in gpus_in_use()}
        try:
            yield
        finally:
            self._references.clear()

    def show_addresses(self, kineto: Path) -> None:
        """Inductor allocates with no op, so only this tells its tensor from an old one at that address."""
        self.addresses = list(
            {(each.device, each.address) for each in memory_events(kineto) if each.device != "cpu"}
        )
        show_blocks([Block(torch.device(name).index, at, 1) for name, at in self.addresses], ADDRESSES_MARK)

    def magnitudes(self, storage_ids: Sequence[int]) -> dict[int, float]:
        """By storage id: each lone float's value at the start, rounded towards zero to a power of two.

        A loss scale or a learning rate decides how large the step's other values are.
        """
        return {
            storage_ids[at]: magnitude(value)
            for at, value in self._scalars.items()
            if value and math.isfinite(value) and at < len(storage_ids)
        }

    def watch_buffers(self, arguments: Iterable[Any]) -> None:
        """Note when a collective's buffers die, since its backend's thread may be the last to hold them."""
        for argument in arguments:
            if isinstance(argument, list):
                self.watch_buffers(argument)
            elif isinstance(argument, torch.Tensor):
                for storage in storages_of(argument):
                    mark(f"{WATCHED_MARK}{self._watch(storage, None)}")

    def _watch(self, storage: torch.UntypedStorage, kind: MemoryKind | None) -> int:
        number = len(self.watched)
        self.watched.append(Watched(str(storage.device), storage.data_ptr(), storage.nbytes(), kind))
        self._references.append(weakref.ref(storage, partial(_mark_free, number)))
        return number


def show_blocks(blocks: list[Block], name: str = BLOCKS_MARK) -> list[torch.Tensor]:
    """Some releases keep an address's id only while its first storage lives, which the result sees to."""
    set_observed(False)
    try:
        views = [_empty_view(storage_at(block)) for block in blocks]
    finally:
        set_observed(True)
    _show(name, views)
    return views


def shown_storages(trace: RawTrace, name: str) -> list[int]:
    """The ids of the storages that the marks of that name were given, in order."""
    return [ref.storage for node in trace.nodes.values() if node.name == name for ref in trace.inputs(node)]


def _empty_view(storage: torch.UntypedStorage) -> torch.Tensor:
    """Being empty and of floats, it has no range for the observer to take."""
    return torch.empty(0, dtype=torch.float32, device=storage.device).set_(storage, 0, (0,), (1,))


def _show(name: str, views: list[torch.Tensor]) -> None:
    """A mark gives each storage the id that the trace's ops show."""
    for first in range(0, len(views), _TENSORS_IN_A_MARK):
        mark(name, *views[first : first + _TENSORS_IN_A_MARK])


def _mark_free(number: int, reference: object) -> None:
    mark(f"{FREED_MARK}{number}")


def _scalar_values(storages: list[torch.UntypedStorage], dtypes: dict[int, torch.dtype]) -> dict[int, float]:
    """Each lone float's value, by position. An optimizer may have thousands, so they are batched."""
    alike: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
    for at, storage in enumerate(storages):
        if (dtype := dtypes.get(storage.data_ptr())) and storage.nbytes() == dtype.itemsize:
            alike[storage.device, dtype][at] = torch.empty(0, dtype=dtype, device=storage.device).set_(
                storage
            )
    return {
        at: value
        for own in alike.values()
        for at, value in zip(own, torch.cat([*own.values()]).tolist(), strict=True)
    }


def _live_storages() -> tuple[list[tuple[torch.UntypedStorage, MemoryKind]], dict[int, torch.dtype]]:
    """Every live storage with its kind, and the dtypes of those that hold floats, by address."""
    gc.collect()  # Whatever is garbage already would count or not by chance.
    objects = gc.get_objects()
    # By type, since `isinstance` would run the code of lazy proxies.
    types = {
        each for each in set(map(type, objects)) if issubclass(each, torch.Tensor | torch.optim.Optimizer)
    }
    objects = [each for each in objects if type(each) in types]
    tensors = [each for each in objects if isinstance(each, torch.Tensor)]
    parameters = [each for each in tensors if isinstance(each, torch.nn.Parameter)]
    states = [getattr(each, "state", {}) for each in objects if isinstance(each, torch.optim.Optimizer)]
    by_kind: dict[MemoryKind, Iterable[Any]] = {
        "parameters": parameters,
        "gradients": gradients_of(tensors),
        "optimizer state": (value for state in states for value in _values(state)),
        "other": tensors,
    }
    found: dict[tuple[torch.device, int], tuple[torch.UntypedStorage, MemoryKind]] = {}
    floats = {}
    for kind, members in by_kind.items():
        for tensor, storage in ((each, own) for each in members for own in storages_of(each)):
            found.setdefault((storage.device, storage.data_ptr()), (storage, kind))
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in _FLOATS:
                floats[storage.data_ptr()] = tensor.dtype
    return list(found.values()), floats


def _values(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for each in state.values() if isinstance(state, dict) else state:
            yield from _values(each)
