"""The errors that are meant for people. Their text says where, what, and what to try."""

import os
import traceback
from typing import Protocol, TypeVar


class EtreplayError(Exception):
    """Base of every error that etreplay raises on purpose."""


class InputError(EtreplayError):
    """Bad usage or bad input. The command line exits with 2."""


class ReplayError(EtreplayError):
    """The input was accepted, but the replay failed. The command line exits with 3."""


class DoesNotFitError(InputError):
    """The step's tensors need more memory than is free, which was found before any was allocated."""


class OutOfMemoryError(ReplayError):
    """Memory ran out during the replay."""


class WorkerDiedError(ReplayError):
    """A worker process ended without an answer, as after a crash."""


class InvariantError(AssertionError):
    """`check()` found a value that no stage should have built. It is a bug in etreplay."""


class Checkable(Protocol):
    def check(self) -> None: ...


Value = TypeVar("Value", bound=Checkable)


def checked(value: Value, made_by: str = "building it") -> Value:
    """Stages and passes return through this. Checking takes time, so it needs ETREPLAY_CHECK=1."""
    try:
        if os.environ.get("ETREPLAY_CHECK"):
            value.check()
    except InvariantError as error:
        raise InvariantError(f"after {made_by}: {error}") from error
    return value


def print_if_debugging(error: BaseException | None) -> None:
    if os.environ.get("ETREPLAY_DEBUG"):
        traceback.print_exception(error)


def require(holds: object, where: object, rule: str) -> None:
    """For `check()` methods."""
    if not holds:
        raise InvariantError(f"{where}: {rule}")
