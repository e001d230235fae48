"""Timing a whole step, or chosen calls within one."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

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
