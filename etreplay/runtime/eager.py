"""Eager mode: one operator call after another, as the original made them."""

from __future__ import annotations

import time
from collections import defaultdict
from statistics import median

from etreplay.program.emit import emit
from etreplay.program.model import WAIT, Instruction, Program
from etreplay.results.model import Verification
from etreplay.results.notice import Notice
from etreplay.runtime import kernel_check
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.leaf_ops import check_leaf_ops
from etreplay.runtime.plans import describe_streams
from etreplay.runtime.profiling import profile_instructions
from etreplay.runtime.runner import OpTime, Runner
from etreplay.runtime.streams import on_streams
from etreplay.runtime.timing import synchronize


class Eager(Runner):
    def __init__(self, program: Program, inputs: Inputs) -> None:
        super().__init__(program, inputs)
        self._code = emit(on_streams(program, program.instructions), program.inputs)
        self.plan = describe_streams(program)

    def step(self) -> None:
        self._code.function(self.inputs.tensors)

    def culprit(self, error: BaseException) -> Instruction | None:
        return self._code.culprit(error.__traceback__)

    def op_times(self, passes: int) -> dict[int, OpTime]:
        times: dict[int, OpTime] = defaultdict(OpTime)
        for instruction, (start_us, host_us) in self._host_times(passes).items():
            if instruction.role == WAIT and not _is_own_wait(instruction):
                continue
            entry = times[instruction.op.id]
            entry.start_us = start_us if entry.start_us is None else entry.start_us
            entry.host_us = (entry.host_us or 0.0) + host_us
        return dict(times)

    def _host_times(self, passes: int) -> dict[Instruction, tuple[float, float]]:
        """The median start and duration of each instruction, from the same code with a clock after each."""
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
        program = self.program
        if not program.placement.as_recorded:
            return
        profile = profile_instructions(program, self.inputs, self._code.instructions)
        verification.checks.append("leaf ops")
        verification.mismatches += check_leaf_ops(program, profile)
        if program.placement.target.type != "cuda":
            return
        if cause := kernel_check.why_not_comparable(program):
            message = f"--verify did not compare the GPU's kernels with the original's: {cause}."
            self.warnings.append(Notice("kernels_not_compared", message))
            return
        verification.checks += ["kernels", "streams"]
        verification.mismatches += kernel_check.check_kernels(program, profile)
        verification.mismatches += kernel_check.check_nothing_is_left(program)
        verification.mismatches += kernel_check.check_streams(program, profile)


def _is_own_wait(wait: Instruction) -> bool:
    """Those that the replay put before an op, or at the step's end, are not that op's time."""
    op = wait.op
    return op.kind == "wait" or (wait.awaited == [op] and not (op.collective and op.collective.is_async))
