"""Timing the whole step: the ops, with the original's host work and its waits for the GPU between them."""

import mmap
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from statistics import median

import torch

from etreplay.core.host import page_faults
from etreplay.core.yardstick import Yardstick
from etreplay.graph.allocations import is_what_was_timed
from etreplay.graph.model import Graph
from etreplay.measure.host_time.original import why_no_gaps
from etreplay.measure.host_time.spend import Events, host_time_us, spend_host_time, without_absent_waits
from etreplay.measure.host_time.work import StepsWork
from etreplay.measure.loop import Loop
from etreplay.measure.peers import Peers
from etreplay.program.holds import Holds, Stretch
from etreplay.results.model import WholeStep
from etreplay.runtime.profiling import device_busy_us
from etreplay.runtime.runner import Runner
from etreplay.runtime.timing import measure_pace, synchronize
from etreplay.torch_private.profiler import is_profiling
from etreplay.trace.model import Trace

_MOST_BYTES = 64 << 20


def why_no_whole_step(trace: Trace, graph: Graph, peers: Peers) -> str | None:
    """The ranks time it together or not at all."""
    reason = why_no_gaps(trace, graph)
    if not reason and is_profiling():
        reason = "it takes the profiler, which the calling program is using"
    [anywhere] = peers.combine([bool(reason)], "max")
    return reason or ("the profile of another rank is not usable" if anywhere else None)


class WholeStepTimer:
    """Every rank must make one, and call it as the others do."""

    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        runner: Runner,
        peers: Peers,
        loop: Loop,
        work: StepsWork,
        holds: Holds,
    ) -> None:
        program = runner.program
        if peers.combine([bool(holds)], "max")[0]:
            pace = measure_pace(runner.lowered.placement.target, runner.step)
            program = runner.with_holds(replace(holds, pace=pace))
            loop = Loop(program, runner.inputs, peers)
        self._runner, self._peers, self._loop = runner, peers, loop
        self._work = None if holds else work  # Beside held work, it keeps its recorded time.
        self._stretch, self._stretches = Stretch(), list[float]()
        self._yardstick, self._latest_ms = Yardstick(), inf
        self._samples_ms: list[float] = []
        self._fault_samples_ms: list[float] = []
        self._faults = self._missing_faults(trace, graph)
        self._pages = FreshPages(self._faults) if self._faults else None

        events = Events([wait for kind in work.kinds for each in kind for wait in each.waits])
        programs = [
            spend_host_time(
                without_absent_waits(program, {each.node for each in kind}), kind, events, self._stretch
            )
            for kind in work.kinds
        ]
        self.program = programs[0]
        usual, *rare = (partial(self._step, each.code.function) for each in programs)
        own = trace.recording.cycle.steps if rare and trace.recording and trace.recording.cycle else 1
        length, self._lead_in = map(int, peers.combine([own, 1 + events.steps_back], "max"))
        self._cycle = [rare[0] if rare and at % own == 0 else usual for at in range(length)]
        self.cycle_steps = length

    def warm_up(self) -> None:
        self._loop.time(self._cycle[-1:], 1, "Warming up", lead_in=0)

    def time(self, count: int) -> list[float]:
        """Milliseconds for each of `count` steps, as the slowest rank saw them."""
        if self._work:  # The real host's work would follow the machine's speed, as the ops do.
            self._yardstick.read_after(self._latest_ms)
            self._stretch.factor = self._work.stretch(self._yardstick.lately_us())
        self._stretches += [self._stretch.factor] * count
        samples_ms = self._loop.time(self._cycle, count, "Timing whole steps", self._lead_in)
        self._samples_ms += samples_ms
        self._latest_ms = sum(samples_ms)
        return self._peers.combine(samples_ms, "max")

    def laps_ms(self, starts: Sequence[int]) -> list[float] | None:
        """The times of its parts, if it can be cut before these ops and the host's work for them."""
        return self._loop.laps_ms(self.program, starts, self._lead_in)

    def result(self) -> WholeStep:
        """The whole step's figures. On a GPU this profiles, so nothing may be timed afterwards."""
        host_ms = host_time_us(self.program) * median(self._stretches) / 1e3
        whole = WholeStep(median(self._samples_ms), [self._samples_ms], host_ms=host_ms)
        if self._pages:
            whole.page_faults, whole.page_fault_ms = self._faults, median(self._fault_samples_ms)
        if self.program.on_gpu and (busy_us := device_busy_us(self._step_to_its_end, self._prepare)):
            whole.device_busy_ms = busy_us / 1e3
        return whole

    def _prepare(self) -> None:
        self._runner.inputs.restore()
        synchronize(self._runner.lowered.placement.devices)
        self._peers.start_together()

    def _step(self, function: Callable) -> None:
        if self._pages:
            start = time.perf_counter()
            self._pages.fault()
            self._fault_samples_ms.append((time.perf_counter() - start) * 1e3)
        function(self._runner.inputs.tensors)

    def _step_to_its_end(self) -> None:
        self._runner.step()
        synchronize(self.program.placement.devices)

    def _missing_faults(self, trace: Trace, graph: Graph) -> int:
        """How many more page faults the original took than its ops take here."""
        placement = self._runner.lowered.placement
        in_a_step = (
            trace.recording.page_faults if trace.recording and is_what_was_timed(trace, graph) else None
        )
        recorded = (in_a_step or 0) * graph.step_count
        applies = sys.platform == "linux" and placement.as_recorded and placement.target.type == "cpu"
        [anywhere] = self._peers.combine([bool(applies and recorded)], "max")
        if not anywhere:
            return 0
        eager, own = self._runner.eager.code.function, []
        for _ in range(2):  # The first may have to grow the heap.
            self._prepare()
            before = page_faults()
            eager(self._runner.inputs.tensors)
            own.append(page_faults() - before)
        if not (applies and recorded):
            return 0
        # Resizing counts only the heap's faults, and the ops here take none of those.
        return max(recorded - min(own), 0) if trace.knows.own_run else recorded


class FreshPages:
    """Scratch memory that is written and given back in every step, as a part of the original's heap was."""

    def __init__(self, count: int) -> None:
        self._bytes = count * mmap.PAGESIZE
        self._memory = mmap.mmap(-1, min(self._bytes, _MOST_BYTES), flags=mmap.MAP_PRIVATE)
        self._values = torch.frombuffer(self._memory, dtype=torch.float32)
        if sys.platform == "linux":
            with suppress(OSError):  # A kernel without huge pages.
                self._memory.madvise(mmap.MADV_NOHUGEPAGE)

    def fault(self) -> None:
        for done in range(0, self._bytes, _MOST_BYTES):
            nbytes = min(self._bytes - done, _MOST_BYTES)
            # torch's threads share the faults, as they did in the original's kernels.
            self._values[: nbytes // self._values.itemsize].fill_(1.0)
            self._memory.madvise(mmap.MADV_DONTNEED, 0, nbytes)
