"""This process as one rank of a job."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from etreplay.errors import ReplayError
from etreplay.graph.agreement import Agreement, agree
from etreplay.graph.build import require_ops
from etreplay.graph.collectives import REDUCING
from etreplay.graph.model import Graph, Op
from etreplay.graph.schedule import schedule_of
from etreplay.jobs.launch import Seat, profile_path
from etreplay.jobs.roster import Place, Roster
from etreplay.jobs.whereabouts import running_op
from etreplay.jobs.whole_job import first_gpu, merge_job
from etreplay.options import Options
from etreplay.program.model import Program
from etreplay.program.placement import Placement
from etreplay.results.model import Result
from etreplay.results.notice import Notice
from etreplay.runtime.collective_times import add_exposed_times, add_latencies
from etreplay.runtime.network import Network, backend_for, cause
from etreplay.runtime.peers import Peers
from etreplay.runtime.runner import Runner
from etreplay.runtime.timing import synchronize


class Ranks(Peers):
    """The ranks' own business goes over the default group, on gloo; the trace's calls get other groups."""

    def __init__(self, job: str, options: Options, seat: Seat, store: Any) -> None:
        self._job, self._options, self._seat, self._store = job, options, seat, store
        self.own_gpu = first_gpu(options) + seat.local_rank if seat.world_size > 1 else None
        self.on_this_machine = seat.local_size
        self.runner: Runner | None = None
        self._network: Network | None = None
        self._devices: list[torch.device] = []
        self._first: Op | None = None
        self._waiting: str | None = None
        self._initialised = False
        self._warnings: list[Notice] = []
        self._thread = threading.get_ident()
        self.roster = Roster(store, seat.rank, seat.world_size, options.timeout, self._locate)

    def connect(self, graph: Graph, placement: Placement) -> Network | None:
        seat, timeout = self._seat, self._options.timeout
        self._devices = placement.devices
        self._first = next((op for op in graph.ops if op.collective), None)
        self.meet("during set-up")
        with self._together("during set-up"):
            dist.init_process_group(
                backend_for(placement.target),
                store=dist.PrefixStore("groups", self._store),
                rank=seat.rank,
                world_size=seat.world_size,
                timeout=timedelta(seconds=timeout),
            )
            self._initialised = True
        agreement = self._agree(graph)
        self.groups, self._warnings = agreement.groups_of(seat.rank), agreement.warnings
        with self._together("during set-up"):
            self._network = Network(agreement, placement, timeout) if agreement.groups else None
        return self._network

    def meet(self, when: str) -> None:
        with self._together(when):
            self.roster.meet()

    def line_up(self) -> None:
        synchronize(self._devices)
        self.combine([0], dist.ReduceOp.MAX)

    def least(self, count: int) -> int:
        return int(self.combine([count], dist.ReduceOp.MIN)[0])

    def combine(self, numbers: list[float], reduction: Any) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        with self._together("between steps"):
            dist.all_reduce(tensor, reduction)
        return tensor.tolist()

    def peak_bytes(self, runner: Runner) -> int:
        if not self._network or runner.program.placement.target.type != "cpu":
            return runner.peak_bytes()
        self._network.counts_memory = True
        try:
            return runner.peak_bytes()
        finally:
            self._network.counts_memory = False

    def add_measurements(self, result: Result, program: Program, runner: Runner) -> None:
        if self._network:
            add_exposed_times(result, self._network, runner, self.line_up)
            add_latencies(result, self._network, program)

    def own_file(self, path: str) -> str:
        return str(profile_path(path, self._seat))

    def notices(self, graph: Graph) -> list[Notice]:
        calls = (op.collective for op in graph.ops if op.collective)
        if not (self._options.verify and any(c.kind in REDUCING and not c.reduce_op for c in calls)):
            return self._warnings
        message = (
            "The trace does not say how some collectives reduced, so they summed. Where the original did "
            "not, the values differ. `etreplay record` saves the reductions."
        )
        return [*self._warnings, Notice("assumed_sum", message)]

    def merged(self, own: Result) -> Result:
        """The whole job's result, on every rank."""
        parts = self._gather(own, "for the results")
        whole = [merge_job(parts) if parts else None]
        with self._together("for the results"):
            dist.broadcast_object_list(whole, 0)
        assert whole[0] is not None
        return whole[0]

    def close(self, failed: bool) -> None:
        self.roster.close()
        # After a failure, the groups' threads may be waiting for a rank that will never come.
        if self._initialised and (not failed or self._seat.world_size == 1):
            dist.destroy_process_group()

    def _agree(self, graph: Graph) -> Agreement:
        gathered = self._gather((schedule_of(graph), len(graph.ops)), "during set-up")
        shares = None
        if gathered:
            if not any(count for _, count in gathered):
                require_ops(graph)
            agreement = agree({rank: schedule for rank, (schedule, _) in enumerate(gathered)}, self._job)
            shares = [agreement.for_rank(rank) for rank in range(len(gathered))]
        self.meet("during set-up")
        own: list[Any] = [None]
        with self._together("during set-up"):
            dist.scatter_object_list(own, shares, 0)
        return own[0]

    def _gather(self, own: object, when: str) -> list[Any] | None:
        parts = None if self._seat.rank else [None] * self._seat.world_size
        with self._together(when):
            dist.gather_object(own, parts, 0)
        return parts

    @contextmanager
    def _together(self, when: str) -> Iterator[None]:
        self._waiting = when
        try:
            yield
        except RuntimeError as error:
            raise ReplayError(f"rank {self._seat.rank} lost touch with the others: {cause(error)}") from error
        self._waiting = None

    def _locate(self) -> Place:
        network = self._network
        if network and (awaited := network.waiting_for):
            return Place(True, f"waited at {_node(awaited)}")
        latest = network.latest if network else None
        near = (
            f", after {_node(latest)}" if latest else f", before {_node(self._first)}" if self._first else ""
        )
        if self._waiting:
            return Place(True, f"waited {self._waiting}{near}")
        op = running_op(self._thread, self.runner)
        return Place(False, f"stood at {_node(op)}" if op else f"stood outside any op{near}")


def _node(op: Op) -> str:
    return f"node {op.id} ({op.name})"
