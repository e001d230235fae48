"""Held work: it does not run but takes its recorded time, so the rest overlaps and waits as it did."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from time import perf_counter_ns, sleep
from typing import NamedTuple

import torch

from etreplay.program import library
from etreplay.program.instructions import Hold
from etreplay.torch_private.spinning import keep_stream_busy

_CALL_US = 0.5  # What Python takes to call a hold and to leave it.


@dataclass
class Stretch:
    """How many times longer the host's work takes just now. A program reads it as it runs."""

    factor: float = 1.0


AS_GIVEN = Stretch()


def spin(time_us: float, stretch: Stretch = AS_GIVEN) -> None:
    """Keeps the host busy, as the original's own code did. A sleep would be far too coarse."""
    end = perf_counter_ns() + int(time_us * stretch.factor * 1e3)
    while perf_counter_ns() < end:
        pass


class Pace(NamedTuple):
    """What holding a stream takes on this machine."""

    cycles_per_us: float = 0.0
    gap_us: float = 0.0  # The GPU's, between two kernels.
    launch_us: float = 0.0  # The host's.

    def cycles(self, time_us: float) -> int:
        return max(round((time_us - self.gap_us) * self.cycles_per_us), 1)


def holding(work: Hold, pace: Pace) -> Callable[[], None]:
    is_launch, cycles = work.stream is not None, pace.cycles(work.busy_us)
    total_us = work.before_us + work.after_us - _CALL_US
    before_ns, total_ns = (int(us * 1e3) for us in (work.before_us - pace.launch_us * is_launch, total_us))
    after_us = work.after_us

    def hold() -> None:
        start_ns = perf_counter_ns()
        if is_launch:
            while perf_counter_ns() - start_ns < before_ns:
                pass
            keep_stream_busy(cycles)
        if work.blocks:
            torch.cuda.current_stream().synchronize()
            spin(after_us)
        while perf_counter_ns() - start_ns < total_ns:
            pass

    return hold


class Transfer(NamedTuple):
    """A held collective that no stream of the original shows. Those of one lane take turns."""

    lane: object
    time_us: float


@dataclass
class Holds:
    items: list[Hold] = field(default_factory=list)  # In the host's order.
    transfers: dict[int, Transfer] = field(default_factory=dict)  # By node id.
    # What each hold or op, by its id, must wait for on other streams.
    follows: Mapping[Hold | int, Sequence[Hold | int]] = field(default_factory=dict)
    main_stream: int | None = None  # The busiest.
    early_streams: frozenset[int] = frozenset()
    pace: Pace = field(default_factory=Pace)

    def __bool__(self) -> bool:
        return bool(self.items or self.transfers)

    def lie_between(self, earlier: int, later: int) -> bool:
        """Whether a wait between streams does, which one compiled region could not have."""
        return bisect(self._crossings, earlier) < bisect(self._crossings, later)

    @cached_property
    def _crossings(self) -> list[int]:
        sides = {hold for hold in self.items if hold.stream not in (None, self.main_stream)}
        starts = {hold.after + 1 for hold in sides}
        awaiting = (later for later, own in self.follows.items() if not sides.isdisjoint(own))
        return sorted(starts | {each.after + 1 if isinstance(each, Hold) else each for each in awaiting})


class Lane:
    """Where held transfers take their turns: a stream of their own, or on a CPU the clock."""

    def __init__(self, device: torch.device, pace: Pace) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pace, self._free_ns = pace, 0

    def issue(self, time_us: float, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> object:
        if self._stream is None:
            self._free_ns = max(self._free_ns, perf_counter_ns()) + int(time_us * 1e3)
            library.stand_in(inputs, outputs)
            return _Until(self._free_ns)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            keep_stream_busy(self._pace.cycles(time_us))
        return library.Pending(self._stream.record_event(), *library.stand_in(inputs, outputs).events)


class _Until(NamedTuple):
    end_ns: int

    def wait(self) -> None:
        sleep(max((self.end_ns - perf_counter_ns()) / 1e9 - 1e-3, 0.0))
        spin((self.end_ns - perf_counter_ns()) / 1e3)
