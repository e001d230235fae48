"""What torch.compile does not tell through its public interface. Importing this takes seconds."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.utils import counters


def graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


def cache_hits() -> int:
    return counters["inductor"]["fxgraph_cache_hit"]


def is_switched_off() -> bool:
    return bool(torch._dynamo.config.disable)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def forget(function: Callable[..., Any]) -> None:
    """Dynamo holds on to what it compiled for as long as the process lives."""
    torch._dynamo.eval_frame.remove_from_cache(function)


def cause_of(error: BaseException) -> BaseException:
    return getattr(error, "inner_exception", None) or error


def line_of(error: BaseException, filename: str) -> int | None:
    """The line that Dynamo was tracing when it gave up."""
    stack = getattr(error, "real_stack", None) or ()
    return next((frame.lineno for frame in stack if frame.filename == filename), None)


@contextmanager
def raising_quietly() -> Iterator[None]:
    """A failure must come as an exception, never as a log entry and a silent return to eager."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            yield
    finally:
        logging.disable(disabled)
