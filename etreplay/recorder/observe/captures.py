"""Noticing the program's CUDA graphs, and keeping the recorder away from CUDA while one is captured.

During a capture, a wait or a question to the GPU fails and spoils the graph, whichever thread it comes from.
A kernel or an event on a capturing stream would become part of the graph.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache

import torch

from etreplay.torch_private.graphs import Context, around_graphs

_LONGEST_WAIT_S = 10.0
_NOTHING = nullcontext()

listeners: list[Callable[[], None]] = []  # Each is called just before a capture begins, on its thread.
observers: list[Callable[[object], Context]] = []  # Then the last gives a context for the capture's inside.
begun = 0  # How many captures there have been.
_holders: list[int] = []  # The threads that are within `held_off`.
_open: dict[object, int] = {}  # The graphs, each with its thread.
_around_launches: weakref.WeakKeyDictionary[object, list[Callable[[], Context]]] = weakref.WeakKeyDictionary()
_changed = threading.Condition()


@cache
def watch() -> None:
    """Begin to notice captures. One that is under way already shows only on its own stream."""
    around_graphs(_capturing, _launching)


def around_its_launches(context: Callable[[], Context], is_innermost: bool = False) -> bool:
    """For the graph that this thread is capturing. False if there is none."""
    graphs = [graph for graph, thread in _open.copy().items() if thread == threading.get_ident()]
    for contexts in (_around_launches.setdefault(graph, []) for graph in graphs):
        contexts.insert(len(contexts) if is_innermost else 0, context)
    return bool(graphs)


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


@contextmanager
def _capturing(graph: object) -> Iterator[Context]:
    global begun
    for listener in listeners.copy():
        listener()
    _around_launches.pop(graph, None)  # It may have been reset, and be captured anew.
    inside = observers[-1](graph) if observers and not _open else _NOTHING
    with _changed:
        _changed.wait_for(lambda: set(_holders) <= {threading.get_ident()})
        _open[graph] = threading.get_ident()
        begun += 1
    try:
        yield inside
    finally:
        with _changed:
            _open.pop(graph, None)
            _changed.notify_all()


def _launching(graph: object) -> Context:
    around = _around_launches.get(graph, ())
    if len(around) < 2:  # The program's timed steps pay for this.
        return around[0]() if around else _NOTHING
    with ExitStack() as contexts:
        for context in around:
            contexts.enter_context(context())
        return contexts.pop_all()


def _reset_in_forked_child() -> None:
    global _changed
    _changed = threading.Condition()  # A thread that the child lacks may have held the parent's.
    _open.clear()
    _holders[:] = [thread for thread in _holders if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_forked_child)
