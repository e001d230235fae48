"""A real step beside the replay of its recording.

The two live in processes of their own, as they do for users, and take turns, so that a change in the
machine's speed meets both alike.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch
import torch.distributed as dist

import etreplay
from benchmarks import zoo
from benchmarks.zoo import distributed
from benchmarks.zoo.workload import Step
from etreplay.host import page_faults
from etreplay.jobs.launch import LOOPBACK_INTERFACE, RankEnv
from etreplay.jobs.replay import replay_here
from etreplay.options import Options
from etreplay.runtime.timing import time_once
from etreplay.torch_private.profiler import peak_cpu_allocation
from etreplay.trace.job import open_job

WORKLOADS = zoo.WORKLOADS | distributed.WORKLOADS
STEPS_PER_TURN = 2


@dataclass(frozen=True)
class Conditions:
    threads: int = 2
    kernel_us: int = 1  # Of the null GPU.

    def apply(self, device: str) -> None:
        torch.set_num_threads(self.threads)
        os.environ["NULL_GPU_KERNEL_US"] = str(self.kernel_us)
        if device == "cuda":
            torch.cuda.synchronize()  # The null GPU reads the variable then.


@dataclass(frozen=True)
class Case:
    name: str
    size: str = "full"
    device: str = "cpu"
    recorded: Conditions = Conditions()
    run: Conditions = Conditions()

    @property
    def ranks(self) -> int:
        return 2 if self.name in distributed.WORKLOADS else 1

    def build(self) -> Step:
        return WORKLOADS[self.name].build(self.device, self.size)


class Row(NamedTuple):
    """Errors are shares of the real step's figure."""

    real_ms: float
    page_faults: float  # In a real step.
    recorded_page_faults: float
    step_error: float
    whole_error: float
    memory_error: float
    recorded_memory_error: float
    wrong_ops: int  # Skipped or mismatched.


def measure(case: Case, sets: int, turns: int) -> Row:
    """The medians over several sets of processes, each with a recording of its own."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    rows = [_one_set(case, turns) for _ in range(sets)]
    if os.environ.get("EACH_SET"):
        print("   ", [(round(r.whole_error, 2), r.page_faults, r.recorded_page_faults) for r in rows])
    return Row(*map(median, zip(*rows, strict=True)))._replace(wrong_ops=sum(row.wrong_ops for row in rows))


def _one_set(case: Case, turns: int) -> Row:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # Recording rearranges the heap, and with it the page faults, so the real side is another process.
        _, real, replay = (_Side(side, case, Path(folder), stack) for side in (_record, _real, _replay))
        taken: dict[_Side, list[list[float]]] = {real: [], replay: []}
        for turn in range(turns + 1):
            for side in (real, replay) if turn % 2 else (replay, real):
                taken[side].append(side.ask(True))
        [real_peak], (peak, recorded_peak, recorded_faults, wrong_ops) = real.ask(False), replay.ask(False)
    real_ms, faults = zip(*taken[real][1:], strict=True)  # The first turn warms up.
    errors = (
        median(ours / theirs - 1 for ours, theirs in zip(column, real_ms, strict=True))
        for column in zip(*taken[replay][1:], strict=True)
    )
    memory_errors = peak / real_peak - 1, recorded_peak / real_peak - 1
    return Row(median(real_ms), median(faults), recorded_faults, *errors, *memory_errors, wrong_ops)


class _Side:
    """A process for each rank. It is ready when this returns."""

    def __init__(self, target: Callable, case: Case, folder: Path, stack: ExitStack) -> None:
        context, self._pipes = multiprocessing.get_context("fork"), []
        for rank in range(case.ranks):
            ours, theirs = context.Pipe()
            child = context.Process(target=target, args=(case, rank, folder, theirs), daemon=True)
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
            theirs.close()
            self._pipes.append(ours)
        for pipe in self._pipes:
            pipe.recv()

    def ask(self, another_turn: bool) -> list[float]:
        """Each figure's largest value on any rank."""
        for pipe in self._pipes:
            pipe.send(another_turn)
        return [max(values) for values in zip(*(pipe.recv() for pipe in self._pipes), strict=True)]


def _take_turns(pipe: Connection, turn: Callable[[], list[float]]) -> None:
    pipe.send(None)
    while pipe.recv():
        pipe.send(turn())


def _join(case: Case, rank: int, store: Path) -> None:
    if case.ranks > 1:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=case.ranks)


def _record(case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    _join(case, rank, folder / "record")
    case.recorded.apply(case.device)
    step = case.build()
    with etreplay.record(folder / "trace") as recorder:
        while not recorder.done:
            step()
            recorder.step()
    if case.ranks > 1:
        dist.barrier()
    pipe.send(None)


def _real(case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    _join(case, rank, folder / "real")
    case.run.apply(case.device)
    step = case.build()
    for _ in range(2):
        step()

    def timed() -> float:
        if case.ranks > 1:
            dist.barrier()
        return time_once(step, [torch.device(case.device)])

    def turn() -> list[float]:
        timed()  # The other side has had the caches meanwhile.
        before = page_faults()
        return [mean(timed() for _ in range(STEPS_PER_TURN)), (page_faults() - before) / STEPS_PER_TURN]

    _take_turns(pipe, turn)
    pipe.send([_real_peak(case, step)])


def _real_peak(case: Case, step: Step) -> int:
    if case.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()

    def from_nothing() -> None:
        """On a CPU torch counts only what is allocated while it profiles."""
        fresh = case.build()
        for _ in range(3):
            fresh()

    return peak_cpu_allocation(from_nothing)


def _replay(case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    def run_steps(timer) -> None:
        timer.warm_up(2)
        timer.time(1)
        whole = timer.whole_step_timer()

        def turn() -> list[float]:
            timer.warm_up(1)
            return [mean(timer.time(STEPS_PER_TURN)), mean(whole.time(STEPS_PER_TURN))]

        _take_turns(pipe, turn)

    case.run.apply(case.device)
    options, ranks = Options(threads=case.run.threads, verify=case.run == case.recorded), []
    if case.ranks > 1:
        ranks = [RankEnv(rank, case.ranks, rank, case.ranks), dist.FileStore(str(folder / "replay"))]
        options = replace(options, verify=False)
    result = replay_here(open_job(folder / "trace"), options, run_steps, *ranks)
    wrong_ops = len(result.coverage.skipped) + len(
        result.verification.mismatches if result.verification else ()
    )
    pipe.send(
        [
            result.memory.peak_bytes,
            getattr(result.original, "peak_bytes", 0),
            result.original.page_faults,
            wrong_ops,
        ]
    )
