"""A replay in this process, with the same calls as a Worker."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from etreplay.analysis.bandwidth import fill_bandwidth
from etreplay.errors import InputError
from etreplay.jobs import launch, whole_job
from etreplay.jobs.launch import Seat
from etreplay.jobs.ranks import Ranks
from etreplay.jobs.source import JobSource
from etreplay.options import Options
from etreplay.results.file import to_dict
from etreplay.results.model import Result
from etreplay.runtime import machine, modes, plugins
from etreplay.runtime.session import Session
from etreplay.trace.model import Trace

_rounds = count()


def check_job(options: Options) -> None:
    machine.check_device(options)
    modes.check_mode(options)


def communicates_alone(trace: Trace, options: Options) -> bool:
    """Whether this is a whole job of one rank, whose collectives can be issued for real."""
    if trace.world_size > 1 or not trace.groups or options.dry_run or options.rank is not None:
        return False
    return any(node.name.startswith("c10d::") for node in trace.nodes)


class Replay(ExitStack):
    """As a rank of a job, it takes part in each call with the others, and answers for the whole job."""

    def __init__(
        self, source: JobSource, options: Options, seat: Seat | None = None, store: Any = None
    ) -> None:
        """Without a seat it takes the one that torchrun gave this process, if any."""
        super().__init__()
        self._source, self._options = source, options
        self._seat, self._store = seat or launch.seat_in_job(options), store
        self._samples_ms: list[float] = []
        self._ranks: Ranks | None = None
        self._session: Session | None = None

    def prepare(self) -> int:
        source, options = self._source, self._options
        if self._seat:
            self._join(self._seat, self._store or _torchrun_store(options.timeout))
        with self._guarded():
            check_job(options)
            plugins.load_modules(options.imports)
            if options.dry_run and launch.is_whole_job(source, options):
                return 0
            session = self._session = self._rank_session(self._seat) if self._seat else self._lone_session()
            self.enter_context(session.prepared())
            peak_bytes = session.memory.peak[session.placement.target]
            if not self._ranks:
                return peak_bytes
            self._ranks.runner = session.runner
            self._ranks.meet("during set-up")
            return int(self._ranks.combine([peak_bytes], dist.ReduceOp.SUM)[0])

    def warm_up(self, count: int) -> None:
        assert self._session is not None
        with self._guarded():
            self._session.time_steps(count, "Warming up")
            if self._ranks:
                self._ranks.line_up()

    def time(self, count: int) -> list[float]:
        assert self._session is not None
        with self._guarded():
            samples_ms = self._session.time_steps(count)
            self._samples_ms += samples_ms
            return self._ranks.combine(samples_ms, dist.ReduceOp.MAX) if self._ranks else samples_ms

    def result(self) -> Result:
        with self._guarded():
            if self._session is None:
                result = whole_job.dry_run(self._source, self._options)
            else:
                result = self._session.result(self._samples_ms)
            if self._ranks:
                result = self._ranks.merged(result)
                self._ranks.meet("for the results")
        fill_bandwidth(result)
        result.warnings = list(dict.fromkeys([*self._source.warnings, *result.warnings]))
        return result

    def obey(self, request: dict[str, Any]) -> Any:
        if request["command"] == "time":
            return (self.time if request["keep"] else self.warm_up)(request["count"])
        return self.prepare() if request["command"] == "prepare" else to_dict(self.result())

    def _join(self, seat: Seat, store: Any) -> None:
        ranks = self._ranks = Ranks(str(self._source.path), self._options, seat, store)
        self.push(lambda kind, *_: ranks.close(failed=kind is not None))

    def _guarded(self) -> AbstractContextManager[None]:
        return self._ranks.roster.sharing_failure(str(self._source.path)) if self._ranks else nullcontext()

    def _lone_session(self) -> Session:
        source, options = self._source, self._options
        trace = source.read(source.ranks[0] if options.rank is None else options.rank)
        if communicates_alone(trace, options):
            self._spare_the_caller()
            self._join(Seat(), dist.HashStore())
        return Session(trace, options, self._ranks)

    def _spare_the_caller(self) -> None:
        """Stay on loopback, and afterwards leave the process as it was, which matters in a notebook."""
        self.callback(setattr, sys, "excepthook", sys.excepthook)  # torch.distributed puts in its own.
        for name in launch.INTERFACE_VARIABLES:
            if name not in os.environ:
                os.environ[name] = launch.LOOPBACK_INTERFACE
                self.callback(os.environ.pop, name)

    def _rank_session(self, seat: Seat) -> Session:
        source = self._source
        if max(source.ranks) >= seat.world_size:
            raise _wrong_size(source, max(source.ranks) + 1, seat)
        trace = source.read(seat.rank)
        if trace.world_size > seat.world_size and self._store:
            whole_job.require_ranks(source, trace.world_size)
        if trace.world_size != seat.world_size and (trace.groups or trace.world_size > seat.world_size):
            raise _wrong_size(source, trace.world_size, seat)
        trace.rank, trace.world_size = seat.rank, seat.world_size  # Each machine may hold only its own files.
        options = machine.with_recorded_settings(self._options, trace)
        options = replace(options, threads=options.threads or _fair_threads(seat))
        session = Session(trace, options, self._ranks)
        whole_job.require_gpus(source, session.placement, options, seat.local_size)
        return session


def _wrong_size(source: JobSource, world_size: int, seat: Seat) -> InputError:
    return InputError(
        f"{source.path}: the job has {world_size} rank(s), but {seat.world_size} processes were started. "
        "Start one for each rank."
    )


def _fair_threads(seat: Seat) -> int:
    threads = torch.get_num_threads()
    # That variable, which torchrun sets too, counts threads for each process.
    return threads if "OMP_NUM_THREADS" in os.environ else max(threads // seat.local_size, 1)


def _torchrun_store(timeout: float) -> Any:
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"etreplay/{restart}/{os.environ.get(launch.ROUND, '')}/{next(_rounds)}"
    return dist.PrefixStore(prefix, _connect(timeout))


@cache
def _connect(timeout: float) -> Any:
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
