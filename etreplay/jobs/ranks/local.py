"""Starting a worker for each rank on this machine, as torchrun would."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist

from etreplay.core.errors import ReplayError, WorkerDiedError
from etreplay.core.host import describe_exit
from etreplay.core.options import Options
from etreplay.core.progress import LOCAL_RANKS
from etreplay.jobs.ranks.failures import announce, describe_ranks
from etreplay.jobs.ranks.launch import (
    INTERFACE_VARIABLES,
    LOOPBACK,
    LOOPBACK_INTERFACE,
    RANK_VARIABLES,
    RankEnv,
)
from etreplay.jobs.ranks.whole_job import require_ranks, require_room
from etreplay.jobs.serve import Parent
from etreplay.jobs.worker import POLL_SECONDS, REPLAY_TASK, Worker
from etreplay.results.model import Result
from etreplay.torch_private.collectives import preload
from etreplay.trace.job import Job

_EXIT_SECONDS = 3.0


def replay_on_local_ranks(parent: Parent, job: Job, options: Options, whole_step: bool) -> Result:
    """Pass each of the parent's requests to every rank. Call it in a worker that has not yet used torch."""
    ranks = _LocalRanks(job, options)
    try:
        ranks.start(whole_step)
        parent.send(ranks.answer())
        while (request := parent.receive()) is not None:
            parent.send(ranks.ask(request))
        return ranks.ask(None)
    finally:
        ranks.stop()


class _LocalRanks:
    def __init__(self, job: Job, options: Options) -> None:
        require_ranks(job, max(job.ranks) + 1)
        require_room(job)
        self._job, self._options = job, options
        self._workers: list[Worker] = []

    def start(self, whole_step: bool) -> None:
        job, size = self._job, len(self._job.ranks)
        # Forked ranks share this process's imports, which take seconds. CUDA does not survive a fork.
        fork = sys.platform == "linux" and not torch.cuda.is_available()
        if fork:
            preload()
        listener = socket.create_server((LOOPBACK, 0))  # The store's own would listen on every interface.
        port = listener.getsockname()[1]
        for rank in range(size):
            own = RankEnv(rank, size, rank, size)
            env = {name: os.environ.get(name, LOOPBACK_INTERFACE) for name in INTERFACE_VARIABLES}
            env |= dict(zip(RANK_VARIABLES, map(str, own), strict=True)) | {LOCAL_RANKS: "1"}
            arguments = job.path, job.kineto, self._options, whole_step, own, port
            self._workers.append(Worker(REPLAY_TASK, arguments, env=env, nested=True, fork=fork))
        # Only now, since its threads would not survive a fork.
        self._store = dist.TCPStore(
            LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def ask(self, request: Any) -> Any:
        for worker in self._workers:
            worker.send(request)
        return self.answer()

    def answer(self) -> Any:
        """The ranks share their findings, so rank 0 answers for all."""
        answers: dict[int, Any] = {}
        deadline, timeout = float("inf"), self._options.timeout
        while waiting := {w.channel: rank for rank, w in enumerate(self._workers) if rank not in answers}:
            ready = wait(list(waiting), POLL_SECONDS)
            self._raise_if_any_died()
            for rank in (rank for channel, rank in waiting.items() if channel in ready):
                answers[rank] = self._receive(rank)
                deadline = time.monotonic() + timeout  # The others have only to say that they are done too.
            if time.monotonic() > deadline:
                silent = min(waiting.values())
                raise ReplayError(f"{self._job.path}: rank {silent} stalled for more than {timeout:g} s.")
        return answers[0]

    def stop(self) -> None:
        with ThreadPoolExecutor(len(self._workers) or 1) as pool:  # They may wait for each other to leave.
            list(pool.map(lambda worker: worker.stop(_EXIT_SECONDS), self._workers))

    def _receive(self, rank: int) -> Any:
        try:
            return self._workers[rank].receive("replaying")
        except WorkerDiedError:
            self._raise_if_any_died()
            raise

    def _raise_if_any_died(self) -> None:
        statuses = [worker.exit_status() for worker in self._workers]
        living = [rank for rank, status in enumerate(statuses) if status is None]
        for rank, status in enumerate(statuses):
            if status is not None:
                message = f"{self._job.path}: rank {rank} {describe_exit(status)}"
                announce(self._store, ReplayError(message))
                others = f"\nAt that time {describe_ranks(self._store, living)}." if living else ""
                raise ReplayError(f"{message}.{others}")
