"""What every mode offers, and eager mode."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from etreplay.graph.model import COMPUTE
from etreplay.program.emit import emit
from etreplay.program.model import WAIT, Instruction, Program
from etreplay.results.model import Verification
from etreplay.results.notice import Notice
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.leaf_ops import check_leaf_ops
from etreplay.runtime.profiling import profile_instructions
from etreplay.runtime.timing import synchronize
from etreplay.torch_private.profiler import peak_cpu_allocation


@dataclass
class OpTime:
    start_us: float | None = None
    host_us: float | None = None
    device_us: float | None = None  # Its own kernels; None if it ran on the CPU.


class Runner:
    """Runs a program's step in one mode. The inputs are restored before each call of `step`."""

    def __init__(self, program: Program, inputs: Inputs) -> None:
        self.program, self.inputs = program, inputs
        self.plan: dict[str, Any] = {}
        self.warnings: list[Notice] = []
        self.stalls_us: dict[int, float] = {}  # How long the step waited for each collective, by node id.

    def step(self) -> None:
        raise NotImplementedError

    def culprit(self, error: BaseException) -> Instruction | None:
        """The instruction in `step` that raised, if that can be told."""
        return None

    def op_times(self, passes: int) -> dict[int, OpTime]:
        """By node id, from passes of their own. Empty where a mode's ops cannot be timed one by one."""
        return {}

    def verify(self, verification: Verification) -> None:
        """Add the checks of this mode."""

    def peak_bytes(self) -> int:
        """The most tensor memory alive on the target device during one step, its inputs included."""
        target = self.program.placement.target
        held = sum(storage.nbytes for storage in self.program.input_storages if storage.device == target)
        self.inputs.restore()
        if target.type != "cuda":
            return held + peak_cpu_allocation(self.step)
        torch.cuda.reset_peak_memory_stats(target)
        before = torch.cuda.memory_allocated(target)
        self.step()
        return held + torch.cuda.max_memory_allocated(target) - before


class Eager(Runner):
    def __init__(self, program: Program, inputs: Inputs) -> None:
        super().__init__(program, inputs)
        self._code = emit(program.instructions, program.inputs)

    def step(self) -> None:
        self._code.function(self.inputs.tensors)

    def culprit(self, error: BaseException) -> Instruction | None:
        return self._code.culprit(error.__traceback__)

    def op_times(self, passes: int) -> dict[int, OpTime]:
        times: dict[int, OpTime] = defaultdict(OpTime)
        for instruction, (start_us, host_us) in self._host_times(passes).items():
            if instruction.role == WAIT:
                for awaited in instruction.awaited:
                    self.stalls_us[awaited.id] = host_us / len(instruction.awaited)
                if instruction.op.kind == COMPUTE:
                    continue  # A wait that the replay put before the op is not the op's time.
            entry = times[instruction.op.id]
            entry.start_us = start_us if entry.start_us is None else entry.start_us
            entry.host_us = (entry.host_us or 0.0) + host_us
        if self.program.placement.target.type == "cuda":
            for instruction, event in profile_instructions(self.program, self.inputs).items():
                if event.device_time_total:
                    entry = times[instruction.op.id]
                    entry.device_us = (entry.device_us or 0.0) + event.device_time_total
        return dict(times)

    def _host_times(self, passes: int) -> dict[Instruction, tuple[float, float]]:
        """The median start and duration of each instruction, from the same code with a clock between calls."""
        program = self.program
        stamps: list[int] = []
        # A C-level callable: a Python function between calls would cost more than a tiny op.
        clock = map(stamps.append, iter(time.perf_counter_ns, None)).__next__
        code = emit(program.instructions, program.inputs, after_each=clock)
        rounds = []
        for _ in range(passes):
            self.inputs.restore()
            synchronize(program.placement.devices)
            stamps.clear()
            code.function(self.inputs.tensors)
            rounds.append(stamps.copy())
        times, start_us = {}, 0.0
        for index, instruction in enumerate(program.instructions):
            duration_us = median(each[index + 1] - each[index] for each in rounds) / 1e3
            times[instruction] = start_us, duration_us
            start_us += duration_us
        return times

    def verify(self, verification: Verification) -> None:
        if self.program.placement.as_recorded:
            verification.checks.append("leaf ops")
            verification.mismatches += check_leaf_ops(self.program, self.inputs)
