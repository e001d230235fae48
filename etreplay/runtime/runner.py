"""Running a program's step in one mode."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property

import torch

from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.memory.peak import peak_beyond_inputs
from etreplay.memory.plan import counted_inputs
from etreplay.program.codegen import generate
from etreplay.program.holds import Holds
from etreplay.program.instructions import ISSUE
from etreplay.program.model import Program
from etreplay.program.passes import FOR_INDUCTOR, MODES, run_passes
from etreplay.program.passes.simplify import bind_all_results
from etreplay.results.model import Plan, Verification
from etreplay.runtime.capture import Capturer, synchronising_ops
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.values import check_values, with_final_results

_RECOMPILED = Notice(
    "recompiled",
    "torch.compile compiled again after the set-up, so a step's time may include compiling. "
    "TORCH_LOGS=recompiles shows why.",
)


def check_mode(options: Options) -> None:
    """Refuse a mode that cannot run here, before any long work."""
    mode = options.mode
    if options.captures and options.device == "cpu":
        raise InputError(f"--mode {mode} runs on a GPU. Drop --device cpu, or use --mode eager or pt2.")
    if options.captures and not (options.dry_run or torch.cuda.is_available()):
        raise InputError(
            f"--mode {mode} needs a GPU, and torch finds none. "
            "Add --dry-run to see the capture plan, or use --mode eager or pt2."
        )
    if options.compiles and not options.dry_run:
        _check_compiler(on_cpu=options.device == "cpu" or not torch.cuda.is_available())


def make_runner(program: Program, inputs: Inputs, options: Options) -> Runner:
    if options.captures and not program.on_gpu:
        raise InputError(
            f"{program.path} was recorded on the CPU, and --mode {options.mode} runs on a GPU. "
            "Add --device cuda."
        )
    if options.compiles:
        _check_compiler(on_cpu=not program.on_gpu)
    return (Runner if options.mode == "eager" else BlockRunner)(program, inputs, options)


def left_eager(plan: Plan) -> list[str]:
    """Which of "compiled" and "captured" the mode wanted, and no op could be."""
    return [what for what, key in (("compiled", "regions"), ("captured", "graphs")) if plan.get(key) == 0]


def dry_plan(program: Program, mode: str) -> Plan:
    """A real run may find more breaks: ops that Inductor rejects, or that turn out to wait for the GPU."""
    return run_passes(program, [each for each in MODES[mode] if each not in FOR_INDUCTOR]).plan


class Runner:
    """Eager mode: one call after another, as the original made them. Restore the inputs before each step."""

    def __init__(self, lowered: Program, inputs: Inputs, options: Options) -> None:
        self.lowered, self.inputs, self._options = lowered, inputs, options
        self.warnings: list[Notice] = []
        self.program = self._prepare()  # What runs: `lowered` after the mode's passes.
        self.plan = self.program.plan
        self._code = self.program.code

    def _prepare(self) -> Program:
        return run_passes(self.lowered, MODES["eager"])

    @cached_property
    def eager(self) -> Program:
        """The same calls as the original made, whatever the mode."""
        return self.program if self._options.mode == "eager" else run_passes(self.lowered, MODES["eager"])

    def with_holds(self, holds: Holds) -> Program:
        """Like `program`, for the whole step."""
        return run_passes(replace(self.lowered, holds=holds), MODES["eager"])

    def step(self) -> None:
        self._code.function(self.inputs.tensors)

    def peak_bytes(self) -> int:
        """The most tensor memory alive on the target device during one step, its inputs included."""
        return sum(storage.nbytes for storage in counted_inputs(self.lowered)) + self._peak_beyond_inputs()

    def _peak_beyond_inputs(self) -> int:
        self.inputs.restore()
        return peak_beyond_inputs(self.program, self.inputs.tensors)

    def close(self) -> None:
        """Release its CUDA graphs, which must not outlive the process groups. It cannot step afterwards."""


class BlockRunner(Runner):
    """The modes whose passes form blocks. It compiles each region, and captures each graph."""

    def _prepare(self) -> Program:
        options, program = self._options, bind_all_results(self.lowered)
        self._compiler = self._capturer = None
        if options.captures:
            self._capturer = Capturer(self.lowered, self.inputs)
            synchronising = synchronising_ops(program, self.inputs, self._capturer.gpu)
            program = replace(program, not_captured=synchronising)
        if options.compiles:
            from etreplay.runtime.compiler import Compiler  # It takes seconds.

            self._compiler = Compiler(self.inputs)
        self._flat = with_final_results(program) if options.verify else program
        try:
            program = self._link(self._flat)
        except BaseException:
            self.close()
            raise
        self._captured_bytes = self._capturer.peak_bytes if self._capturer else None
        return program

    def with_holds(self, holds: Holds) -> Program:
        """It reuses the regions that are the same, and has graphs of its own."""
        waits = sorted({*self._flat.host_waits, *(hold.after + 1 for hold in holds.items if hold.blocks)})
        return self._link(
            replace(self._flat, holds=holds, host_waits=waits, not_compiled=self.program.not_compiled)
        )

    def _link(self, program: Program) -> Program:
        """Run the mode's passes, and give each block the function that runs it."""
        passes = MODES[self._options.mode]
        program = self._compiler.compile(program, passes) if self._compiler else run_passes(program, passes)
        return self._capturer.capture(program) if self._capturer else program

    def step(self) -> None:
        before = self._compiler and self._compiler.compilations()
        self._code.function(self.inputs.tensors)
        if self._compiler and self._compiler.compilations() != before and _RECOMPILED not in self.warnings:
            self.warnings.append(_RECOMPILED)

    def _peak_beyond_inputs(self) -> int:
        return super()._peak_beyond_inputs() if self._captured_bytes is None else self._captured_bytes

    def verify(self, verification: Verification) -> None:
        """Compare this mode's values with eager mode's."""
        code, instructions = self._code, self._flat.instructions
        draws = {each.op.id: "it draws random numbers" for each in instructions if each.draws_random_numbers}
        # Capturing runs the collectives, so every rank must do it as often as the others.
        with_other_ranks = self._capturer and any(each.role == ISSUE for each in instructions)
        if self._compiler and (draws or with_other_ranks):
            # Inductor has a generator of its own. With these ops outside, all runs draw the same numbers.
            eager = {**self.program.not_compiled, **draws}
            self.close()
            code = generate(self._link(replace(self._flat, not_compiled=eager)))
        compared, mismatches = check_values(self._flat, self.inputs, code.function, self.close)
        verification.mismatches += mismatches
        if compared:
            verification.checks.append("values")
        self.plan = self.plan | Plan(values_compared=compared)

    def close(self) -> None:
        if self._capturer:
            self._capturer.close()


def _check_compiler(on_cpu: bool) -> None:
    from etreplay.torch_private import inductor  # It takes seconds.

    if inductor.is_switched_off() or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        raise InputError(
            "torch.compile is switched off here. Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE, "
            "or use --mode eager."
        )
    if on_cpu and not inductor.has_cpp_compiler():
        raise InputError(
            f"--mode pt2 needs a C++ compiler, and '{os.environ.get('CXX', 'g++')}' does not run. "
            "Install g++ or clang++ and name it in CXX, or use --mode eager."
        )
