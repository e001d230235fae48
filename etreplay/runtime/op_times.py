"""The host's time in each op, from steps of their own with a clock between the calls."""

import time
from statistics import median

from etreplay.program.codegen import generate
from etreplay.program.instructions import WAIT, Instruction
from etreplay.program.model import Program
from etreplay.results.collector import collector_paused
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.timing import synchronize


@collector_paused()
def host_times(program: Program, inputs: Inputs, steps: int) -> dict[int, tuple[float, float]]:
    """By node id: when each op started and how long it took, in microseconds, as medians over the steps."""
    stamps: list[int] = []
    # A C-level callable: a Python function between calls would cost more than a tiny op.
    clock = map(stamps.append, iter(time.perf_counter_ns, None)).__next__
    code, rounds = generate(program, after_each=clock), []
    for _ in range(steps):
        inputs.restore()
        synchronize(program.placement.devices)
        stamps.clear()
        code.function(inputs.tensors)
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
    """Those that the replay put before an op, or at the step's end, are not that op's time."""
    op = wait.op
    return op.is_wait or (wait.awaited == [op] and not (op.collective and op.collective.is_async))
