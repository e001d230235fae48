"""Running a command so that the training loops in it get recorded."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from etreplay.errors import InputError
from etreplay.recorder.folder import discard_draft, prepare, publish
from etreplay.recorder.plan import VARIABLE, Plan, Session, Status

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_POLL_SECONDS = 1.0


class Outcome(NamedTuple):
    exit_status: int  # Negative for a fatal signal.
    ranks: list[Status]  # Those on this machine that stepped an optimizer.


def record_command(
    command: list[str], folder: Path, plan: Plan, calls_per_step: int | None, on_recorded: Callable[[], None]
) -> Outcome:
    """Run `command` to its end, calling `on_recorded` as soon as every rank has written its files."""
    prepare(folder)
    with tempfile.TemporaryDirectory(prefix="etreplay-record-") as status_folder:
        session = Session(str(folder.absolute()), status_folder, plan, calls_per_step)
        process = _start(command, session)
        with _signals_passed_to(process):
            while process.poll() is None and not _all_done(session.statuses()):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            if _all_done(session.statuses()):
                on_recorded()
            code = process.wait()
        ranks = session.statuses()
    for status in ranks:
        if _all_done(ranks) and code == 0:  # Ranks on other machines may never show their files here.
            publish(folder, status.rank, status.world_size)
        elif not _all_done(ranks):
            discard_draft(folder, status.rank)
    return Outcome(code, ranks)


def _all_done(ranks: list[Status]) -> bool:
    return bool(ranks) and all(status.done for status in ranks)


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
