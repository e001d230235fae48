"""Ending the script once every rank has its recording."""

import atexit
import os
import sys
import time
from contextlib import suppress

import torch.distributed as dist

from etreplay.recorder.process import is_distributed
from etreplay.torch_private.recording import default_store

_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.02, 600.0


class Stopper:
    """All ranks stop after the same step, or those that went on would fail in a collective.

    They agree through the job's store. A barrier would hang a rank that needs one step more than the others.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._ready_at = 0  # The step after which this rank first was; 0 until then.
        self._is_stopping = False

    def end_step(self, is_ready: bool) -> None:
        self._steps += 1
        self._ready_at = self._ready_at or (self._steps if is_ready else 0)
        if is_distributed():
            with suppress(RuntimeError):  # The rank that held the store has left.
                default_store().set(_key(dist.get_rank()), f"{self._steps} {self._ready_at}")

    def all_are_ready(self, may_wait: bool) -> bool:
        """Wait only when a step begins: another rank may need what this one sends between its steps."""
        if not is_distributed() or dist.get_world_size() == 1:
            return True
        try:
            return may_wait and all(map(self._is_ready, range(dist.get_world_size())))
        except RuntimeError:
            return True

    def _is_ready(self, rank: int) -> bool:
        store, deadline = default_store(), time.monotonic() + _LONGEST_WAIT_SECONDS
        while store.check([_key(rank)]) and time.monotonic() < deadline:  # A rank without one makes no steps.
            steps, ready_at = map(int, store.get(_key(rank)).split())
            if steps >= self._steps:
                return 0 < ready_at <= self._steps  # Its host may be steps ahead, with collectives launched.
            time.sleep(_POLL_SECONDS)
        return True

    def stop(self) -> None:
        """As `sys.exit` does, so that the script's own clean-up runs."""
        if self._is_stopping:  # The script caught that, and went on.
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(0)
        self._is_stopping = True
        atexit.register(_leave_process_group)
        sys.exit(0)


def _key(rank: int) -> str:
    return f"etreplay/stop/{rank}"


def _leave_process_group() -> None:
    """The script would have, and without it gloo can abort the process."""
    if is_distributed():
        dist.destroy_process_group()
