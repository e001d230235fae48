"""Running a command so that the steps in it get recorded."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from etreplay.core.errors import InputError
from etreplay.recorder.folder import discard_draft, draft_progress, prepare, publish
from etreplay.recorder.plan import VARIABLE, Session, Status

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_POLL_SECONDS = 1.0
_PROGRESS_SECONDS = 10.0
_GRACE_SECONDS = 30.0


class Outcome(NamedTuple):
    exit_status: int  # Negative for a fatal signal.
    ranks: list[Status]  # Those on this machine that made a step.
    has_optimizer: bool
    found_name: bool  # That of --step-on.
    unfit_name: bool  # It is something other than a function.


def record_command(
    command: list[str],
    asked: Session,
    on_recorded: Callable[[list[Status]], None],
    on_progress: Callable[[str], None],
) -> Outcome:
    """Run `command` to its end, calling `on_recorded` as soon as every rank has written its files."""
    folder = Path(asked.folder)
    prepare(folder)
    with tempfile.TemporaryDirectory(prefix="etreplay-record-") as status_folder:
        session = replace(asked, folder=str(folder.absolute()), status_folder=status_folder)
        process, announcer = _start(command, session), _Announcer(on_recorded)
        with _signals_passed_to(process):
            code = _watch(process, session, announcer, on_progress)
        ranks = session.statuses()
        events = [session.has_happened(each) for each in ("optimizer-made", "name-found", "name-unfit")]
    if _is_short(ranks) and code != 0:
        ranks = [replace(status, saved=None) for status in ranks]
    for status in ranks:
        if _all_done(ranks) and code == 0:  # Ranks on other machines may never show their files here.
            publish(folder, status.rank, status.world_size)
        discard_draft(folder, status.rank, finished_too=not _all_done(ranks))
    if _all_done(ranks):
        announcer.announce(ranks)
    return Outcome(code, ranks, *events)


class _Announcer:
    """Once for each recording. A script is recorded again if it makes an optimizer, or its steps differ."""

    def __init__(self, on_recorded: Callable[[list[Status]], None]) -> None:
        self._on_recorded, self._latest = on_recorded, object()

    def announce(self, ranks: list[Status]) -> None:
        recording = ranks[0].modules, ranks[0].saved and ranks[0].saved.traced
        if recording != self._latest:
            self._latest = recording
            self._on_recorded(ranks)


def _watch(
    process: subprocess.Popen[bytes],
    session: Session,
    announcer: _Announcer,
    on_progress: Callable[[str], None],
) -> int:
    quiet_since, shown, has_stopped = time.monotonic(), None, False
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        ranks, doing = session.statuses(), draft_progress(Path(session.folder))
        if doing is None:
            quiet_since = time.monotonic()
        elif doing != shown and time.monotonic() - quiet_since > _PROGRESS_SECONDS:
            on_progress(shown := doing)
            quiet_since = time.monotonic()
        problem = next((each.problem for each in ranks if each.problem), None)
        if problem and not has_stopped and process.returncode is None:
            has_stopped = True
            on_progress(f"the recording has stopped, and the script runs on: {problem}")
        if ranks and all(each.saved and each.saved.is_final for each in ranks) and not _is_short(ranks):
            announcer.announce(ranks)
        if process.returncode is not None:
            return process.returncode
        if ranks and all(status.stopping for status in ranks):
            return _end(process)


def _end(process: subprocess.Popen[bytes]) -> int:
    """The ranks are leaving by themselves. What started them, or another of their threads, may not be."""
    import psutil

    with suppress(subprocess.TimeoutExpired):
        return process.wait(_GRACE_SECONDS)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for member in family:
            with suppress(psutil.Error):
                end(member)
        _, family = psutil.wait_procs(family, _GRACE_SECONDS)
    return 0


def _all_done(ranks: list[Status]) -> bool:
    return bool(ranks) and all(status.done for status in ranks)


def _is_short(ranks: list[Status]) -> bool:
    return any(status.saved and status.saved.is_short for status in ranks)


def _start(command: list[str], session: Session) -> subprocess.Popen[bytes]:
    search_path = os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {VARIABLE: session.encode(), "PYTHONPATH": search_path}
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        advice = f"Try: python {command[0]}" if command[0].endswith(".py") else "Check the command after --."
        raise InputError(f"cannot run {command[0]}: {error.strerror}. {advice}") from error


@contextmanager
def _signals_passed_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Forward SIGINT and SIGTERM to the command, which decides what they mean."""

    def pass_on(number: int, frame: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # A terminal sends Ctrl-C to the command itself.
            process.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
