"""Timing the whole step: the ops, with the original's host work between them."""

import sys
import time
from collections.abc import Callable
from statistics import median

from etreplay.graph.host_gaps import autograd_nodes, ops_with_hooks, original_gaps, waiting_ops, why_no_gaps
from etreplay.graph.model import Graph
from etreplay.host import page_faults
from etreplay.pipeline.peers import Peers
from etreplay.program.codegen import generate
from etreplay.program.passes import MODES, run_passes
from etreplay.program.passes.host_time import host_time_us, spend_host_time
from etreplay.progress import progress
from etreplay.results.collector import collector_paused
from etreplay.results.model import WholeStep
from etreplay.runtime.host_work import host_work, rough_host_work, small_ops, without_python_tracing
from etreplay.runtime.own_gaps import own_gaps
from etreplay.runtime.page_faults import FreshPages
from etreplay.runtime.profiling import device_busy_us
from etreplay.runtime.runner import Runner
from etreplay.runtime.timing import synchronize, time_once
from etreplay.torch_private.profiler import is_profiling
from etreplay.trace.model import Trace

# The replay is profiled for as many steps as these allow, and at least for one.
_MOST_PROFILED_STEPS, _PROFILED_MS, _PROFILED_OPS = 3, 2000.0, 6000


def why_no_whole_step(trace: Trace, graph: Graph, peers: Peers) -> str | None:
    """The ranks time it together or not at all."""
    reason = why_no_gaps(trace, graph)
    if not reason and is_profiling():
        reason = "it takes the profiler, which the calling program is using"
    [anywhere] = peers.combine([bool(reason)], "max")
    return reason or ("the profile of another rank is not usable" if anywhere else None)


class WholeStepTimer:
    """Making one profiles the replay. Every rank must make one, and call it as the others do."""

    def __init__(self, trace: Trace, graph: Graph, runner: Runner, peers: Peers, step_ms: float) -> None:
        assert trace.baseline is not None
        self._runner, self._peers = runner, peers
        self._samples_ms: list[float] = []
        self._fault_samples_ms: list[float] = []
        # In every mode the original is held against eager mode, which makes the same calls.
        eager = run_passes(runner.lowered, MODES["eager"])
        self._faults = self._missing_faults(trace, graph, generate(eager).function)
        self._pages = FreshPages(self._faults) if self._faults else None

        affordable = min(_PROFILED_MS / max(step_ms, 1e-3), _PROFILED_OPS / max(len(graph.ops), 1))
        [steps] = peers.combine([max(1, min(int(affordable), _MOST_PROFILED_STEPS))], "min")
        with collector_paused():
            ops, original = (
                [op.id for op in graph.ops],
                without_python_tracing(original_gaps(trace, graph), eager.on_gpu),
            )
            paused = spend_host_time(eager, rough_host_work(ops, original))
            own, costs = own_gaps(
                paused, self._run, self._prepare, int(steps), waiting_ops(graph), trace.baseline.has_shapes
            )
            small = small_ops(eager, is_resized=bool(trace.resized))
            work = host_work(small, autograd_nodes(graph), ops_with_hooks(graph), original, own, costs)
        self.program = spend_host_time(runner.program, work)
        self._function = generate(self.program).function

    def time(self, count: int, keep: bool = True) -> list[float]:
        """Milliseconds for each of `count` steps, as the slowest rank saw them."""
        samples_ms = []
        with collector_paused():
            for _ in progress(range(count), "Timing whole steps", unit="step"):
                self._prepare()
                samples_ms.append(time_once(self._step, self.program.placement.devices))
        if keep:
            self._samples_ms += samples_ms
        return self._peers.combine(samples_ms, "max")

    def result(self) -> WholeStep:
        whole = WholeStep(
            median(self._samples_ms), [self._samples_ms], host_ms=host_time_us(self.program) / 1e3
        )
        if self._pages:
            whole.page_faults, whole.page_fault_ms = self._faults, median(self._fault_samples_ms)
        if self.program.on_gpu and (busy_us := device_busy_us(self._step_to_its_end, self._prepare)):
            whole.device_busy_ms = busy_us / 1e3
        return whole

    def _prepare(self) -> None:
        self._runner.inputs.restore()
        synchronize(self._runner.lowered.placement.devices)
        self._peers.start_together()

    def _run(self, function: Callable) -> None:
        function(self._runner.inputs.tensors)

    def _step(self) -> None:
        if self._pages:
            start = time.perf_counter()
            self._pages.fault()
            self._fault_samples_ms.append((time.perf_counter() - start) * 1e3)
        self._run(self._function)

    def _step_to_its_end(self) -> None:
        self._runner.step()
        synchronize(self.program.placement.devices)

    def _missing_faults(self, trace: Trace, graph: Graph, eager: Callable) -> int:
        """How many more page faults the original took than its ops take here."""
        placement = self._runner.lowered.placement
        recorded = trace.recording.page_faults if trace.recording and graph.subgraph is None else None
        applies = sys.platform == "linux" and placement.as_recorded and placement.target.type == "cpu"
        [anywhere] = self._peers.combine([bool(applies and recorded)], "max")
        own = []
        for _ in range(2 if anywhere else 0):  # The first may have to grow the heap.
            self._prepare()
            before = page_faults()
            self._run(eager)
            own.append(page_faults() - before)
        if not (applies and recorded):
            return 0
        return recorded if trace.resized else max(recorded - min(own), 0)  # Resizing counts only the heap's.
