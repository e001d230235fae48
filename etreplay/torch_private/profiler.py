"""The profiler's raw events, which are far cheaper to read than its event tree."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch

# Otherwise Kineto writes a line to stderr whenever it starts or stops.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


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
