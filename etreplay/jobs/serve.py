"""The worker's side of the protocol."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from etreplay.errors import InputError
from etreplay.jobs import protocol
from etreplay.options import Options
from etreplay.results.collector import exit_without_collecting, long_lived

_ABANDONED = 3


def serve(descriptor: int) -> None:
    exit_without_collecting()
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    requests: SimpleQueue[dict[str, Any]] = SimpleQueue()
    with ExitStack() as stack:
        try:
            start = protocol.receive(channel)
            threading.Thread(target=_listen, args=(channel, requests), daemon=True).start()
            job = None
            while (request := requests.get())["command"] != "stop":
                job = job or _open(start, stack)
                reply = {"value": job.obey(request)}
                flush()
                protocol.send(channel, reply)
        except Exception as error:  # The parent raises it again.
            flush()
            with suppress(OSError):
                protocol.send(channel, protocol.error_reply(error))
            threading.Event().wait(60)  # For the parent to hang up. Tidying up could wait on a lost rank.
            _abandon()


def flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _open(start: dict[str, Any], stack: ExitStack) -> Any:
    try:
        with long_lived():
            from etreplay.jobs.crew import Crew
            from etreplay.jobs.launch import needs_crew
            from etreplay.jobs.replay import Replay
            from etreplay.jobs.source import JobSource
    except ImportError as error:
        raise InputError(
            f"{sys.executable} cannot replay: {error}. Install etreplay's dependencies for that interpreter."
        ) from error
    source, options = JobSource(start["path"], start["kineto"]), Options(**start["options"])
    return stack.enter_context(
        Crew(source, options) if needs_crew(source, options) else Replay(source, options)
    )


def _listen(channel: Connection, requests: SimpleQueue[dict[str, Any]]) -> None:
    """A thread of its own, so that it notices the parent's death in the middle of a long step."""
    try:
        while True:
            requests.put(protocol.receive(channel))
    finally:
        _abandon()


def _abandon() -> None:
    try:
        import psutil

        children = psutil.Process().children(recursive=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)
    finally:
        os._exit(_ABANDONED)
