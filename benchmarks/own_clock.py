"""The truth for a step's time: the unrecorded loop's own clock. It uses none of etreplay's code."""

import re
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

_LATER_S, _LEAST_STEPS, _LATER_STEPS = 2.5, 8, {"cpu": 8, "cuda": 600}


def period_ms(step: Callable[[], object], steps: int, device: str = "cpu") -> float:
    """The mean over so many steps in a row, with no wait between them. One more runs first, untimed."""
    step()
    if device == "cpu":
        start_s = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - start_s) * 1e3 / steps
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(steps):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / steps


def run_on(step: Callable[[], object], device: str) -> None:
    """As a real loop does, long after its recording is saved. The ranks of a job must make as many steps."""
    if dist.is_initialized():
        for _ in range(_LATER_STEPS[device]):
            step()
        return
    deadline, steps = time.monotonic() + _LATER_S, 0
    while steps < _LEAST_STEPS or time.monotonic() < deadline:
        step()
        steps += 1


def printed_ms(output: str) -> float:
    """From a script that reports its own."""
    return float(re.findall(r"by its own clock: ([\d.]+) ms", output)[-1])
