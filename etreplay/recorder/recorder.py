"""The recorder: takes a program through the phases of a recording, one step at a time."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType

from etreplay.errors import InputError
from etreplay.files import StrPath
from etreplay.recorder.folder import prepare
from etreplay.recorder.plan import Plan

_open_recorder: Recorder | None = None


def record(
    folder: StrPath,
    *,
    warmup: int = Plan.warmup,
    iters: int = Plan.iters,
    profiled: int = Plan.profiled,
    save_data: bool = False,
) -> Recorder:
    """Record the steps of a `with` block into `folder`, replacing any recording there.

        with etreplay.record("traces/model") as recorder:
            while not recorder.done:
                model(batch)
                recorder.step()

    After `warmup` steps, `iters` are timed, `profiled` run under Kineto, one rests and one is traced.
    `save_data` also keeps the contents of the traced step's integer and boolean tensors.
    """
    return Recorder(Path(folder), Plan(warmup, iters, profiled, save_data))


class Recorder:
    """Made by `record`. `done` becomes true once the files are written; later steps cost nothing."""

    def __init__(self, folder: Path, plan: Plan, first_step: int = 0) -> None:
        self.done = False
        self._folder, self._plan = folder.absolute(), plan
        self._first_step = first_step
        self._steps = 0
        self._phases: Generator[None, bool, bool] | None = None
        self._profiler_hooks = ExitStack()
        self._other_profiler = False
        self._was_interrupted = False

    def __enter__(self) -> Recorder:
        global _open_recorder
        from etreplay.torch_private.recording import watching_profilers

        prepare(self._folder)
        if _open_recorder is not None:  # A notebook cell that never left its block.
            _open_recorder._close()
        _open_recorder = self
        self.done, self._steps, self._other_profiler, self._was_interrupted = False, 0, False, False
        self._profiler_hooks.enter_context(watching_profilers(self._before_profiler, self._after_profiler))
        self._start_phases()
        return self

    def step(self) -> None:
        """Mark the end of one step and the start of the next."""
        if _open_recorder is not self:
            return
        self._steps += 1
        if self._other_profiler or self._phases is None:
            self._start_phases()
            return
        try:
            self._phases.send(True)
        except StopIteration as stop:
            self.done = stop.value
            self._phases = None
            if self.done:
                self._close()
            else:
                self._was_interrupted = True
        except BaseException:
            self._close()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is not None and self._phases is not None:
                # Save what there is. The program's own error is the one to show.
                with suppress(StopIteration, InputError, RuntimeError):
                    self._phases.send(False)
        finally:
            self._close()
        if kind is None and not self.done:
            raise InputError(self._too_few_steps_message())

    def _too_few_steps_message(self) -> str:
        start = f"nothing was recorded into {self._folder}: the block ended after {self._steps} steps"
        if self._was_interrupted:
            return (
                f"{start}, and another profiler ran during them. Turn it off, or run more steps without it."
            )
        return (
            f"{start}, and a recording takes {self._plan.describe()}. Call recorder.step() after each "
            "step until recorder.done, or lower warmup, iters and profiled."
        )

    def _start_phases(self) -> None:
        from etreplay.recorder.phases import run_phases

        if not self._other_profiler:
            self._phases = run_phases(self._folder, self._plan, self._first_step + self._steps)
            next(self._phases)

    def _drop_phases(self) -> None:
        phases, self._phases = self._phases, None
        if phases is not None:
            phases.close()

    def _close(self) -> None:
        global _open_recorder
        if _open_recorder is self:
            _open_recorder = None
        self._profiler_hooks.close()
        self._drop_phases()

    def _before_profiler(self) -> None:
        """The program's own profiler goes first, and the recording starts over once it has finished."""
        is_own_profiler = self._phases is not None and self._phases.gi_running  # type: ignore[attr-defined]
        if not is_own_profiler:
            self._drop_phases()
            self._other_profiler = self._was_interrupted = True

    def _after_profiler(self) -> None:
        self._other_profiler = False


def _stop_in_forked_child() -> None:
    """A forked child, such as a DataLoader worker, must not carry on its parent's recording."""
    global _open_recorder
    if _open_recorder is not None:
        _inherited.append(_open_recorder._phases)  # Never closed: that would finish the parent's files.
        _open_recorder._phases = None
        _open_recorder._close()


_inherited: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
