"""The tensors that are alive when the traced step starts, and marks in the trace where they die."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from etreplay.recorded import MemoryKind
from etreplay.recorder.allocations import ALIVE_MARK, FREED_MARK, WATCHED_MARK, Watched
from etreplay.torch_private.recording import gpus_in_use, gradients_of, mark, storages_of

_TENSORS_IN_A_MARK = 1000  # The observer cuts long argument lists short.


class LiveTensors:
    """The profiler reports no free of a CPU tensor that is older than the profile, or that gloo frees."""

    def __init__(self) -> None:
        self.watched: list[Watched] = []  # A mark's number is a position here.
        self.start_bytes: dict[str, int] = {}  # By GPU, as its allocator counts.
        self._references: list[weakref.ref] = []
        self._storages = _live_storages()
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

    def watch_buffers(self, arguments: Iterable[Any]) -> None:
        """Those of a collective, since its backend's thread may be the last to hold them."""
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


def _live_storages() -> list[tuple[torch.UntypedStorage, MemoryKind]]:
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
    for kind, members in by_kind.items():
        for storage in (storage for tensor in members for storage in storages_of(tensor)):
            found.setdefault((storage.device, storage.data_ptr()), (storage, kind))
    return list(found.values())


def _values(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for each in state.values() if isinstance(state, dict) else state:
            yield from _values(each)
