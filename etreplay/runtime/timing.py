"""Timing a whole step, chosen calls within one, and the host's time in each op."""

import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from etreplay.core.collector import collector_paused
from etreplay.program.holds import Pace
from etreplay.program.instructions import CALL, WAIT, Instruction
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.runtime.inputs import Inputs
from etreplay.torch_private.spinning import keep_stream_busy

_TURNS = 3
_PACE_CYCLES = 4_000_000  # About two milliseconds.


def time_once(run: Callable[[], object], devices: list[torch.device]) -> float:
    """Milliseconds until the work is done on every device. Nothing synchronises inside the step."""
    gpus = [device for device in devices if device.type == "cuda"]
    if not gpus:
        start_ns = time.perf_counter_ns()
        run()
        return (time.perf_counter_ns() - start_ns) / 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    synchronize(gpus)
    stream = torch.cuda.current_stream(gpus[0])
    start.record(stream)
    run()
    for other in gpus[1:]:
        stream.wait_stream(torch.cuda.current_stream(other))
    end.record(stream)
    synchronize(gpus)
    return start.elapsed_time(end)


def measure_pace(device: torch.device, load: Callable[[], object]) -> Pace:
    """A GPU's clock changes with its load, so this is taken beside a step."""
    load()
    if device.type != "cuda":
        return Pace()

    def timed(cycles: int, count: int) -> tuple[float, float]:
        """The GPU's and the host's microseconds for each of `count` launches that wait in a queue."""
        keep_stream_busy(_PACE_CYCLES)
        start, start_ns = side.record_event(torch.cuda.Event(enable_timing=True)), time.perf_counter_ns()
        for _ in range(count):
            keep_stream_busy(cycles)
        host_us = (time.perf_counter_ns() - start_ns) / 1e3
        (end := side.record_event(torch.cuda.Event(enable_timing=True))).synchronize()
        return start.elapsed_time(end) * 1e3 / count, host_us / count

    with torch.cuda.stream(side := torch.cuda.Stream(device)):
        long_us = median(timed(_PACE_CYCLES, 1)[0] for _ in range(3))
        synchronize([device])
        short_us, launch_us = map(min, zip(*(timed(1, 50) for _ in range(3)), strict=True))
    return Pace(_PACE_CYCLES / (long_us - short_us), short_us, launch_us)


def times_alone_us(program: Program, inputs: Inputs, nodes: set[int]) -> dict[int, float]:
    """The least time of these ops' calls, within a step. A GPU's is that of their kernels in a full queue."""
    if not nodes:
        return {}
    inputs.restore()
    interpreter, times_us = Interpreter(program.inputs, inputs.tensors), {}
    for each in program.instructions:
        if each.role == CALL and each.op.id in nodes:
            stopwatch = Stopwatch(lambda _: program.on_gpu)
            for turn in range(_TURNS):
                if program.on_gpu:
                    keep_stream_busy(_PACE_CYCLES)
                stopwatch.time(turn, interpreter.call, each)
            times_us[each.op.id] = min(stopwatch.totals_us().values())
        interpreter.run(each)
    return times_us


def synchronize(devices: list[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


class Stopwatch:
    """Adds up the time spent in chosen calls, without making the host wait for a GPU."""

    def __init__(self, on_gpu: Callable[[int], bool]) -> None:
        """`on_gpu` says for which keys the current stream's time counts, and not the host's."""
        self._on_gpu = on_gpu
        self._host_us: dict[int, float] = defaultdict(float)
        self._events: list[tuple[int, torch.cuda.Event, torch.cuda.Event]] = []

    def time(self, key: int, call: Callable[..., Any], *arguments: Any) -> Any:
        if self._on_gpu(key):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            returned = call(*arguments)
            end.record()
            self._events.append((key, start, end))
        else:
            start_ns = time.perf_counter_ns()
            returned = call(*arguments)
            self._host_us[key] += (time.perf_counter_ns() - start_ns) / 1e3
        return returned

    def totals_us(self) -> dict[int, float]:
        totals = self._host_us.copy()
        for key, start, end in self._events:
            end.synchronize()
            totals[key] += start.elapsed_time(end) * 1e3
        return dict(totals)


@collector_paused()
def host_times(program: Program, inputs: Inputs, steps: int) -> dict[int, tuple[float, float]]:
    """By node id: when each op started and how long it took, in microseconds, as medians over the steps."""
    stamps: list[int] = []
    # A C-level callable: a Python function between calls would cost more than a tiny op.
    clock = map(stamps.append, iter(time.perf_counter_ns, None)).__next__
    step, rounds = program.clocked_code.calling(clock), []
    for _ in range(steps):
        inputs.restore()
        synchronize(program.placement.devices)
        stamps.clear()
        step(inputs.tensors)
        rounds.append(stamps.copy())
    times: dict[int, tuple[float, float]] = {}
    now_us = 0.0
    for index, instruction in enumerate(program.instructions):
        duration_us = median(each[index + 1] - each[index] for each in rounds) / 1e3
        if instruction.role != WAIT or _is_own_wait(instruction):
            start_us, so_far_us = times.get(instruction.op.id, (now_us, 0.0))
            times[instruction.op.id] = start_us, so_far_us + duration_us
        now_us += duration_us
    return times


def _is_own_wait(wait: Instruction) -> bool:
    """Whether the trace recorded this wait. Those that the replay added are no op's time."""
    op = wait.op
    return op.is_wait or (wait.awaited == [op] and not (op.collective and op.collective.is_async))
