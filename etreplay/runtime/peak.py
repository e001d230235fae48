"""Measuring peak memory with torch's allocator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from etreplay.program.codegen import generate
from etreplay.program.memory import plan_memory
from etreplay.program.model import Program
from etreplay.program.passes.frees import hold_memory
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.machine import free_memory
from etreplay.torch_private.profiler import peak_cpu_allocation

_HEADROOM = 0.9  # Of the free memory; kernels need some that no plan shows.


def peak_beyond_inputs(program: Program, inputs: Inputs) -> int:
    """The most bytes that one step allocates, while it also holds what the original held."""
    target, holding = program.placement.target, hold_memory(program)
    not_held = 0
    if holding is not program:
        needed = plan_memory(holding, ()).peak[target]
        if needed > _HEADROOM * free_memory(target):  # A smaller device can still run the step itself.
            holding, not_held = program, needed - plan_memory(program, ()).peak[target]
    run = partial(generate(holding).function, inputs.tensors)
    inputs.restore()
    return not_held + peak_allocation(run, target)


def peak_allocation(run: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that `run` holds on the device, beyond what was there before."""
    if device.type != "cuda":
        return peak_cpu_allocation(run)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run()
    return torch.cuda.max_memory_allocated(device) - before
