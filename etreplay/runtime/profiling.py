"""A profiled pass that attributes inner ops and kernels to the instruction that caused them."""

from __future__ import annotations

from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from etreplay.program.model import Instruction, Program
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.timing import synchronize

_LABEL = "etreplay#"


def activities(program: Program) -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (program.placement.target.type == "cuda")


def profile_instructions(program: Program, inputs: Inputs) -> dict[Instruction, Any]:
    """The profiler's event for each instruction, with `cpu_children` and `device_time_total`."""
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
