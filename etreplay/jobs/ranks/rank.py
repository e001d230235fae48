"""This process as one rank of a job."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from types import FrameType, TracebackType
from typing import Any

import torch
import torch.distributed as dist

from etreplay.core.collectives import REDUCING, Agreement, Collective
from etreplay.core.errors import ReplayError
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.graph.build import require_ops
from etreplay.graph.collectives.agreement import agree
from etreplay.graph.collectives.schedule import schedule_of
from etreplay.graph.model import Graph
from etreplay.jobs.ranks.failures import FailureWatch, Position
from etreplay.jobs.ranks.launch import RankEnv, profile_path
from etreplay.jobs.ranks.whole_job import first_gpu, merge_job, require_gpus
from etreplay.measure.collective_times import add_exposed_times, add_latencies
from etreplay.measure.peers import Peers
from etreplay.program.codegen import failed_instruction
from etreplay.program.instructions import Instruction
from etreplay.program.interpreter import Interpreter
from etreplay.program.lowering.lower import Issuer
from etreplay.program.placement import Placement
from etreplay.results.model import Result
from etreplay.runtime.network import Network, backend_for, gloo_message
from etreplay.runtime.runner import Runner
from etreplay.runtime.timing import synchronize
from etreplay.timeline.model import RankProfile
from etreplay.trace.job import Job
from etreplay.trace.model import Trace


class Ranks(Peers):
    """The ranks' own business goes over the default group, on gloo; the trace's calls get other groups."""

    def __init__(self, job: Job, options: Options, env: RankEnv, store: Any) -> None:
        self._job, self._options, self._env, self._store = job, options, env, store
        self.own_gpu = first_gpu(options) + env.local_rank if env.world_size > 1 else None
        self.on_this_machine = env.local_size
        # That variable, which torchrun sets too, counts threads for each process.
        sharers = 1 if "OMP_NUM_THREADS" in os.environ else env.local_size
        self.default_threads = max(torch.get_num_threads() // sharers, 1)
        self._network: Network | None = None
        self._devices: list[torch.device] = []
        self._first: Collective | None = None
        self._waiting: str | None = None  # Completes "rank 3 waited ...".
        self._initialised = False
        self._warnings: list[Notice] = []
        self._thread = threading.get_ident()
        self.failures = FailureWatch(store, env.rank, env.world_size, options.timeout, self._position)

    def leading_steps(self, own: list[int]) -> list[int]:
        """Rank 0's choice, since a machine that holds only its own ranks' files cannot work that out."""
        if self._env.rank == 0:
            self._store.set("step", json.dumps(own))
        self._barrier("during set-up")
        return json.loads(self._store.get("step"))

    def as_launched(self, trace: Trace) -> Trace:
        """The trace with torchrun's rank and size, which one machine's files may not show."""
        return replace(trace, rank=self._env.rank, world_size=self._env.world_size)

    def place(self, graph: Graph, options: Options) -> Placement:
        placement = super().place(graph, options)
        require_gpus(self._job, placement, options, self._env.local_size)
        return placement

    def connect(self, graph: Graph, placement: Placement) -> Issuer | None:
        env, timeout = self._env, self._options.timeout
        self._devices = placement.devices
        self._first = next((op.collective for op in graph.ops if op.collective), None)
        self._barrier("during set-up")
        with self._together("during set-up"):
            dist.init_process_group(
                backend_for(placement.target),
                store=dist.PrefixStore("groups", self._store),
                rank=env.rank,
                world_size=env.world_size,
                timeout=timedelta(seconds=timeout),
            )
            self._initialised = True
        agreement = self._agree(graph)
        self.groups, self._warnings = agreement.groups_of(env.rank), agreement.warnings
        with self._together("during set-up"):
            self._network = Network(agreement, placement, timeout) if agreement.groups else None
        return self._network.issuer if self._network else None

    def ready(self) -> None:
        self._barrier("during set-up")

    def start_together(self) -> None:
        synchronize(self._devices)
        self.combine([0], "max")

    def combine(self, numbers: list[float], reduction: str) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        with self._together("between steps"):
            dist.all_reduce(tensor, getattr(dist.ReduceOp, reduction.upper()))
        return tensor.tolist()

    def peak_bytes(self, runner: Runner) -> int:
        if not self._network or runner.lowered.on_gpu:
            return runner.peak_bytes()
        self._network.counts_memory = True
        try:
            return runner.peak_bytes()
        finally:
            self._network.counts_memory = False

    def time_collectives(self, result: Result, runner: Runner) -> None:
        if self._network:
            add_exposed_times(result, self._network, runner, self.start_together)
            add_latencies(result, self._network, runner.lowered)

    def own_file(self, path: str) -> str:
        return str(profile_path(path, self._env))

    def notices(self, graph: Graph) -> list[Notice]:
        calls = (op.collective for op in graph.ops if op.collective)
        if not (self._options.verify and any(c.kind in REDUCING and not c.reduce_op for c in calls)):
            return self._warnings
        message = (
            "The trace does not say how some collectives reduced, so they summed. Where the original did "
            "not, the values differ. `etreplay record` saves the reductions."
        )
        return [*self._warnings, Notice("assumed_sum", message)]

    def finish(self, result: Result, profile: RankProfile | None) -> Result:
        """The whole job's result, on every rank."""
        parts = self._gather((result, profile), "for the results")
        whole = [merge_job(parts) if parts else None]
        with self._together("for the results"):
            dist.broadcast_object_list(whole, 0)
        self._barrier("for the results")
        assert whole[0] is not None
        return whole[0]

    def close(self, failed: bool) -> None:
        self.failures.close()
        # After a failure, the groups' threads may be waiting for a rank that will never come.
        if self._initialised and (not failed or self._env.world_size == 1):
            dist.destroy_process_group()

    def _agree(self, graph: Graph) -> Agreement:
        gathered = self._gather((schedule_of(graph), len(graph.ops)), "during set-up")
        shares = None
        if gathered:
            if not any(count for _, count in gathered):
                require_ops(graph)
            agreement = agree({rank: own for rank, (own, _) in enumerate(gathered)}, str(self._job.path))
            shares = [agreement.for_rank(rank) for rank in range(len(gathered))]
        self._barrier("during set-up")
        own: list[Any] = [None]
        with self._together("during set-up"):
            dist.scatter_object_list(own, shares, 0)
        return own[0]

    def _gather(self, own: object, when: str) -> list[Any] | None:
        parts = None if self._env.rank else [None] * self._env.world_size
        with self._together(when):
            dist.gather_object(own, parts, 0)
        return parts

    @contextmanager
    def _together(self, when: str) -> Iterator[None]:
        self._waiting = when
        try:
            yield
        except RuntimeError as error:
            raise ReplayError(
                f"rank {self._env.rank} lost touch with the others: {gloo_message(error)}"
            ) from error
        self._waiting = None

    def _barrier(self, when: str) -> None:
        with self._together(when):
            self.failures.barrier()

    def _position(self) -> Position:
        """Where this rank is, for the message after a failure. Another thread asks."""
        network = self._network
        if network and (awaited := network.waiting_for):
            return Position(True, f"waited at {_node(awaited)}")
        if network and network.latest:
            near = f", after {_node(network.latest)}"
        else:
            near = f", before {_node(self._first)}" if self._first else ""
        if self._waiting:
            return Position(True, f"waited {self._waiting}{near}")
        running = _running_instruction(self._thread)
        return Position(False, f"stood at {running.op}" if running else f"stood outside any op{near}")


def _node(collective: Collective) -> str:
    return f"node {collective.node} ({collective.name})"


def _running_instruction(thread: int) -> Instruction | None:
    """The thread's stack tells, so a step pays nothing to keep count."""
    frame: FrameType | None = sys._current_frames().get(thread)
    traceback = None
    while frame is not None:
        if frame.f_code is Interpreter.call.__code__ and frame.f_locals["instruction"].op.id:
            return frame.f_locals["instruction"]
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
        frame = frame.f_back
    running = failed_instruction(traceback)
    return None if running and running.body else running
