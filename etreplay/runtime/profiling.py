"""A profiled pass that attributes inner ops and kernels to the instruction that caused them."""

from __future__ import annotations

from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from etreplay.program.model import Instruction, Program
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.timing import synchronize
from etreplay.torch_private.profiler import is_profiling

_LABEL = "etreplay#"


def activities(program: Program) -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (program.placement.target.type == "cuda")


def profile_instructions(program: Program, inputs: Inputs) -> dict[Instruction, Any]:
    """The profiler's event for each instruction, with its `cpu_children` and `kernels`."""
    inputs.restore()
    interpreter = Interpreter(program.inputs, inputs.tensors)
    with profile(activities=activities(program), acc_events=True) as profiler:
        for index, instruction in enumerate(program.instructions):
            with record_function(f"{_LABEL}{index}"):
                interpreter.run(instruction)
        synchronize(program.placement.devices)
    return {
        program.instructions[int(event.name.removeprefix(_LABEL))]: event
        for event in profiler.events() or ()
        if event.name.startswith(_LABEL) and event.device_type == torch.autograd.DeviceType.CPU
    }


def kernel_times(program: Program, inputs: Inputs) -> dict[int, float]:
    """Microseconds in each op's own kernels, by node id. All run on one stream here, so none overlap."""
    times: dict[int, float] = {}
    if is_profiling():
        return times
    for instruction, event in profile_instructions(program, inputs).items():
        if device_us := _kernel_us(event):
            times[instruction.op.id] = times.get(instruction.op.id, 0.0) + device_us
    return times


def _kernel_us(event: Any) -> float:
    """A label also shows on the GPU, as a span over its kernels, which is no work of its own."""
    own = sum(kernel.duration for kernel in event.kernels if kernel.name != event.name)
    return own + sum(map(_kernel_us, event.cpu_children))
