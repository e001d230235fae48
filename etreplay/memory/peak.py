"""Whether a program fits into the memory here, and its peak as torch's allocator measures it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psutil
import torch

from etreplay.core.errors import DoesNotFitError
from etreplay.core.host import free_main_memory
from etreplay.memory.plan import hold_memory, plan_memory, unused_bytes
from etreplay.program.instructions import OpInfo
from etreplay.program.model import Program
from etreplay.program.placement import CPU
from etreplay.torch_private.profiler import peak_cpu_allocation

_HEADROOM = 0.9  # Of the free memory; kernels need some that no plan shows.


def check_fits(program: Program, sharers: int = 1) -> None:
    """`sharers` is how many such processes share this machine's main memory."""
    for device, peak in plan_memory(program).peak.items():
        if device.type == "meta":
            continue
        needed = peak * (sharers if device == CPU else 1)
        free = free_memory(device)
        if needed > free:
            raise DoesNotFitError(
                f"{program.path}: the replay needs about {needed / 2**30:,.1f} GiB of memory on "
                f"{device}, and {free / 2**30:,.1f} GiB is free. Replay a part with --subgraph or --skip, "
                "or check the ops with --dry-run."
            )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_main_memory(psutil.Process().memory_info().rss)


def peak_beyond_inputs(program: Program, inputs: Sequence[Any]) -> int:
    """The most bytes that one step allocates, while it also holds what the original held."""
    target, holding = program.placement.target, hold_memory(program)
    not_held = 0
    if holding is not program:
        needed = plan_memory(holding, ()).peak[target]
        if needed > _HEADROOM * free_memory(target):  # A smaller device can still run the step itself.
            holding, not_held = program, needed - plan_memory(program, ()).peak[target]
    return not_held + peak_allocation(partial(holding.code.function, inputs), target)


class PeakByOp:
    """For a step that cannot hold the original's other memory, since much of that came and went in graphs."""

    def __init__(self, lowered: Program) -> None:
        self._device, self._unused = lowered.placement.target, unused_bytes(lowered)
        self._before, self.nbytes = torch.cuda.memory_allocated(self._device), 0
        self.restart()

    def after(self, op: OpInfo) -> None:
        own = torch.cuda.max_memory_allocated(self._device) - self._before
        self.nbytes = max(self.nbytes, own + self._unused.get(op.id, 0))

    def restart(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)


def peak_allocation(run: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that `run` holds on the device, beyond what was there before."""
    if device.type != "cuda":
        return peak_cpu_allocation(run)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return torch.cuda.max_memory_allocated(device) - before
