"""A job replayed in a fresh process, which starts one more for each rank if there are several.

This side needs no torch.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from etreplay.errors import InputError, ReplayError
from etreplay.files import StrPath
from etreplay.host import describe_exit
from etreplay.jobs import protocol
from etreplay.options import Options
from etreplay.results.file import from_dict
from etreplay.results.model import Result

# -c puts the working folder on the path, where a file that came with a trace could shadow a module.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
)
_SPARES = ("orjson", "psutil", "tqdm")  # What a replay needs and torch does not bring along.
_STDERR = 2
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 10.0


class Worker:
    """Use it in a `with` block: `prepare`, then `warm_up` and `time` as often as wanted, then `result`.

    It starts at once, and does nothing between calls. After an error it is stopped.
    """

    def __init__(
        self,
        path: StrPath,
        kineto: StrPath | None,
        options: Options,
        python: StrPath | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`env` adds to this process's environment."""
        self._path, self._python = path, os.fspath(python or sys.executable)
        self._busy = False
        self.while_waiting: Callable[[], None] = lambda: None  # It may raise, to give up on the worker.
        self._channel, theirs = Pipe()
        with theirs:
            self._process = _start(self._python, theirs.fileno(), env or {})
        job = {"path": os.fspath(path), "kineto": kineto and os.fspath(kineto), "options": asdict(options)}
        with suppress(OSError):  # The first request reports a worker that is gone already.
            protocol.send(self._channel, {"command": "start", **job})

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._process.pid

    def prepare(self) -> int:
        """Load, rehearse and compile. Returns the estimated peak tensor bytes, summed over the ranks."""
        return self._ask("prepare")

    def warm_up(self, count: int) -> None:
        self._ask("time", count=count, keep=False)

    def time(self, count: int) -> list[float]:
        """Milliseconds for each of `count` steps, as the slowest rank saw them."""
        return self._ask("time", count=count, keep=True)

    def result(self) -> Result:
        """The result for all the steps that `time` has run, as one repeat."""
        return from_dict(self._ask("result"), source="a worker's result")

    def stop(self) -> None:
        """Returns once the worker and all that it started are gone."""
        if self._channel.closed:
            return
        try:
            if not self._busy:
                with suppress(OSError, subprocess.TimeoutExpired):
                    protocol.send(self._channel, {"command": "stop"})
                    self._process.wait(_EXIT_SECONDS)
            self._channel.close()  # A worker takes this for its parent's death, and ends its own children.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS / 4)
        finally:
            self._channel.close()
            self.kill()
            self._process.wait()

    def kill(self) -> None:
        """Safe to call from another thread, where a call that is under way then fails."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _ask(self, command: str, **arguments: Any) -> Any:
        if self._channel.closed:
            raise ReplayError(f"{self._path}: the worker has stopped. Start another.")
        self._busy = True
        try:
            value = protocol.value_of(self._reply({"command": command, **arguments}))
        except BaseException:
            self.stop()
            raise
        self._busy = False
        return value

    def _reply(self, request: dict[str, Any]) -> dict[str, Any]:
        with suppress(OSError):  # It may have left its last words all the same.
            protocol.send(self._channel, request)
        with suppress(EOFError, OSError):
            while not self._channel.poll(_POLL_SECONDS) and self._process.poll() is None:
                self.while_waiting()
            if self._channel.poll():
                return protocol.receive(self._channel)
        self.stop()
        doing = {"prepare": "preparing the replay", "time": "timing steps"}.get(
            request["command"], "measuring ops"
        )
        raise ReplayError(
            f"{self._path}: the worker ({self._python}) {describe_exit(self._process.returncode)} "
            f"while {doing}. See what it printed above, or check the ops with --dry-run."
        )


def _start(python: str, channel: int, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    here = Path(__file__).resolve()
    same = python == sys.executable and "PYTHONPATH" not in env
    setup = {
        "channel": channel,
        "home": str(here.parents[2]),
        "path": [os.path.abspath(entry) for entry in sys.path] if same else None,
        "spares": {
            name: str(Path(found.origin).parents[1])
            for name in _SPARES
            if (found := find_spec(name)) and found.origin
        },
    }
    try:
        return subprocess.Popen(
            [python, "-c", _BOOT, str(here.with_name("boot.py"))],
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # What a plugin prints must not mix with a report.
            env={**os.environ, **env, "ETREPLAY_WORKER": json.dumps(setup)},
            pass_fds=[channel],
            start_new_session=True,  # Ctrl-C reaches only the parent, which ends the whole group.
        )
    except OSError as error:
        raise InputError(f"cannot run {python}: {error.strerror}. Name a Python executable.") from error
