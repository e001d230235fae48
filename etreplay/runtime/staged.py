"""The modes that prepare the step first: by compiling it, by capturing it, or both."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from etreplay.options import Options
from etreplay.program.blocks import BLOCK
from etreplay.program.captures import cut_graphs, lift, uncapturable
from etreplay.program.emit import Code, emit
from etreplay.program.model import ISSUE, Instruction, Program
from etreplay.program.regions import cut_regions
from etreplay.program.work import Work, draws_random_numbers, with_frees
from etreplay.results.model import Verification
from etreplay.results.notice import Notice
from etreplay.runtime import plans
from etreplay.runtime.capture import Capturer
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.runner import Runner
from etreplay.runtime.traceable import not_compilable
from etreplay.runtime.values import check_values, final_results

_RECOMPILED = Notice(
    "recompiled",
    "torch.compile compiled again after the set-up, so a step's time may include compiling. "
    "TORCH_LOGS=recompiles shows why.",
)


def compiles(mode: str) -> bool:
    return mode.startswith("pt2")


def captures(mode: str) -> bool:
    return mode.endswith("cuda-graph")


def static_plan(program: Program, mode: str) -> plans.Plan:
    """A real run may find more breaks: ops that Inductor rejects, or that turn out to wait for the GPU."""
    work, parts = Work(program), []
    outside = uncapturable(work) if captures(mode) else {}
    lifted = lift(work, outside)
    if compiles(mode):
        cut = cut_regions(work, lifted.steps, not_compilable(work) | outside, captures(mode))
        parts.append(plans.describe_regions(program, cut))
    if captures(mode):
        moved = plans.count_ops(lifted.before + lifted.after)
        parts.append(plans.describe_graphs(program, cut_graphs(lifted.steps, outside), moved))
    return plans.merged(*parts, plans.describe_streams(program, compiles(mode)))


class Staged(Runner):
    def __init__(self, program: Program, inputs: Inputs, options: Options) -> None:
        super().__init__(program, inputs)
        self._work = work = Work(program)
        self._kept = final_results(work) if options.verify else {}
        self._capturer = Capturer(work, inputs) if captures(options.mode) else None
        self._outside = self._capturer.synchronising() | uncapturable(work) if self._capturer else {}
        self._compiler: Any = None
        self._graphs_compiled: Callable[[], int] = int
        if compiles(options.mode):
            from etreplay.runtime.compiler import Compiler
            from etreplay.torch_private.inductor import graphs_compiled

            self._compiler, self._graphs_compiled = Compiler(work, inputs), graphs_compiled
        try:
            self._code, self.plan = self._prepare({})
        except BaseException:
            self.close()
            raise
        for key, what in (("regions", "compiled"), ("graphs", "captured")):
            if self.plan.get(key) == 0:
                message = f"No op could be {what}, so the step ran eagerly. The breaks say why."
                self.warnings.append(Notice(f"nothing_{what}", message))

    def _prepare(self, eager: dict[Instruction, str]) -> tuple[Code, plans.Plan]:
        work, program, kept = self._work, self.program, list(self._kept)
        lifted = lift(work, self._outside)
        steps, parts = lifted.steps, []
        if self._compiler:
            steps, cut = self._compiler.compile(steps, self._outside | eager, kept, bool(self._capturer))
            parts.append(plans.describe_regions(program, cut))
            parts.append(plans.describe_compiling(self._compiler.seconds, self._compiler.cached))
        if self._capturer:
            cut = cut_graphs(steps, self._outside)
            steps = self._capturer.capture(cut, kept)
            parts.append(plans.describe_graphs(program, cut, plans.count_ops(lifted.before + lifted.after)))
        code = emit(with_frees(work.with_views(steps), (*program.inputs, *kept)), program.inputs, kept)
        return code, plans.merged(*parts, plans.describe_streams(program, bool(self._compiler)))

    def step(self) -> None:
        before = self._graphs_compiled()
        self._code.function(self.inputs.tensors)
        if self._graphs_compiled() != before and _RECOMPILED not in self.warnings:
            self.warnings.append(_RECOMPILED)

    def culprit(self, error: BaseException) -> Instruction | None:
        instruction = self._code.culprit(error.__traceback__)
        return instruction if instruction and instruction.role != BLOCK else None

    def close(self) -> None:
        if self._capturer:
            self._capturer.close()

    def peak_bytes(self) -> int:
        return self.input_bytes() + self._capturer.peak_bytes if self._capturer else super().peak_bytes()

    def verify(self, verification: Verification) -> None:
        code = self._code
        draws = [step for step in self._work.steps if draws_random_numbers(step)]
        # Capturing runs the collectives, so every rank must do it as often as the others.
        in_step = self._capturer and any(step.role == ISSUE for step in self._work.steps)
        if self._compiler and (draws or in_step):
            # Inductor has a generator of its own. With these ops outside, all runs draw the same numbers.
            code, _ = self._prepare(dict.fromkeys(draws, "it draws random numbers"))
        compared, mismatches = check_values(self._work, self.inputs, code.function, self._kept)
        verification.mismatches += mismatches
        verification.checks += ["values"] * bool(compared)
        self.plan["values_compared"] = compared
