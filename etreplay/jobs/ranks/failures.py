"""Sharing a failure among ranks through their store, which still works when their collectives do not.

The first failure of any rank becomes everyone's, and each rank then says where it is.
"""

import json
import os
import pickle
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

from etreplay.core.errors import EtreplayError, InputError, ReplayError
from etreplay.core.text import name_ranks
from etreplay.jobs.serve import as_own_error

_FAILURE, _OVER, _AWARE = "failure", "over", "aware"
_FOREVER = timedelta(days=20)
_ANSWER_SECONDS = 1.0
_LINGER_SECONDS = 10.0
_MOST_NAMED = 4


class Position(NamedTuple):
    waits: bool  # For other ranks, so that it is not the one that holds things up.
    text: str  # Completes "rank 3 ...".


class FailureWatch:
    def __init__(
        self, store: Any, rank: int, size: int, timeout: float, locate: Callable[[], Position]
    ) -> None:
        """`locate` is called from another thread."""
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._locate = timeout, locate
        self._barriers = 0
        self._aware = threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=(store.clone(),), daemon=True)
        self._watcher.start()

    def barrier(self) -> None:
        """Wait for every rank to come here, or for one to fail."""
        self._barriers += 1
        arrived, complete = f"arrived/{self._barriers}", f"complete/{self._barriers}"
        if self._store.add(arrived, 1) == self._size:
            self._store.set(complete, "")
        _poll(lambda: self._store.check([complete]) or self._store.check([_FAILURE]), self._timeout)
        if not self._store.check([complete]):
            raise ReplayError(f"rank {self._rank} waited for the others for {self._timeout:g} s")

    @contextmanager
    def sharing_failure(self, job: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._aware.set()
            try:
                shared = self._share(error, job)
            except RuntimeError:  # The store went with its host.
                raise error from None
            raise shared from error

    def close(self) -> None:
        self._aware.set()
        with suppress(RuntimeError):
            self._store.set(_OVER, "")
        self._watcher.join(_ANSWER_SECONDS)

    def _share(self, error: Exception, job: str) -> EtreplayError:
        was_waiting = self._locate().waits and not isinstance(error, InputError)
        first, was_waiting = announce(self._store, as_own_error(error), was_waiting)
        if was_waiting:  # Then the cause lies with another rank.
            positions = describe_ranks(self._store, range(self._size))
            first = type(first)(f"{job}: the job stopped while {positions}.\nThe first error: {first}.")
        # A launcher ends all ranks once one has left, so let the others come to the same verdict.
        self._store.add(_AWARE, 1)
        _poll(lambda: self._store.add(_AWARE, 0) >= self._size, 0 if was_waiting else _ANSWER_SECONDS)
        return first

    def _watch(self, store: Any) -> None:
        with suppress(RuntimeError):
            store.wait([_OVER], _FOREVER)
            if not store.check([_FAILURE]):
                return
            store.set(f"position/{self._rank}", json.dumps(self._locate()))
            status = 2 if isinstance(pickle.loads(store.get(_FAILURE))[0], InputError) else 3
            if not self._aware.wait(_LINGER_SECONDS):
                os._exit(status)  # Stuck for good, and its launcher may be on a machine that knows nothing.


def announce(store: Any, error: EtreplayError, was_waiting: bool = False) -> tuple[EtreplayError, bool]:
    """Returns the job's first failure, which may be another, and whether its rank was waiting for others."""
    first = store.compare_set(_FAILURE, "", pickle.dumps((error, was_waiting)))
    store.set(_OVER, "")
    return pickle.loads(first)


def describe_ranks(store: Any, ranks: Collection[int]) -> str:
    """After a failure was announced: who holds things up, and then who waits."""
    keys = {rank: f"position/{rank}" for rank in ranks}
    _poll(lambda: store.check(list(keys.values())), _ANSWER_SECONDS)
    groups: dict[Position, list[int]] = {}
    for rank, key in keys.items():
        silent = Position(False, "stopped answering (dead or frozen)")
        position = Position(*json.loads(store.get(key))) if store.check([key]) else silent
        groups.setdefault(position, []).append(rank)
    texts = {position: f"{name_ranks(members)} {position.text}" for position, members in groups.items()}
    busy = [text for position, text in texts.items() if not position.waits]
    waiting = [text for position, text in texts.items() if position.waits]
    return "; ".join(busy[:_MOST_NAMED] + waiting[:_MOST_NAMED])


def _poll(condition: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
