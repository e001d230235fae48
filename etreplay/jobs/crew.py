"""One process for each rank, on this machine."""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partialmethod
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes
from tqdm import tqdm

from etreplay.errors import InputError, ReplayError
from etreplay.host import describe_exit
from etreplay.jobs import protocol
from etreplay.jobs.launch import INTERFACE_VARIABLES, LOOPBACK_INTERFACE, Seat
from etreplay.jobs.replay import Replay
from etreplay.jobs.roster import announce, whereabouts
from etreplay.jobs.serve import flush
from etreplay.jobs.source import JobSource
from etreplay.jobs.whole_job import require_ranks, require_room
from etreplay.options import Options
from etreplay.torch_private.collectives import preload

_LOOPBACK = "127.0.0.1"
_EXIT_SECONDS = 3.0


class Crew(ExitStack):
    """Passes each request to every rank. Create it only in a worker, before that has used torch."""

    def __init__(self, source: JobSource, options: Options) -> None:
        super().__init__()
        self._path, self._timeout = source.path, options.timeout
        size = len(source.ranks)
        require_ranks(source, max(source.ranks) + 1)
        require_room(source)
        for name in INTERFACE_VARIABLES:
            os.environ.setdefault(name, LOOPBACK_INTERFACE)
        self._channels, theirs = zip(*(Pipe() for _ in range(size)), strict=True)
        # Forked ranks share this process's imports, which take seconds. CUDA does not survive a fork.
        forks = sys.platform == "linux" and not torch.cuda.is_available()
        if forks:
            preload()
        context = start_processes(
            _serve_rank,
            (theirs, source.path, source.kineto, options),
            nprocs=size,
            join=False,
            start_method="fork" if forks else "spawn",
        )
        self._processes = context.processes
        self.callback(self._stop)
        listener = socket.create_server((_LOOPBACK, 0))  # The store's own would listen on every interface.
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._tell({"port": port})

    def obey(self, request: dict[str, Any]) -> Any:
        """The ranks share their findings, so rank 0 answers for all."""
        self._tell(request)
        replies: dict[int, dict[str, Any]] = {}
        while len(replies) < len(self._channels):
            # Once one has answered, the others have only to say that they are done too.
            if not self._collect(replies, self._timeout if replies else None):
                silent = min(set(range(len(self._channels))) - replies.keys())
                raise ReplayError(f"{self._path}: rank {silent} stalled for more than {self._timeout:g} s.")
            if self._dead() or any("error" in reply for reply in replies.values()):
                raise self._failure(replies)
        return replies[0]["value"]

    def _tell(self, message: dict[str, Any]) -> None:
        for channel in self._channels:
            with suppress(OSError):  # Waiting for the reply shows that the rank is gone.
                channel.send(message)

    def _collect(self, replies: dict[int, dict[str, Any]], seconds: float | None) -> bool:
        """Wait for a reply or a death."""
        awaited = {channel: rank for rank, channel in enumerate(self._channels) if rank not in replies}
        ready = wait([*awaited, *(process.sentinel for process in self._processes)], seconds)
        for channel, rank in awaited.items():
            if channel in ready:
                with suppress(EOFError, OSError):
                    replies[rank] = channel.recv()
        return bool(ready)

    def _dead(self) -> list[int]:
        return [rank for rank, process in enumerate(self._processes) if not process.is_alive()]

    def _failure(self, replies: dict[int, dict[str, Any]]) -> Exception:
        if dead := self._dead():
            message = f"{self._path}: rank {dead[0]} {describe_exit(self._processes[dead[0]].exitcode)}"
            announce(self._store, protocol.error_reply(ReplayError(message)))
            living = [rank for rank in range(len(self._processes)) if rank not in dead]
            return ReplayError(
                f"{message}.\nAt that time {whereabouts(self._store, living)}." if living else f"{message}."
            )
        reply = next(reply for reply in replies.values() if "error" in reply)
        return (InputError if reply["bad_input"] else ReplayError)(reply["error"])

    def _stop(self) -> None:
        self._tell({"command": "stop"})
        deadline = time.monotonic() + _EXIT_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()


def _serve_rank(
    rank: int, channels: list[Connection], path: str, kineto: str | None, options: Options
) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    channel, size = channels[rank], len(channels)
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(number) for name, number in numbers.items()})  # As under torchrun.
    if rank:
        tqdm.__init__ = partialmethod(tqdm.__init__, disable=True)  # type: ignore[method-assign,assignment]
    with ExitStack() as stack:
        try:
            store = dist.TCPStore(_LOOPBACK, channel.recv()["port"], timeout=timedelta(seconds=60))
            seat = Seat(rank, size, rank, size)
            replay = stack.enter_context(Replay(JobSource(path, kineto), options, seat, store))
            while (request := channel.recv())["command"] != "stop":
                value = replay.obey(request)
                flush()
                channel.send({"value": None if rank else value})
        except Exception as error:  # The parent raises it again, and then ends this process.
            flush()
            channel.send(protocol.error_reply(error))
            threading.Event().wait()


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(3)
