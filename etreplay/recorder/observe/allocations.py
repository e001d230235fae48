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
from etreplay.torch_private.recording import gpus_in_use, gradients_of, mark, storages_of
from etreplay.trace.kineto.raw import MemoryEvent, memory_events, start_times
from etreplay.transforms.scrub.magnitudes import magnitude

ALIVE_MARK = "etreplay|alive"  # Its arguments are the storages that were watched from the start, in order.
WATCHED_MARK = "etreplay|watched|"
FREED_MARK = "etreplay|freed|"
MEMORY_MARKS = ALIVE_MARK, WATCHED_MARK, FREED_MARK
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


class LiveTensors:
    """The profiler reports no free of a CPU tensor that is older than the profile, or that gloo frees."""

    def __init__(self) -> None:
        self.watched: list[Watched] = []  # A mark's number is a position here.
        self.start_bytes: dict[str, int] = {}  # By GPU, as its allocator counts.
        self._references: list[weakref.ref] = []
        self._storages, floats = _live_storages()
        self._scalars = _scalar_values([storage for storage, _ in self._storages], floats)
        # A mark that takes these gives each storage the id that the trace's ops show. Being empty and of
        # floats, they have no range for the observer to take.
        self._views = [
            torch.empty(0, dtype=torch.float32, device=storage.device).set_(storage, 0, (0,), (1,))
            for storage, _ in self._storages
        ]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it once the observer runs."""
        for first in range(0, len(self._views), _TENSORS_IN_A_MARK):
            mark(ALIVE_MARK, *self._views[first : first + _TENSORS_IN_A_MARK])
        self._views.clear()
        self._storages.reverse()
        while self._storages:
            self._watch(*self._storages.pop())
        self.start_bytes = {f"cuda:{index}": torch.cuda.memory_allocated(index) for index in gpus_in_use()}
        try:
            yield
        finally:
            self._references.clear()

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
