"""Timing whole steps."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch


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


def synchronize(devices: list[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
