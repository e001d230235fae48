"""One rank's replay in this process: prepare it once, then time it."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import median, median_low

from torch.profiler import record_function

from etreplay.errors import EtreplayError, ReplayError
from etreplay.files import writing
from etreplay.graph.build import graph_for, require_ops
from etreplay.host import page_faults
from etreplay.options import Options
from etreplay.program.build import build_program, refuse_outside_access, with_collectives
from etreplay.program.lifetimes import MemoryPlan, plan_memory
from etreplay.program.model import Fixes, Program
from etreplay.progress import progress
from etreplay.results.collector import collector_paused
from etreplay.results.model import Memory, Result, StepTime, TraceInfo, Verification
from etreplay.results.notice import Notice
from etreplay.runtime import describe, machine, modes
from etreplay.runtime.collective_rows import collective_rows
from etreplay.runtime.inputs import Inputs, count_inputs
from etreplay.runtime.op_times import add_host_times, add_kernel_times
from etreplay.runtime.peers import Alone, Peers
from etreplay.runtime.profiling import attached_notices, make_profiler
from etreplay.runtime.rehearsal import Findings, first_line, rehearse
from etreplay.runtime.runner import Runner
from etreplay.runtime.staged import compiles
from etreplay.runtime.timing import synchronize, time_once
from etreplay.torch_private.fake import fake_tensors
from etreplay.torch_private.profiler import exported, is_profiling
from etreplay.trace.model import Trace

_MOST_REHEARSALS = 50
_OP_TIMING_SECONDS = 2.0


class Session:
    """Use it as `with session.prepared(): ...`, within which torch is set up for the replay."""

    def __init__(self, trace: Trace, options: Options, peers: Peers | None = None) -> None:
        self._started = time.perf_counter()
        self.options = machine.with_recorded_settings(options, trace)
        self.peers = peers or Alone()
        self.graph = graph_for(trace, self.options)
        refuse_outside_access(self.graph)
        if peers is None:
            require_ops(self.graph)
        self.placement = machine.place(self.graph, self.options, self.peers.own_gpu)
        self._on_gpu = self.placement.target.type == "cuda" and not self.options.dry_run
        self._attached = attached_notices(self._on_gpu)
        self.fixes = Fixes()
        self._setup_s: float | None = None
        self._page_faults: list[int] = []
        self.program: Program
        self.memory: MemoryPlan
        self.inputs: Inputs
        self.runner: Runner
        self._findings: Findings

    @contextmanager
    def prepared(self) -> Iterator[Session]:
        switches = machine.recorded_switches(self.graph.trace)
        with machine.configured(self.options, self.placement, switches), ExitStack() as stack:
            communicator = self.peers.connect(self.graph, self.placement)
            self._rehearse()
            if self.options.dry_run:
                self.memory = plan_memory(with_collectives(self.program, self.fixes))
            else:
                if communicator is not None:
                    self.program = build_program(self.graph, self.placement, self.fixes, communicator)
                    self.memory = plan_memory(self.program)
                    del self.inputs
                    self.inputs = Inputs(self.program, self.options.seed)
                    if self.options.verify:
                        self.inputs.restore()
                        self._findings = rehearse(self.program, self.inputs, Fixes())
                self.runner = modes.make_runner(self.program, self.inputs, self.options)
                stack.callback(self.runner.close)
                self._setup_s = time.perf_counter() - self._started
            yield self

    def _rehearse(self) -> None:
        """Build the program, and again after each finding. No rank needs another for this."""
        options, fixes = self.options, self.fixes
        for _ in range(_MOST_REHEARSALS):
            opened = len(fixes.opened)
            self.program = build_program(self.graph, self.placement, fixes)
            self.memory = plan_memory(self.program)
            if not options.dry_run:
                machine.check_fits(self.program, self.memory, self.peers.on_this_machine)
            with fake_tensors() if options.dry_run else nullcontext():
                self.inputs = Inputs(self.program, options.seed, filled=not options.dry_run)
                if not options.dry_run:
                    self.inputs.restore()
                self._findings = rehearse(self.program, self.inputs, fixes, fake=options.dry_run)
            if not self._findings.needs_another:
                return
            del self.inputs
            if len(fixes.opened) > opened:
                self.graph = graph_for(self.graph.trace, options, fixes.opened)
        raise ReplayError(
            f"{self.graph.trace.path}: ops kept failing, {len(fixes.failed)} so far. "
            "See them with --dry-run, and leave them out with --skip."
        )

    def time_steps(self, count: int, label: str = "Timing") -> list[float]:
        """Milliseconds for each of `count` steps."""
        samples = []
        with collector_paused(), self._naming_the_culprit():
            for _ in progress(range(count), label, unit="step"):
                self.inputs.restore()
                self.peers.line_up()
                faults_before = page_faults()
                samples.append(time_once(self.runner.step, self.placement.devices))
                self._page_faults.append(page_faults() - faults_before)
        return samples

    def result(self, samples_ms: list[float]) -> Result:
        """The result for these steps, after the untimed passes that look at ops and memory."""
        result = self._untimed_result()
        if self.options.dry_run:
            result.plan = modes.dry_plan(self.program, self.options)
        else:
            self._measure(result, samples_ms)
        result.ops += describe.missing_rows(self.graph)
        return result

    def _measure(self, result: Result, samples_ms: list[float]) -> None:
        result.step = StepTime(median(samples_ms), [samples_ms], self._setup_s)
        result.step.page_faults = median_low(self._page_faults[-len(samples_ms) :])
        result.warnings += self._attached + self._not_finite()
        with self._naming_the_culprit():
            affordable = int(_OP_TIMING_SECONDS * 1e3 / max(median(samples_ms), 1e-3))
            add_host_times(result, self.runner, self.peers.least(max(1, min(affordable, len(samples_ms), 9))))
            self.peers.add_measurements(result, self.program, self.runner)
            # Whatever profiles comes last: CUPTI stays attached, and would slow what is timed after it.
            if not is_profiling():
                result.memory.peak_bytes = self.peers.peak_bytes(self.runner)
                # A graph launches the kernels that eager mode does. A fused kernel belongs to no one op.
                if self._on_gpu and not compiles(self.options.mode):
                    add_kernel_times(result, self.runner)
                if result.verification:
                    self.runner.verify(result.verification)
            if self.options.profile:
                self._write_profile(self.peers.own_file(self.options.profile))
        result.plan = self.runner.plan
        result.warnings += self.runner.warnings

    def _untimed_result(self) -> Result:
        program, graph, options = self.program, self.graph, self.options
        trace, target, memory = graph.trace, self.placement.target, self.memory
        settings = options.settings() | {
            "device": target.type,
            "verify": options.verify,
            "dry_run": options.dry_run,
        }
        result = Result(
            TraceInfo(trace.name, trace.digest, trace.world_size, graph.step),
            machine.environment(target),
            settings,
            describe.coverage(program),
            memory=Memory(None, memory.peak[target], memory.inputs[target]),
            original=describe.original(graph),
            inputs=count_inputs(program),
            ops=describe.op_rows(program, memory),
            collectives=collective_rows(graph, self.peers.groups),
        )
        result.warnings += [*trace.warnings, *graph.warnings, *program.warnings, *self.peers.notices(graph)]
        result.warnings += describe.selection_notices(graph)
        result.warnings += machine.placement_notices(self.placement, options)
        result.warnings += machine.tf32_notices(trace, self.placement, options)
        if options.verify:
            has_strides = any(value.strides for op in graph.ops for value in op.tensors)
            compared = ["strides"] * (has_strides and self.placement.as_recorded) + ["scalars"]
            checks = ["shapes", "dtypes"] + compared * (not options.dry_run)
            mismatches = self.fixes.mismatches + self._findings.mismatches
            result.verification = Verification(mismatches, self._findings.scalars, checks)
        elif differing := self.fixes.mismatches:
            message = (
                f"{len(differing)} result(s) had another shape or dtype than recorded, first at node "
                f"{differing[0].node} ({differing[0].name}); made-up tensors stood in. --verify lists them."
            )
            result.warnings.append(Notice("results_differ", message))
        return result

    def _not_finite(self) -> list[Notice]:
        bad = set(self.inputs.not_finite())
        writer = next((each for each in self.program.instructions if bad.intersection(each.writes)), None)
        if writer is None:
            return []
        message = (
            f"With made-up inputs, node {writer.op.id} ({writer.op.name}) leaves NaN or infinity in an "
            "input. Every step starts from finite inputs again, but such values can change timings."
        )
        return [Notice("not_finite", message)]

    def _write_profile(self, path: str) -> None:
        profiler = make_profiler(self._on_gpu, record_shapes=True)
        profiler.prepare_trace()
        if self._on_gpu:
            self.time_steps(1)  # Left out of the file. The profiler may lose the first kernels that it sees.
        self.inputs.restore()
        self.peers.line_up()
        synchronize(self.placement.devices)
        profiler.start_trace()
        try:
            with record_function("ProfilerStep#0"):
                self.runner.step()
                synchronize(self.placement.devices)
        finally:
            profiler.stop_trace()
        with writing(path) as stream, exported(profiler) as profile, profile.open("rb") as content:
            shutil.copyfileobj(content, stream)

    @contextmanager
    def _naming_the_culprit(self) -> Iterator[None]:
        try:
            yield
        except EtreplayError:
            raise
        except Exception as error:  # An operator's own, after a rehearsal that passed.
            culprit = self.runner.culprit(error)
            ops = (culprit.awaited or [culprit.op]) if culprit else []
            where = self.program.describe(ops[0]) if ops else f"the replay of {self.graph.trace.path}"
            raise ReplayError(f"{where} failed: {first_line(error)}") from error
