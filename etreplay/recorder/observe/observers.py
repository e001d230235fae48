"""Starting and stopping PyTorch's profiler and observer without disturbing the recorded program."""

import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ExecutionTraceObserver

from etreplay.core.errors import InputError
from etreplay.torch_private.profiler import activities, export_profile
from etreplay.torch_private.recording import (
    close_label,
    custom_ops_observable,
    forget_registration,
    open_label,
    set_observed,
    without_cpp_warnings,
)

_RANGES = "ENABLE_PYTORCH_EXECUTION_TRACE_SAVE_INTEGRAL_TENSOR_RANGE"
_AUTOMATIC_OBSERVER = "ENABLE_PYTORCH_EXECUTION_TRACE"

# What torch and Kineto print whenever they start or stop.
_TORCH_LOG_LINES = re.compile(
    rb"^(USDT:|STAGE:|.*(En|Dis)abling Execution Trace Observer|.*Profiler clears events|  _warn_once\().*\n",
    re.MULTILINE,
)

_SETTLE_SECONDS = 0.1
_open_traces: list[Path] = []

_FIRST_ENTRIES = 1000
_MORE_ENTRIES = 8  # For an accessor and the ops around it.


class StackPadding:
    """Padding for the observer's stack of open ops, which keeps it from crashing the program.

    The observer asks every tensor for its strides, which CSR, CSC, BSR, BSC and nested tensors do not have.
    For an op that takes one, it gives up before pushing the op on its stack, and still pops when the op
    returns. Soon it pops an empty stack, and the process dies. The padding is labels that stay open until the
    observer is gone, and therefore never reach the trace.
    """

    def __init__(self) -> None:
        self._labels: list[Any] = []
        self._threads: set[int] = set()

    def add(self) -> None:
        """Pad the calling thread's stack. Each thread has its own."""
        count = _MORE_ENTRIES if threading.get_ident() in self._threads else _FIRST_ENTRIES
        self._threads.add(threading.get_ident())
        self._labels += [open_label("etreplay|spare") for _ in range(count)]

    def release(self) -> None:
        while self._labels:
            close_label(self._labels.pop())


@contextmanager
def profiling(path: Path, with_memory: bool = False) -> Iterator[None]:
    """Run Kineto, with shapes, and export to `path` unless the block fails."""
    with _quietly(), _environment_variable(_AUTOMATIC_OBSERVER, None):
        profiler = torch.profiler.profile(
            activities=activities(torch.cuda.is_initialized()),
            record_shapes=True,
            profile_memory=with_memory,
        )
        profiler.start()
    try:
        with custom_ops_observable():
            yield
    finally:
        with _quietly():
            profiler.stop()
    with _quietly():
        export_profile(profiler, path)


@contextmanager
def tracing(
    path: Path, ranges: bool, padding: StackPadding, beside: AbstractContextManager[None]
) -> Iterator[None]:
    """Run the observer. It starts within `beside`, and stops after that has ended."""
    path.unlink(missing_ok=True)
    with _environment_variable(_RANGES, "1" if ranges else None):
        observer = ExecutionTraceObserver().register_callback(str(path))
    if not path.exists():
        forget_registration(observer)
        raise InputError(
            "cannot record: the program has registered an ExecutionTraceObserver of its own, and torch "
            "allows only one. Remove it, or replay the trace that it writes."
        )
    with ExitStack() as stack:
        _open_traces.append(path)
        stack.callback(_open_traces.clear)
        stack.callback(set_observed, True)  # A failure inside the observer leaves the thread unobserved.
        stack.callback(padding.release)
        stack.callback(_unregister, observer)
        stack.enter_context(without_cpp_warnings())
        with _quietly():
            observer.start()
            padding.add()  # Before Kineto starts, which would record these labels.
            observer.stop()
        stack.enter_context(beside)
        with _quietly():
            observer.start()
        yield


def is_tracing() -> bool:
    return bool(_open_traces)


def step_label(number: int) -> torch.profiler.record_function:
    return torch.profiler.record_function(f"ProfilerStep#{number}")


def _unregister(observer: ExecutionTraceObserver) -> None:
    with _quietly():
        observer.stop()
        if threading.active_count() > 1:
            # An op that another thread has under way would write its node into the file's last lines.
            time.sleep(_SETTLE_SECONDS)
        observer.unregister_callback()


@contextmanager
def _environment_variable(name: str, value: str | None) -> Iterator[None]:
    before = os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back what is written to standard error, then pass on all but torch's start and stop messages."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(_TORCH_LOG_LINES.sub(b"", held.read()))


def _detach_from_parents_trace() -> None:
    """Keep a forked child, which inherits the observer and its open file, from writing into the trace."""
    if not _open_traces:
        return
    set_observed(False)
    trace = _open_traces.pop().stat()
    with open(os.devnull, "wb") as nowhere:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):  # The listing's own descriptor is closed by now.
                if os.path.samestat(os.fstat(descriptor), trace):
                    os.dup2(nowhere.fileno(), descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_from_parents_trace)
