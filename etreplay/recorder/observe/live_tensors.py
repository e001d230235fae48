"""The tensors that are alive when the traced step starts, and marks in the trace where they die."""

import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from etreplay.core.recorded import MemoryKind
from etreplay.recorder.observe.allocations import ALIVE_MARK, FREED_MARK, WATCHED_MARK, Watched
from etreplay.torch_private.recording import gpus_in_use, gradients_of, mark, storages_of
from etreplay.transforms.scrub.magnitudes import magnitude

_TENSORS_IN_A_MARK = 1000  # The observer cuts long argument lists short.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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
