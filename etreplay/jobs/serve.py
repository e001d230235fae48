"""The worker's side: run one task, and send the parent its messages, its result or its error."""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any

from etreplay.core.collector import exit_without_collecting, long_lived
from etreplay.core.errors import EtreplayError, InputError, ReplayError, print_if_debugging

STOP = "stop"
_PARENT_GONE = 3  # The exit status.


class Parent:
    """What a task gets as its first argument, to talk to the `Worker` object that started it."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._messages: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Any) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self._channel.send(message)

    def receive(self) -> Any:
        """Raises SystemExit if the parent asks the worker to stop."""
        if (message := self._messages.get()) == STOP:
            raise SystemExit
        return message

    def _listen(self) -> None:
        """A thread of its own, so that it notices the parent's death in the middle of a long step."""
        try:
            while True:
                self._messages.put(self._channel.recv())
        finally:
            _exit_with_children()


def serve(descriptor: int) -> None:
    exit_without_collecting()
    os.set_inheritable(descriptor, False)
    parent = Parent(Connection(descriptor))
    try:
        task, arguments = parent.receive()
        parent.send(_imported(task)(parent, *arguments))
        parent.receive()
    except Exception as error:  # The parent raises it again.
        with suppress(OSError):
            parent.send(as_own_error(error))
        threading.Event().wait(60)  # For the parent to hang up. Tidying up could wait on a lost rank.
        _exit_with_children()


def as_own_error(error: Exception) -> EtreplayError:
    """The error in a form that another process can unpickle and show, even without torch."""
    print_if_debugging(error)
    if isinstance(error, EtreplayError):
        return error
    return ReplayError(
        f"unexpected {type(error).__name__} in a worker: {error}\nSet ETREPLAY_DEBUG=1 to see where."
    )


def _imported(task: str) -> Any:
    try:
        with long_lived():
            return resolve_name(task)
    except ImportError as error:
        raise InputError(
            f"{sys.executable} cannot replay: {error}. Install etreplay's dependencies for that interpreter."
        ) from error


def _exit_with_children() -> None:
    try:
        import psutil

        children = psutil.Process().children(recursive=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)
    finally:
        os._exit(_PARENT_GONE)
