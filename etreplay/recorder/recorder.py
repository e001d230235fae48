"""The recorder: takes a program through the windows of a recording, one step at a time."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import ExitStack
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
        self._windows: Generator[None, bool, bool] | None = None
        self._watch = ExitStack()
        self._other_profiler = False
        self._disturbed = False

    def __enter__(self) -> Recorder:
        global _open_recorder
        from etreplay.torch_private.recording import watching_profilers

        prepare(self._folder)
        if _open_recorder is not None:  # A notebook cell that never left its block.
            _open_recorder._close()
        _open_recorder = self
        self.done, self._steps, self._other_profiler, self._disturbed = False, 0, False, False
        self._watch.enter_context(watching_profilers(self._before_profiler, self._after_profiler))
        self._start_windows()
        return self

    def step(self) -> None:
        """Mark the end of one step and the start of the next."""
        if _open_recorder is not self:
            return
        self._steps += 1
        if self._other_profiler or self._windows is None:
            self._start_windows()
            return
        try:
            self._windows.send(True)
        except StopIteration as stop:
            self.done = stop.value
            self._windows = None
            self._disturbed |= not self.done
            if self.done:
                self._close()
        except BaseException:
            self._close()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is not None and self._windows is not None:
                self._save_interrupted(self._windows)
        finally:
            self._close()
        if kind is None and not self.done:
            raise InputError(self._shortfall())

    def _shortfall(self) -> str:
        start = f"nothing was recorded into {self._folder}: the block ended after {self._steps} steps"
        if self._disturbed:
            return (
                f"{start}, and another profiler ran during them. Turn it off, or run more steps without it."
            )
        return (
            f"{start}, and a recording takes {self._plan.describe()}. Call recorder.step() after each "
            "step until recorder.done, or lower warmup, iters and profiled."
        )

    def _start_windows(self) -> None:
        from etreplay.recorder.windows import run_windows

        if not self._other_profiler:
            self._windows = run_windows(self._folder, self._plan, self._first_step + self._steps)
            next(self._windows)

    def _save_interrupted(self, windows: Generator[None, bool, bool]) -> None:
        try:
            windows.send(False)
        except (StopIteration, InputError, RuntimeError):  # The program's own error is the one to show.
            return

    def _drop_windows(self) -> None:
        windows, self._windows = self._windows, None
        if windows is not None:
            windows.close()

    def _close(self) -> None:
        global _open_recorder
        if _open_recorder is self:
            _open_recorder = None
        self._watch.close()
        self._drop_windows()

    def _is_advancing(self) -> bool:
        return self._windows is not None and self._windows.gi_running  # type: ignore[attr-defined]

    def _before_profiler(self) -> None:
        """The program's own profiler goes first, and the recording starts over once it has finished."""
        if not self._is_advancing():
            self._drop_windows()
            self._other_profiler = self._disturbed = True

    def _after_profiler(self) -> None:
        self._other_profiler = False


def _leave_to_parent() -> None:
    """A forked child, such as a DataLoader worker, must not carry on its parent's recording."""
    global _open_recorder
    if _open_recorder is not None:
        _inherited.append(_open_recorder._windows)  # Never closed: that would finish the parent's files.
        _open_recorder._windows = None
        _open_recorder._close()


_inherited: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
