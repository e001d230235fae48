"""The state of torch's profiler, and its raw events, which are far cheaper to read than its event tree."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from etreplay.core.files import LARGE_BYTES, raise_write_error
from etreplay.core.host import trim_heap

Profiler = torch.profiler.profile | torch.autograd.profiler.profile

_gpu_was_profiled = False


def activities(on_gpu: bool) -> list[ProfilerActivity]:
    """What a profiler that is about to start should record."""
    global _gpu_was_profiled
    _gpu_was_profiled |= on_gpu
    return [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]


def gpu_was_profiled() -> bool:
    """Whether etreplay has profiled a GPU in this process. CUPTI then slows every later launch.

    TEARDOWN_CUPTI would detach it, but torch itself turns that off beside CUDA graphs, where it can crash.
    """
    return _gpu_was_profiled


def peak_cpu_allocation(run: Callable[[], object]) -> int:
    """The most bytes of CPU tensor memory that `run` holds at once, beyond what was there before."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        run()
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    on_cpu = (event.nbytes() for event in events if event.device_type() == torch.autograd.DeviceType.CPU)
    return max(accumulate(on_cpu, initial=0))


def is_profiling() -> bool:
    """torch has one profiler per thread, and starting a second would end the user's."""
    return torch._C._autograd._profiler_enabled()


def export_profile(profiler: Profiler, path: Path) -> None:
    """The profiler is empty afterwards. Its events take 3 kB each, and would wait for the collector."""
    profiler.export_chrome_trace(str(path))
    vars(getattr(profiler, "profiler", profiler))["kineto_results"] = None
    if not path.exists():  # If a write fails, Kineto leaves its draft and raises nothing.
        raise_write_error(path.with_name(f"{path.name}.tmp"))
    if path.stat().st_size >= LARGE_BYTES:
        trim_heap()


@contextmanager
def exported(profiler: Profiler) -> Iterator[Path]:
    """A temporary file with the profile."""
    with tempfile.TemporaryDirectory(prefix="etreplay-") as folder:
        export_profile(profiler, path := Path(folder) / "profile.json")
        yield path
