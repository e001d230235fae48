"""Recording inside an unmodified script: the choice of what marks its steps."""

import torch

from etreplay.recorder.plan import Session
from etreplay.recorder.steps.modules import CallLabels, ModuleSteps
from etreplay.recorder.steps.named import NamedSteps
from etreplay.recorder.steps.optimizers import Boundary, StepFinder
from etreplay.recorder.steps.script import ScriptRecorder
from etreplay.torch_private.step_hooks import after_optimizer_steps, around_outermost_modules


def install() -> None:
    """Nothing is recorded until this process makes a step, which launchers never do."""
    session = Session.from_environment()
    recorder = ScriptRecorder(session)
    if session.step_on:
        labels = CallLabels()
        around_outermost_modules(labels.around_call)
        NamedSteps(session.step_on, recorder, labels).look_out()
        return

    modules = ModuleSteps(recorder)
    leave_modules_alone = around_outermost_modules(modules.around_call)
    finder = StepFinder(session.plan.warmup, session.calls_per_step)

    def on_first_optimizer() -> None:
        session.announce("optimizer-made")
        leave_modules_alone()
        modules.give_up()

    def after_call(optimizer: torch.optim.Optimizer) -> None:
        if not recorder.listens():
            return
        boundary = finder.after_call(optimizer)
        if boundary is Boundary.STEP:
            recorder.end()
        elif boundary is not Boundary.NONE:
            recorder.start_over(finder.steps)
        if boundary in (Boundary.STEP, Boundary.FIRST):
            recorder.begin()

    after_optimizer_steps(after_call, on_first_optimizer)
