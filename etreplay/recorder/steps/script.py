"""The recording of one process of an unmodified script. Whatever goes wrong here, the script carries on."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from etreplay.core.errors import InputError
from etreplay.recorder.observe import captures
from etreplay.recorder.observe.preparation import watching_preparation
from etreplay.recorder.plan import Session, Status
from etreplay.recorder.process import is_distributed, rank_and_world_size
from etreplay.recorder.stepper import Stepper
from etreplay.torch_private.graphs import Context
from etreplay.torch_private.recording import default_store

_CALLS_TO_TAKE_OVER = 3
_POLL_SECONDS, _LONGEST_WAIT_SECONDS = 0.02, 600.0


class ScriptRecorder:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._pid: int | None = None
        self._has_launched = False
        self._watching = ExitStack()  # From the script's start, until the recording is over.
        self._reset()

    def _reset(self) -> None:
        self.status = Status()
        self._stepper: Stepper | None = None
        self._stopper = Stopper() if self.session.plan.stops else None
        self._thread = FollowedThread()
        self._is_over = False
        self._watching.close()
        self._watching.enter_context(watching_preparation())

    def listens(self) -> bool:
        """Whether the caller's steps count."""
        if self._pid != os.getpid():  # A forked worker starts afresh.
            self._pid = os.getpid()
            self._reset()
            if torch.utils.data.get_worker_info() is not None:
                self._is_over, self._stopper = True, None
            atexit.register(self._at_exit)
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)  # Its forks skip `atexit`.
        is_needed = not self._is_over or self._stopper is not None
        return is_needed and not captures.any_is_open() and self._thread.claim()

    def at_launches(self, around: Callable[[], Context]) -> bool:
        """If the caller is capturing a graph, what it does now happens at each launch, and marks steps there.

        Any steps before the first such launch were the capture's warm-up.
        """

        def launching() -> Context:
            if not self._has_launched:
                self._has_launched = True
                if self.listens() and not self.status.done:
                    self.start_over(steps_made=0)
            return around()

        return captures.around_its_launches(launching)

    def begin(self) -> None:
        self._thread.claim()
        self._stop_if_due(may_wait=True)
        with self._guarded() as stepper:
            if stepper:
                stepper.begin()

    def end(self) -> None:
        with self._guarded() as stepper:
            if stepper:
                stepper.end()
                self._is_over = stepper.saved is not None and not stepper.is_open
                if stepper.saved and stepper.saved != self.status.saved:
                    self._watching.close()
                    self._report()
        if self._stopper:
            self._stopper.end_step(is_ready=self._is_over)
        self._stop_if_due(may_wait=False)
        if not (self._stepper and self._stepper.is_profiling):
            self._thread.release()

    def fail(self) -> None:
        """The step raised an error."""
        with self._guarded() as stepper:
            if stepper:
                stepper.fail()

    def start_over(self, steps_made: int) -> None:
        with self._guarded() as stepper:
            if stepper:
                stepper.start_over()
                stepper.steps = steps_made
                self._report()

    def forget(self) -> None:
        """What has been taken for steps were none. Even a finished recording is made again."""
        if self._pid == os.getpid() and self._thread.is_free_or_this():
            with suppress(Exception):
                if self._stepper:
                    self._stepper.close()
                self.session.withdraw()
            self._reset()

    @contextmanager
    def _guarded(self) -> Iterator[Stepper | None]:
        try:
            if self._stepper is None and not self._is_over:
                self._stepper = Stepper(Path(self.session.folder), self.session.plan, early_trace=True)
                self._report()
        except Exception as error:
            self.give_up(error)
        try:
            yield None if self._is_over else self._stepper
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self._is_over = True
        self.status.problem = str(error) if isinstance(error, InputError) else repr(error)
        with suppress(Exception):
            if self._stepper:
                self._stepper.close()
        with suppress(InputError):
            self._report()

    def _report(self) -> None:
        status, stepper = self.status, self._stepper
        if not status.exited:  # By then the script may have left its process group.
            status.rank, status.world_size = rank_and_world_size()
        status.on_other_threads = self._thread.ignored
        if stepper:
            status.steps, status.saved, status.interrupted = (
                stepper.steps,
                stepper.saved,
                stepper.was_interrupted,
            )
        self.session.report(status)

    def _stop_if_due(self, may_wait: bool) -> None:
        if self._stopper and self._is_over and self.status.done and self._stopper.all_are_ready(may_wait):
            self.status.stopping = True
            self._report()
            self._stopper.stop()

    def _at_exit(self) -> None:
        if self._is_over or self._stepper is None or self._pid != os.getpid():
            return
        if self.status.done:
            self._is_over = True
            with suppress(Exception):
                self._stepper.close()
            return
        self.status.exited = True
        with self._guarded() as stepper:
            assert stepper is not None
            if getattr(sys, "last_value", None) is not None:  # Set by an exception that nothing caught.
                stepper.fail()
            elif not self._is_outdone():
                stepper.finish_early()
            stepper.close()
            self._report()
        self._is_over = True

    def _is_outdone(self) -> bool:
        """Whether another process of this rank has the recording that the user means."""
        is_training = bool(self.status.modules) and self.session.has_happened("optimizer-made")
        return is_training or any(
            each.done for each in self.session.statuses() if each.rank == self.status.rank
        )


class FollowedThread:
    """The first to make a step, or one that works while that rests, as after a server's warm-up."""

    def __init__(self) -> None:
        self.ignored = 0  # Calls on other threads.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_released = False
        self._rival: threading.Thread | None = None
        self._rivals_calls = 0

    def claim(self) -> bool:
        """Whether the caller is followed. If so, it stays so until it calls `release`."""
        caller = threading.current_thread()
        with self._lock:
            if self._thread not in (None, caller):
                self._rivals_calls = self._rivals_calls + 1 if caller is self._rival else 1
                self._rival = caller
                if not self._is_released or self._rivals_calls < _CALLS_TO_TAKE_OVER:
                    self.ignored += 1
                    return False
            self._thread, self._is_released = caller, False
            return True

    def release(self) -> None:
        with self._lock:
            self._is_released, self._rival = True, None

    def is_free_or_this(self) -> bool:
        return self._thread is threading.current_thread() or self._thread is None or self._is_released


class Stopper:
    """All ranks stop after the same step, or those that went on would fail in a collective.

    They agree through the job's store. A barrier would hang a rank that needs one step more than the others.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._ready_at = 0  # The step after which this rank first was; 0 until then.
        self._is_stopping = False

    def end_step(self, is_ready: bool) -> None:
        self._steps += 1
        self._ready_at = self._ready_at or (self._steps if is_ready else 0)
        if is_distributed():
            with suppress(RuntimeError):  # The rank that held the store has left.
                default_store().set(_key(dist.get_rank()), f"{self._steps} {self._ready_at}")

    def all_are_ready(self, may_wait: bool) -> bool:
        """Wait only when a step begins: another rank may need what this one sends between its steps."""
        if not is_distributed() or dist.get_world_size() == 1:
            return True
        try:
            return may_wait and all(map(self._is_ready, range(dist.get_world_size())))
        except RuntimeError:
            return True

    def _is_ready(self, rank: int) -> bool:
        store, deadline = default_store(), time.monotonic() + _LONGEST_WAIT_SECONDS
        while store.check([_key(rank)]) and time.monotonic() < deadline:  # A rank without one makes no steps.
            steps, ready_at = map(int, store.get(_key(rank)).split())
            if steps >= self._steps:
                return 0 < ready_at <= self._steps  # Its host may be steps ahead, with collectives launched.
            time.sleep(_POLL_SECONDS)
        return True

    def stop(self) -> None:
        """As `sys.exit` does, so that the script's own clean-up runs."""
        if self._is_stopping:  # The script caught that, and went on.
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(0)
        self._is_stopping = True
        atexit.register(_leave_process_group)
        sys.exit(0)


def _key(rank: int) -> str:
    return f"etreplay/stop/{rank}"


def _leave_process_group() -> None:
    """The script would have, and without it gloo can abort the process."""
    if is_distributed():
        dist.destroy_process_group()
