"""Doing the same work for many items in forked processes, where that pays."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import psutil

from etreplay.core.host import free_main_memory

Item = TypeVar("Item")
Found = TypeVar("Found")

_LEAST_SECONDS = 1.0  # Of work that is left. Less is not worth the forks.
_work: Callable[[Any], Any]  # In a forked process. It is inherited, so it need not be pickled.


def side_by_side(work: Callable[[Item], Found], items: Sequence[Item]) -> Iterator[Found]:
    """Like `map`, for work that changes nothing and uses no GPU. Its results must pickle.

    It begins here, which shows what an item costs, and fills the caches for the others.
    """
    for done, item in enumerate(items, start=1):
        started = time.perf_counter()
        yield work(item)
        left = len(items) - done
        if (time.perf_counter() - started) * left > _LEAST_SECONDS and (count := min(left, _room())) > 1:
            yield from _in_forks(work, items[done:], count)
            return


def _in_forks(work: Callable[[Item], Found], items: Sequence[Item], count: int) -> Iterator[Found]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,))
    try:
        yield from pool.map(_call, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _room() -> int:
    """For how many processes, if each grows to twice this one's size."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    size = psutil.Process().memory_info().rss
    return min(len(os.sched_getaffinity(0)), free_main_memory(size) // (2 * size))


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent deals with Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)
