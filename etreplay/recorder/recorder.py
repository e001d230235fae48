"""`etreplay.record`: recording from Python, where the program marks its own steps."""

from __future__ import annotations

from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from etreplay.core.errors import InputError
from etreplay.core.files import StrPath
from etreplay.core.script_clock import script_clock
from etreplay.recorder.plan import USUALLY_PROFILED, Plan

if TYPE_CHECKING:
    from etreplay.recorder.stepper import Stepper


def record(
    folder: StrPath,
    *,
    warmup: int = Plan.warmup,
    iters: int = Plan.iters,
    profiled: int = USUALLY_PROFILED,
    save_data: bool = False,
    uncompiled: bool = False,
    steps: int | None = None,
    max_gb: float = Plan.max_gb,
) -> Recorder:
    """Record the steps of a `with` block into `folder`, replacing any recording there.

        with etreplay.record("traces/model") as recorder:
            while not recorder.done:
                model(batch)
                recorder.step()

    After `warmup` steps, `iters` are timed, `profiled` run under Kineto, one rests and one is traced.
    If the steps differ, more are traced. `steps` sets how many.
    `save_data` also keeps the contents of the traced step's integer and boolean tensors.
    `uncompiled` turns torch.compile off after the timed steps, so that the trace has every op.
    A step whose trace passes `max_gb`, or would fill the disk, raises InputError once it has ended.
    """
    return Recorder(
        Path(folder), Plan(warmup, iters, profiled, save_data, uncompiled, steps=steps, max_gb=max_gb)
    )


class Recorder:
    """Made by `record`. `done` becomes true once the files are written."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.done = False
        self._folder, self._plan = folder.absolute(), plan
        self._stepper: Stepper | None = None

    def __enter__(self) -> Recorder:
        from etreplay.recorder.stepper import Stepper

        self.done, self._stepper = False, Stepper(self._folder, self._plan)
        self._stepper.begin()
        return self

    def step(self) -> None:
        """Mark the end of one step and the start of the next."""
        if stepper := self._stepper:
            with script_clock:
                stepper.end()
                stepper.begin()
            self.done = stepper.saved is not None and stepper.saved.is_final

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        stepper = self._stepper
        assert stepper is not None
        try:
            if kind is not None:
                stepper.fail()
        finally:
            stepper.close()
        self.done = stepper.saved is not None
        if kind is None and not self.done:
            raise InputError(self._too_few_steps_message(stepper))

    def _too_few_steps_message(self, stepper: Stepper) -> str:
        start = f"nothing was recorded into {self._folder}: the block ended after {stepper.steps} steps"
        if stepper.was_interrupted:
            return (
                f"{start}, and another profiler ran during them. Turn it off, or run more steps without it."
            )
        return (
            f"{start}, and a recording takes {self._plan.describe()}. Call recorder.step() after each "
            "step until recorder.done, or lower warmup, iters and profiled."
        )
