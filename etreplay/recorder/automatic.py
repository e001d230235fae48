"""Recording inside an unmodified script. Whatever goes wrong here, the script carries on."""

import atexit
import dataclasses
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch

from etreplay.errors import InputError
from etreplay.recorder.plan import Session, Status
from etreplay.recorder.recorder import Recorder
from etreplay.recorder.steps import Boundary, StepFinder
from etreplay.torch_private.recording import after_optimizer_steps


def install() -> None:
    """Nothing is recorded in a process until it steps an optimizer, which launchers never do."""
    session = Session.from_environment()
    followers: dict[int, _Follower] = {}  # By process id, so that a forked worker starts afresh.

    def after_call(optimizer: torch.optim.Optimizer) -> None:
        if os.getpid() not in followers:
            followers[os.getpid()] = _Follower(session)
        followers[os.getpid()].after_call(optimizer)

    after_optimizer_steps(after_call)


class _Follower:
    def __init__(self, session: Session) -> None:
        self._session, self._status = session, Status()
        self._finder = StepFinder(session.plan.warmup, session.calls_per_step)
        self._recorder: Recorder | None = None
        self._pid, self._thread = os.getpid(), threading.get_ident()  # A profiler belongs to one thread.
        self._finished = torch.utils.data.get_worker_info() is not None
        atexit.register(self._at_exit)

    def after_call(self, optimizer: torch.optim.Optimizer) -> None:
        if self._finished or threading.get_ident() != self._thread:
            return
        try:
            self._follow(self._finder.after_call(optimizer))
        except Exception as error:
            self._finished = True
            self._status.problem = str(error) if isinstance(error, InputError) else repr(error)
            with suppress(Exception):
                self._stop()
            with suppress(InputError):
                self._session.report(self._status)

    def _follow(self, boundary: Boundary) -> None:
        if boundary is Boundary.NONE:
            return
        self._status.steps = self._finder.steps
        if boundary is Boundary.WARMING:
            self._stop()
        if self._recorder is not None:
            # Reporting each step would put a file write into the timed ones.
            self._recorder.step()
            self._finished = self._status.done = self._recorder.done
            if self._finished:
                self._report()
            return
        self._report()
        if boundary is Boundary.STEP:
            plan = dataclasses.replace(self._session.plan, warmup=0)
            self._recorder = Recorder(Path(self._session.folder), plan, self._finder.steps).__enter__()

    def _report(self) -> None:
        from etreplay.recorder.environment import rank_and_world_size

        self._status.rank, self._status.world_size = rank_and_world_size()
        self._session.report(self._status)

    def _stop(self, error: BaseException | None = None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            with suppress(InputError):  # Too few steps, which the command explains in its own terms.
                recorder.__exit__(type(error) if error else None, error, None)

    def _at_exit(self) -> None:
        if self._finished or os.getpid() != self._pid:
            return
        self._status.exited = True
        with suppress(Exception):
            self._stop(getattr(sys, "last_value", None))  # Set by an exception that nothing caught.
            self._session.report(self._status)
