"""Timing one call: alone or many in a row, with a warm or a flushed cache."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from itertools import repeat
from pathlib import Path

import torch

from etreplay.core.collector import collector_paused
from etreplay.core.options import Options
from etreplay.measure.ops.settings import BACK_TO_BACK, FLUSHED, OpsSettings
from etreplay.runtime.runner import Runner
from etreplay.runtime.timing import time_once

# A sample lasts at least this long, so that reading the clock and waking threads do not count.
_SAMPLE_MS = 0.5
_MOST_CALLS = 256
_USUAL_CPU_CACHE = 64 << 20
_CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


class Timer:
    def __init__(self, options: Options, settings: OpsSettings, device: torch.device) -> None:
        self._options, self._settings = options, settings
        self._flush = _flusher(device) if settings.cache == FLUSHED else lambda: None

    def time(self, runner: Runner, nvtx: str | None) -> tuple[list[float], int]:
        """Microseconds per call for each sample, and the calls in a sample."""
        with collector_paused():
            calls = self._calls_per_sample(runner) if self._settings.timing == BACK_TO_BACK else 1
            for _ in range(self._options.warmup):
                self._sample_ms(runner, calls)
            samples = [self._sample_ms(runner, calls, nvtx) for _ in range(self._options.iters)]
        return [sample * 1e3 / calls for sample in samples], calls

    def _sample_ms(self, runner: Runner, calls: int, nvtx: str | None = None) -> float:
        step = runner.step

        def in_a_row() -> None:
            for _ in repeat(None, calls):
                step()

        runner.inputs.restore()
        self._flush()
        # The range holds the call's own kernels, and not those that restore or flush.
        with torch.cuda.nvtx.range(nvtx) if nvtx else nullcontext():
            return time_once(step if calls == 1 else in_a_row, runner.lowered.placement.devices)

    def _calls_per_sample(self, runner: Runner) -> int:
        """Enough to fill a sample, unless so many would take what the op updates out of its range."""
        inputs = runner.lowered.inputs
        if any(var.reshaped or (var.storage.written and var.storage.need) for var in inputs):
            return 1
        once_ms = min(self._sample_ms(runner, 1) for _ in range(2))
        calls = max(1, min(round(_SAMPLE_MS / max(once_ms, 1e-6)), _MOST_CALLS))
        after_one = _abnormal(runner) if calls > 1 else 0
        while calls > 1:
            self._sample_ms(runner, calls)
            if _abnormal(runner) <= after_one:
                break
            calls //= 2
        return calls


def _abnormal(runner: Runner) -> int:
    """How many of the floats that the op updates are not finite, denormal, or have decayed to zero."""
    found = 0
    for var, tensor in zip(runner.lowered.inputs, runner.inputs.tensors, strict=True):
        is_float = (tensor.is_floating_point() and tensor.itemsize > 1) or tensor.is_complex()
        if var.storage.written and is_float and tensor.layout == torch.strided and not tensor.is_meta:
            size = tensor.abs()
            found += tensor.numel() - int((size.isfinite() & (size >= torch.finfo(size.dtype).tiny)).sum())
    return found


def _flusher(device: torch.device) -> Callable[[], object]:
    """Reading twice the cache's size leaves nothing else in it, and no dirty lines for the call to evict."""
    on_gpu = device.type == "cuda"
    size = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else cpu_cache_bytes()
    return torch.ones(2 * size // 4, dtype=torch.float32, device=device).sum


def cpu_cache_bytes() -> int:
    """The size of the CPU's last cache level."""
    sizes = []
    for path in _CPU_CACHES.glob("index*/size"):
        if found := re.fullmatch(r"(\d+)([KM])\s*", path.read_text()):
            sizes.append(int(found[1]) << (10 if found[2] == "K" else 20))
    return max(sizes, default=0) or _USUAL_CPU_CACHE
