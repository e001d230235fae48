"""Keeping the recorder away from CUDA while the program captures a graph.

During a capture, a wait or a question to the GPU fails and spoils the graph, whichever thread it comes from.
A kernel or an event on a capturing stream would become part of the graph.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from etreplay.torch_private.recording import around_graph_captures

_LONGEST_WAIT_S = 10.0

listeners: list[Callable[[], None]] = []  # Each is called just before a capture begins, on its thread.
begun = 0  # How many captures there have been.
_holders: list[int] = []  # The threads that are within `held_off`.
_open: set[int] = set()  # The graphs, by `id`.
_changed = threading.Condition()


@cache
def watch() -> None:
    """Begin to notice captures. One that is under way already shows only on its own stream."""
    around_graph_captures(_before, _after)


def any_is_open() -> bool:
    return bool(_open) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextmanager
def held_off(may_wait: bool = False) -> Iterator[bool]:
    """Whether CUDA may be used within the block, in which no capture can begin.

    Threads never wait for each other here: one that is held up inside the observer crashes when that stops.
    """
    thread = threading.get_ident()
    with _changed:
        may_use_cuda = _changed.wait_for(lambda: not any_is_open(), _LONGEST_WAIT_S if may_wait else 0)
        _holders.append(thread)
    try:
        yield may_use_cuda
    finally:
        with _changed:
            _holders.remove(thread)
            _changed.notify_all()


def _before(graph: object) -> None:
    global begun
    for listener in listeners.copy():
        listener()
    with _changed:
        _changed.wait_for(lambda: set(_holders) <= {threading.get_ident()})
        _open.add(id(graph))
        begun += 1


def _after(graph: object) -> None:
    with _changed:
        _open.discard(id(graph))
        _changed.notify_all()


def _reset_in_forked_child() -> None:
    global _changed
    _changed = threading.Condition()  # A thread that the child lacks may have held the parent's.
    _open.clear()
    _holders[:] = [thread for thread in _holders if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_forked_child)
