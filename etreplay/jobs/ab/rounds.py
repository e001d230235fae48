"""One round of `ab`: a fresh worker for each side, timed in turns. This needs no torch."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from statistics import median

from etreplay.analysis.gate.paired import Pair, round_pair
from etreplay.core.errors import DoesNotFitError, EtreplayError, OutOfMemoryError
from etreplay.core.options import Options
from etreplay.jobs import usage
from etreplay.jobs.usage import Watchdog
from etreplay.jobs.worker import ReplayWorker
from etreplay.results.model import Result

_BLOCK_MS = 80.0
_BLOCKS, _LONG_BLOCKS, _LONG_MS = 8, 4, 250.0
_BUSY_SHARE, _BUSY_SECONDS = 0.25, 0.1
_TOO_LARGE = "two do not fit in memory"


@dataclass(frozen=True)
class Setup:
    trace: Path
    options: Options = field(default_factory=Options)
    python: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    whole_steps: int = 0  # To time after the rest, for the host's work.


@dataclass
class Round:
    pair: Pair
    results: tuple[Result, Result] | None


class CannotShareError(Exception):
    """Two workers cannot share this machine. The text says why."""


def side_by_side(
    setups: Sequence[Setup],
    steps: int | None,
    draw: Random,
    wants_results: Callable[[Pair], bool],
    known_to_fit: bool,
    watchdog: Watchdog,
) -> Round:
    """Both workers stay warm, and take turns. `steps` is a block's length, by default chosen by time."""
    try:
        with _sides(setups, watchdog) as sides:
            if known_to_fit:
                _prepare_together(sides)
            else:
                _prepare_if_room(*sides)
            usage.wait_until_idle([side.pid for side in sides])
            for side in draw.sample(sides, 2):
                side.warm_up()
            pair = _alternate(sides, steps, draw)
            if not wants_results(pair):
                return Round(pair, None)
            results = {side: side.result() for side in draw.sample(sides, 2)}
            return Round(pair, (results[sides[0]], results[sides[1]]))
    except (DoesNotFitError, OutOfMemoryError) as error:  # Only the worker can see how full a GPU is.
        raise CannotShareError(_TOO_LARGE) from error


def one_by_one(setups: Sequence[Setup], steps: int | None, base_first: bool, watchdog: Watchdog) -> Round:
    """Each worker is gone before the other starts."""
    times, results = {}, {}
    with _sides(setups, watchdog) as sides:
        for side in sides if base_first else reversed(sides):
            side.start()
            side.prepare()
            side.warm_up()
            times[side] = side.time((steps or _block_steps(side.step_ms)) * _block_count(side.step_ms))
            results[side] = side.result()
            side.stop()
    return Round(Pair(times[sides[0]], times[sides[1]]), (results[sides[0]], results[sides[1]]))


def turns(count: int, draw: Random) -> list[bool]:
    """Whether the base goes first, for each of `count` turns: at random, but equally often."""
    return draw.sample([True, False] * (count // 2), count)


class _Side:
    """A side's worker, whose errors name the side."""

    def __init__(self, name: str, setup: Setup, watchdog: Watchdog) -> None:
        self._name, self._setup, self._watchdog = name, setup, watchdog
        self._worker: ReplayWorker | None = None
        self._tensor_bytes = 0
        self.step_ms = math.nan  # By the parent's clock, so with the restoring of inputs.

    @property
    def pid(self) -> int:
        assert self._worker is not None
        return self._worker.pid

    def start(self) -> None:
        setup = self._setup
        self._worker = ReplayWorker(
            setup.trace, None, setup.options, setup.python, setup.env, bool(setup.whole_steps)
        )

    def prepare(self) -> None:
        with self._asking("setting up") as worker:
            self._tensor_bytes = worker.prepare()

    def footprint(self) -> usage.Footprint:
        return usage.footprint(self.pid, self._tensor_bytes)

    def warm_up(self) -> None:
        """The last step tells how many make a block, so there is always one."""
        with self._asking("warming up") as worker:
            worker.warm_up(max(self._setup.options.warmup - 1, 0))
            started = time.perf_counter()
            worker.warm_up(1)
            self.step_ms = (time.perf_counter() - started) * 1e3

    def time(self, steps: int) -> float:
        with self._asking("timing steps") as worker:
            return max(median(worker.time(steps)), 1e-6)  # A GPU's clock can read 0 for an empty step.

    def result(self) -> Result:
        with self._asking("timing ops") as worker:
            return worker.result(self._setup.whole_steps)

    def kill(self) -> None:
        if self._worker:
            self._worker.kill()

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()

    @contextmanager
    def _asking(self, task: str) -> Iterator[ReplayWorker]:
        assert self._worker is not None
        try:
            with self._watchdog.watching(self._name, task, self.pid, self._setup.options.compiles) as check:
                self._worker.while_waiting = check
                yield self._worker
        except EtreplayError as error:
            raise type(error)(f"on the {self._name} side, {error}") from error


@contextmanager
def _sides(setups: Sequence[Setup], watchdog: Watchdog) -> Iterator[list[_Side]]:
    sides = [_Side(name, setup, watchdog) for name, setup in zip(("base", "new"), setups, strict=True)]
    try:
        yield sides
    finally:
        with ThreadPoolExecutor(2) as pool:  # Torch takes a while to exit.
            list(pool.map(_Side.stop, sides))


def _prepare_together(sides: list[_Side]) -> None:
    for side in sides:
        side.start()
    with ThreadPoolExecutor(2) as pool:
        waiting = {pool.submit(side.prepare): side for side in sides}
        try:
            for future in wait(waiting, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:  # After an error or Ctrl-C, a compilation is not worth waiting for.
            for future, side in waiting.items():
                if not future.done():
                    side.kill()


def _prepare_if_room(base: _Side, new: _Side) -> None:
    base.start()
    base.prepare()
    first = base.footprint()
    if not usage.has_room([first], for_another=True):
        raise CannotShareError(_TOO_LARGE)
    new.start()
    new.prepare()
    if not usage.has_room([first, new.footprint()], for_another=False):
        raise CannotShareError(_TOO_LARGE)


def _alternate(sides: list[_Side], steps: int | None, draw: Random) -> Pair:
    slowest_ms = max(side.step_ms for side in sides)
    # A block's first step finds cold caches, so sides that are at all close get blocks of equal length.
    close = slowest_ms < 4 * min(side.step_ms for side in sides)
    counts = {side: steps or _block_steps(slowest_ms if close else side.step_ms) for side in sides}
    working, waiting = dict.fromkeys(sides, 0.0), dict.fromkeys(sides, 0.0)  # CPU seconds.
    blocks = []
    for base_first in turns(_block_count(slowest_ms), draw):
        times = {}
        for side in sides if base_first else reversed(sides):
            time.sleep(usage.SETTLE_SECONDS)
            before = {each: usage.cpu_seconds(each.pid) for each in sides}
            times[side] = side.time(counts[side])
            for each in sides:
                (working if each is side else waiting)[each] += usage.cpu_seconds(each.pid) - before[each]
        blocks.append(Pair(times[sides[0]], times[sides[1]]))
    for side, other in (sides, sides[::-1]):
        if waiting[side] > max(_BUSY_SHARE * working[other], _BUSY_SECONDS):
            raise CannotShareError("a waiting one kept the CPU busy, which slows the other")
    return round_pair(blocks)


def _block_steps(step_ms: float) -> int:
    return math.ceil(_BLOCK_MS / step_ms)


def _block_count(step_ms: float) -> int:
    return _LONG_BLOCKS if step_ms > _LONG_MS else _BLOCKS
