"""The one kind of child process, for repeats, ranks, `ab` and `ops`. This side of it needs no torch.

Parent and worker exchange pickled objects over a socket. An EtreplayError among them is raised again.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import psutil

from etreplay.core.errors import EtreplayError, InputError, ReplayError, WorkerDiedError
from etreplay.core.files import StrPath
from etreplay.core.host import describe_exit
from etreplay.core.options import Options
from etreplay.jobs.serve import STOP, serve
from etreplay.results.model import Result

# -c puts the working folder on the path, where a file that came with a trace could shadow a module.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
)
_BORROWED = ("orjson", "psutil", "tqdm")  # What a replay needs and torch does not bring along.
_STDERR = 2
POLL_SECONDS = 0.2
REPLAY_TASK = "etreplay.jobs.replay:serve_replay"

AnyWorker = TypeVar("AnyWorker", bound="Worker")


class Worker:
    """Runs `task(parent, *arguments)` at once, and sends its return value last. Use it in a `with` block."""

    def __init__(
        self,
        task: str,
        arguments: tuple,
        python: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        nested: bool = False,
        fork: bool = False,
    ) -> None:
        """`task` is "module:function", and its first argument names the trace. `env` adds variables.

        A worker's own workers are `nested`, and end with it. They may `fork`, which saves them its imports.
        """
        self._path, self._python, self._nested = arguments[0], os.fspath(python or sys.executable), nested
        self.while_waiting: Callable[[], None] = lambda: None  # It may raise, to give up on the worker.
        self.channel, theirs = Pipe()
        with theirs:
            if fork:
                self._process = _fork(self.channel, theirs, env or {})
            else:
                self._process = _spawn(self._python, theirs, env or {}, nested)
        self.pid = self._process.pid
        self.send((task, arguments))

    def __enter__(self: AnyWorker) -> AnyWorker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def send(self, message: Any) -> None:
        self._busy = True
        with suppress(OSError):  # `receive` reports a worker that is gone.
            self.channel.send(message)

    def receive(self, doing: str) -> Any:
        """The next message. After an error the worker is stopped. `doing` is for the message if it died."""
        if self.channel.closed:
            raise ReplayError(f"{self._path}: the worker has stopped. Start another.")
        try:
            while not self.channel.poll(POLL_SECONDS) and self.exit_status() is None:
                self.while_waiting()
            message = self._read(doing)
        except BaseException:
            self.stop()
            raise
        self._busy = False
        return message

    def _read(self, doing: str) -> Any:
        with suppress(EOFError, OSError):
            if self.channel.poll():
                message = self.channel.recv()
                if isinstance(message, EtreplayError):
                    raise message
                return message
        self.stop()
        raise WorkerDiedError(
            f"{self._path}: the worker ({self._python}) {describe_exit(self.exit_status() or 0)} "
            f"while {doing}. See what it printed above, or check the ops with --dry-run."
        )

    def exit_status(self, wait_s: float | None = 0) -> int | None:
        """The worker's exit status: None while it runs, and negative for a signal."""
        try:
            return int(self._process.wait(wait_s) or 0)
        except psutil.TimeoutExpired:
            return None

    def stop(self, grace_s: float = 10.0) -> None:
        """Returns once the worker and all that it started are gone."""
        if self.channel.closed:
            return
        try:
            if not self._busy:
                self.send(STOP)
                self.exit_status(grace_s)
            self.channel.close()  # A worker takes this for its parent's death, and ends its own children.
            self.exit_status(grace_s / 4)
        finally:
            self.channel.close()
            self.kill()
            self.exit_status(None)

    def kill(self) -> None:
        """Safe to call from another thread, where a call that is under way then fails."""
        with suppress(ProcessLookupError, PermissionError, psutil.Error):
            if self._nested:
                self._process.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL)


class Steps(NamedTuple):
    """A request to a replay's worker. None in its place asks for the result."""

    number: int
    kind: Literal["warm-up", "turn", "timed", "whole"]


class ReplayWorker(Worker):
    """Replays a whole job. Call `prepare`, then `warm_up`, `turn` and `time` as wanted, then `result`."""

    def __init__(
        self,
        path: StrPath,
        kineto: StrPath | None,
        options: Options,
        python: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        whole_step: bool = False,
    ) -> None:
        """Set `whole_step` if `turn` or `result` will ask for whole steps, which are prepared first."""
        # Paths go as text, since other Python releases pickle them differently.
        super().__init__(
            REPLAY_TASK, (os.fspath(path), kineto and os.fspath(kineto), options, whole_step), python, env
        )

    def prepare(self) -> int:
        """Wait until it can run steps. Returns the estimated peak tensor bytes, summed over the ranks."""
        return self.receive("preparing the replay")

    def warm_up(self, count: int) -> None:
        self.send(Steps(count, "warm-up"))
        self.receive("timing steps")

    def turn(self) -> list[float]:
        self.send(Steps(0, "turn"))
        return self.receive("timing steps")

    def time(self, count: int) -> list[float]:
        """The ops alone. Milliseconds for each of `count` steps, as the slowest rank saw them."""
        self.send(Steps(count, "timed"))
        return self.receive("timing steps")

    def result(self, whole_steps: int = 0) -> Result:
        """The result for all the steps so far and `whole_steps` more, as one repeat. It ends the replay."""
        if whole_steps:
            self.send(Steps(whole_steps, "whole"))
            self.receive("timing steps")
        self.send(None)
        return self.receive("measuring ops")


def _spawn(python: str, channel: Connection, env: Mapping[str, str], nested: bool) -> psutil.Process:
    here = Path(__file__).resolve()
    is_same = python == sys.executable and "PYTHONPATH" not in env
    origins = {name: found.origin for name in _BORROWED if (found := find_spec(name))}
    setup = {
        "channel": channel.fileno(),
        "home": str(here.parents[2]),
        "path": [os.path.abspath(entry) for entry in sys.path] if is_same else None,
        "borrowed": {name: str(Path(origin).parents[1]) for name, origin in origins.items() if origin},
    }
    try:
        return psutil.Popen(
            [python, "-c", _BOOT, str(here.with_name("boot.py"))],
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # What a plugin prints must not mix with a report.
            env={**os.environ, **env, "ETREPLAY_WORKER": json.dumps(setup)},
            pass_fds=[channel.fileno()],
            start_new_session=not nested,  # Ctrl-C reaches only the top parent, which ends the whole group.
        )
    except OSError as error:
        raise InputError(f"cannot run {python}: {error.strerror}. Name a Python executable.") from error


def _fork(ours: Connection, theirs: Connection, env: Mapping[str, str]) -> psutil.Process:
    if pid := os.fork():
        return psutil.Process(pid)
    try:
        ours.close()
        os.environ.update(env)
        serve(theirs.fileno())
    finally:
        os._exit(0)  # The rest of the stack is the parent's.
