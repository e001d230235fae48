"""A real step beside the replay of its recording.

The two live in processes of their own, as they do for users, and take turns, so that a change in the
machine's speed meets both alike.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.profiler import profile, schedule

import etreplay
from benchmarks import zoo
from benchmarks.own_clock import period_ms, run_on
from benchmarks.zoo import distributed
from benchmarks.zoo.workload import Step
from etreplay.core.host import page_faults
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.jobs.helper import helper_for
from etreplay.jobs.ranks.launch import LOOPBACK_INTERFACE, RankEnv
from etreplay.jobs.replay import replay_here
from etreplay.torch_private.profiler import peak_cpu_allocation
from etreplay.trace.job import open_job

WORKLOADS = zoo.WORKLOADS | distributed.WORKLOADS
TURN_MS = 40  # A turn is short, since the machine's speed changes within a second.
LEAST_STEPS = {"cpu": 1, "cuda": 10}


@dataclass(frozen=True)
class Conditions:
    threads: int = 2
    kernel_us: int = 1  # Of the null GPU.

    def apply(self, device: str) -> None:
        torch.set_num_threads(self.threads)
        os.environ["NULL_GPU_KERNEL_US"] = str(self.kernel_us)
        if device == "cuda":
            torch.cuda.synchronize()  # The null GPU reads the variable then.


class Resizing(NamedTuple):
    dimension: str  # "batch" or "length".
    sizes: tuple[int, ...]
    to: int

    def __str__(self) -> str:
        return f"{self.dimension} {','.join(map(str, self.sizes))} to {self.to}"


@dataclass(frozen=True)
class Case:
    name: str
    size: str = "full"
    device: str = "cpu"
    recorded: Conditions = Conditions()
    run: Conditions = Conditions()
    mode: str = "eager"  # The real step runs so too. It is always recorded eagerly.
    source: str = "recording"  # Or "profile", or "with_stack" for a profile with Python's calls.
    resizing: Resizing | None = None  # The real step runs at its new size, and the replay is resized to that.

    @property
    def ranks(self) -> int:
        return 2 if self.name in distributed.WORKLOADS else 1

    @property
    def label(self) -> str:
        label = f"{self.name}, {self.run.kernel_us} us" if self.device == "cuda" else self.name
        return label if self.source == "recording" else f"{label}, {self.size}, {self.source}"

    def at(self, size: int) -> "Case":
        return replace(self, resizing=self.resizing._replace(to=size))

    def build(self) -> Step:
        dimensions = {self.resizing.dimension: self.resizing.to} if self.resizing else {}
        step = WORKLOADS[self.name].build(self.device, self.size, self.mode == "pt2", **dimensions)
        return _captured(step) if self.mode == "cuda-graph" else step


def _captured(step: Step) -> Step:
    """The whole network in one graph, as PyTorch's documentation has it."""

    def allow_capture(optimizer, args, kwargs) -> None:
        for group in optimizer.param_groups:
            group["capturable"] = True

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with register_optimizer_step_pre_hook(allow_capture):
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            step()
    return graph.replay


class Row(NamedTuple):
    """Errors are shares of the real step's figure."""

    real_ms: float
    page_faults: float  # In a real step.
    recorded_page_faults: float  # The same, in the process that was recorded.
    step_error: float
    whole_error: float
    floor: float  # By how much a second process of the real step differs from the first, without its sign.
    memory_error: float
    recorded_memory_error: float  # Of the peak that the recording holds.
    wrong_ops: int  # Skipped or mismatched.


class SpeedUps(NamedTuple):
    real: float
    step: float
    whole: float
    error: float  # Of `whole`, as a share of `real`.


def measure(case: Case, sets: int, turns: int) -> Row:
    """The medians over several sets of processes, each with a recording of its own."""
    rows = [_one_set(case, turns) for _ in range(sets)]
    return Row(*map(median, zip(*rows, strict=True)))._replace(wrong_ops=sum(row.wrong_ops for row in rows))


def speed_ups(case: Case, sets: int, turns: int) -> SpeedUps:
    """What `case.mode` gains over eager mode. The medians over several sets of processes."""
    found = []
    for _ in range(sets):
        with _sides(replace(case, mode="eager"), case) as sides:
            real, replay, real_in_mode, replay_in_mode = _in_turns(sides, turns)
        real_gain = _ratio(real[0], real_in_mode[0])
        step_gain, whole_gain = map(_ratio, replay, replay_in_mode)
        found.append((real_gain, step_gain, whole_gain, whole_gain / real_gain - 1))
    return SpeedUps(*map(median, zip(*found, strict=True)))


def step_ratio(case: Case, first: Path, second: Path, turns: int = 10) -> float:
    """The time of the ops of the second folder's recording, over that of the first's."""
    with ExitStack() as stack:
        before, after = _in_turns([_Side(_replay, case, folder, stack) for folder in (first, second)], turns)
    return _ratio(after[0], before[0])


def whole_step_error(case: Case, folder: Path, turns: int = 30) -> tuple[float, float]:
    """The real step's milliseconds, and the error of a replay of the folder's recording."""
    with ExitStack() as stack:
        for store in (folder / "real", folder / "replay"):
            store.unlink(missing_ok=True)
        real, replay = _in_turns([_Side(side, case, folder, stack) for side in (_real, _replay)], turns)
    return median(real[0]), _ratio(replay[1], real[0]) - 1


def _one_set(case: Case, turns: int) -> Row:
    with _sides(case) as (real, replay), tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        again = _Side(_real, case, Path(folder), stack)
        (real_ms, faults), replayed, (again_ms, _) = _in_turns([real, replay, again], turns)
        [real_peak], (peak, recorded_peak, recorded_faults, wrong_ops) = real.ask(False), replay.ask(False)
    errors = *(_ratio(times_ms, real_ms) - 1 for times_ms in replayed), abs(_ratio(again_ms, real_ms) - 1)
    memory_errors = peak / real_peak - 1, recorded_peak / real_peak - 1
    return Row(median(real_ms), mean(faults), recorded_faults, *errors, *memory_errors, wrong_ops)


def record(case: Case, folder: Path) -> Path:
    """In processes of its own. Recording rearranges the heap, and with it the page faults."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        _Side(_record if case.source == "recording" else _profile, case, folder, stack)
    return folder / "trace"


def resize(case: Case, folder: Path, **wanted):
    """What `etreplay.resize` makes of recordings at the case's small sizes."""
    sizes = case.resizing.sizes
    recordings = [record(case.at(size), folder / str(size)) for size in sizes]
    return in_child(etreplay.resize, recordings, sizes=sizes, output=folder / "trace", **wanted)


def runs_out_of_memory(case: Case) -> bool:
    """Whether the first steps of the real model do, on any rank."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        [ran_out] = _Side(_first_steps, case, Path(folder), stack).ask(True)
    return bool(ran_out)


def in_child(function: Callable, *args, **kwargs):
    """A process that has used threads or CUDA cannot be forked again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args, **kwargs).result()


@contextmanager
def _sides(*cases: Case) -> Iterator[list["_Side"]]:
    """The real step and the replay for each case, all from one recording of the first."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if resizing := cases[0].resizing:
            resize(cases[0], Path(folder), to=resizing.to)
        else:
            record(cases[0], Path(folder))
        yield [_Side(side, case, Path(folder), stack) for case in cases for side in (_real, _replay)]


def _in_turns(sides: list["_Side"], turns: int) -> list[list[Sequence[float]]]:
    """For each side, each of its figures over the turns."""
    taken: dict[_Side, list[list[float]]] = {side: [] for side in sides}
    for turn in range(turns + 1):
        for side in sides if turn % 2 else reversed(sides):
            taken[side].append(side.ask(True))
    return [list(zip(*rows[1:], strict=True)) for rows in taken.values()]  # The first turn warms up.


def _ratio(times_ms: Sequence[float], others_ms: Sequence[float]) -> float:
    """Of the sums, since only some steps take page faults. A tenth of the turns is left out at either end."""
    pairs = sorted(zip(times_ms, others_ms, strict=True), key=lambda pair: pair[0] / pair[1])
    ends = len(pairs) // 10
    total_ms, others_total_ms = map(sum, zip(*pairs[ends : len(pairs) - ends], strict=True))
    return total_ms / others_total_ms


def _steps_per_turn(step_ms: float, device: str) -> int:
    if dist.is_initialized():  # The ranks must agree.
        return LEAST_STEPS[device]
    return max(int(TURN_MS / step_ms), LEAST_STEPS[device])


class _Side:
    """A process for each rank. It is ready when this returns."""

    def __init__(self, target: Callable, case: Case, folder: Path, stack: ExitStack) -> None:
        context, self._pipes = multiprocessing.get_context("fork"), []
        for rank in range(case.ranks):
            ours, theirs = context.Pipe()
            child = context.Process(target=_as_rank, args=(target, case, rank, folder, theirs), daemon=True)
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


@contextmanager
def on_the_sides_cores(case: Case) -> Iterator[None]:
    """For recording in another process. Handing backward to a thread on another core takes longer."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[: case.ranks] if case.device == "cuda" else cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _as_rank(target: Callable, case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    if case.device == "cuda":
        # The host's part needs one core. Both sides get the same, since each core's speed changes by itself.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
        torch.cuda.set_device(rank)
    target(case, rank, folder, pipe)


def _take_turns(pipe: Connection, turn: Callable[[], list[float]]) -> None:
    pipe.send(None)
    while pipe.recv():
        pipe.send(turn())


def _join(case: Case, rank: int, store: Path) -> None:
    if case.ranks > 1:
        backend, gpu = ("nccl", rank) if case.device == "cuda" else ("gloo", None)
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=case.ranks, device_id=gpu)


def _record(case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    _join(case, rank, folder / "record")
    case.recorded.apply(case.device)
    step = case.build()
    with etreplay.record(folder / "trace") as recorder:
        # As under `etreplay record`, the loop goes on, and the recorder watches some more steps.
        while not recorder.done:
            step()
            recorder.step()
        run_on(lambda: (step(), recorder.step()), case.device)
    if case.ranks > 1:
        dist.barrier()
    pipe.send(None)


def _profile(case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    """With the schedule of PyTorch's tutorial."""
    case.recorded.apply(case.device)
    step, steps = case.build(), schedule(skip_first=3, wait=1, warmup=1, active=3, repeat=1)
    with profile(record_shapes=True, with_stack=case.source == "with_stack", schedule=steps) as profiler:
        for _ in range(8):
            step()
            profiler.step()
    (folder / "trace").mkdir()
    profiler.export_chrome_trace(str(folder / "trace" / "profile.json"))
    pipe.send(None)


def _first_steps(case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    def turn() -> list[float]:
        try:
            step = case.build()
            for _ in range(3):
                step()
        except torch.OutOfMemoryError:
            return [True]
        return [False]

    _join(case, rank, folder / "store")
    _take_turns(pipe, turn)


def _real(case: Case, rank: int, folder: Path, pipe: Connection) -> None:
    _join(case, rank, folder / "real")
    case.run.apply(case.device)
    step = case.build()
    steps = _steps_per_turn(period_ms(step, 2, case.device), case.device)

    def turn() -> list[float]:
        before = page_faults()
        return [period_ms(step, steps, case.device), (page_faults() - before) / (steps + 1)]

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
        steps, whole = _steps_per_turn(*timer.time(1), case.device), timer.whole

        def turn() -> list[float]:
            timer.warm_up(1)
            step_ms = mean(timer.time(steps))
            whole.warm_up()  # Other code than the step's, so it needs its own warm-up.
            return [step_ms, mean(whole.time(steps))]

        _take_turns(pipe, turn)

    case.run.apply(case.device)
    job = open_job(folder / "trace")
    verify = case.run == case.recorded and case.mode == "eager" and case.ranks == 1
    options, ranks = Options(mode=case.mode, threads=case.run.threads, verify=verify), []
    if case.ranks > 1:
        ranks = [RankEnv(rank, case.ranks, rank, case.ranks), dist.FileStore(str(folder / "replay"))]
    with helper_for(job, may_fork=False) as helper:
        result = replay_here(job, options, run_steps, *ranks, profile_host=helper)
    wrong_ops = len(result.coverage.skipped) + len(
        result.verification.mismatches if result.verification else ()
    )
    # A resized recording has no original, but its estimate stands in the same place.
    recorded = build_graph(job.read(rank), Options()).memory if case.source == "recording" else result.memory
    pipe.send([result.memory.peak_bytes, recorded.peak_bytes, result.original.page_faults or 0, wrong_ops])
