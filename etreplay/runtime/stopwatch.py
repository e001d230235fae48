"""Adding up the time spent in chosen calls, without making the host wait for a GPU."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch


class Stopwatch:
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
