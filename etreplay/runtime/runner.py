"""What every mode offers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from etreplay.program.model import Instruction, Program
from etreplay.results.model import Verification
from etreplay.results.notice import Notice
from etreplay.runtime.inputs import Inputs
from etreplay.torch_private.profiler import peak_cpu_allocation


@dataclass
class OpTime:
    """On the host's clock."""

    start_us: float | None = None
    host_us: float | None = None


class Runner:
    """Runs a program's step in one mode. The inputs are restored before each call of `step`."""

    def __init__(self, program: Program, inputs: Inputs) -> None:
        self.program, self.inputs = program, inputs
        self.plan: dict[str, Any] = {}
        self.warnings: list[Notice] = []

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

    def close(self) -> None:
        """Release what must not outlive the process groups."""

    def input_bytes(self) -> int:
        target = self.program.placement.target
        return sum(storage.nbytes for storage in self.program.input_storages if storage.device == target)

    def peak_bytes(self) -> int:
        """The most tensor memory alive on the target device during one step, its inputs included."""
        target, held = self.program.placement.target, self.input_bytes()
        self.inputs.restore()
        if target.type != "cuda":
            return held + peak_cpu_allocation(self.step)
        torch.cuda.reset_peak_memory_stats(target)
        before = torch.cuda.memory_allocated(target)
        self.step()
        return held + torch.cuda.max_memory_allocated(target) - before
