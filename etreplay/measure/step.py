"""Timing a prepared step, and then its ops, its collectives and its memory, each in steps of their own."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from statistics import median, median_low

from etreplay.core.errors import EtreplayError, ReplayError
from etreplay.core.gpu_state import typical_state
from etreplay.core.notice import Notice
from etreplay.core.options import Options
from etreplay.core.recorded import rounded_up
from etreplay.core.text import first_line
from etreplay.graph.model import Graph, Op
from etreplay.measure import reference
from etreplay.measure.describe import collective_rows
from etreplay.measure.held.network import OnNetwork, on_network
from etreplay.measure.held.plan import Held, plan_holds
from etreplay.measure.held.rows import add_held
from etreplay.measure.host_time.original import gap_notices
from etreplay.measure.host_time.whole_step import WholeStepTimer, why_no_whole_step
from etreplay.measure.host_time.work import StepsWork, measure_host_work
from etreplay.measure.laps import add_steps, lap_starts, per_step
from etreplay.measure.loop import Loop
from etreplay.measure.peers import Peers
from etreplay.measure.profile import write_profile
from etreplay.measure.turns import time_in_turns
from etreplay.measure.verify import Verifier
from etreplay.memory.parts import with_measured_peak
from etreplay.memory.plan import plan_memory
from etreplay.program.codegen import failed_instruction
from etreplay.program.model import Program
from etreplay.results.model import ReferenceTurn, Result, StepTime
from etreplay.runtime.profiling import attached_notices, lost_notices, profile_program
from etreplay.runtime.runner import BlockRunner, Runner, left_eager
from etreplay.runtime.timing import host_times, synchronize
from etreplay.timeline.network import NetworkTimes
from etreplay.torch_private.profiler import is_profiling
from etreplay.trace.model import Trace

_OP_TIMING_MS, _MOST_OP_TIMING_STEPS = 2000.0, 9
_TURN_MS, _MOST_TURN_STEPS = 20.0, 20
_MOST_TURNS = 20  # For a fixed count of steps.


class StepTimer:
    """Runs steps together with the other ranks, and keeps this rank's times."""

    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        runner: Runner,
        options: Options,
        peers: Peers,
        setup_s: float,
        host_work: StepsWork | None,
    ) -> None:
        """Without `host_work`, timing a whole step takes a profile in this process first."""
        self._host_work = host_work
        self.trace, self.graph = trace, graph
        self.runner, self.options, self.peers, self.setup_s = runner, options, peers, setup_s
        self.samples_ms: list[float] = []
        self.page_faults: list[int] = []
        self.no_host_time: str | None = None
        self.held: Held | None = None  # Set together with `whole`.
        self.warnings = attached_notices(runner.lowered.on_gpu)
        self.turns: list[ReferenceTurn] = []
        peers.ready()
        self.loop = Loop(runner.program, runner.inputs, peers)
        self._turn_steps, self._whole_first = self.loop.steps_per_run, True
        self._since_reference_ms: list[float] = []
        target = runner.lowered.placement.target
        # Only a result with several repeats can be gated.
        has_reference = options.repeats > 1 and peers.combine([reference.fits(target)], "min")[0]
        self._reference = reference.Reference(target) if has_reference else None

    def run_as_set(self) -> None:
        time_in_turns([self], self.options)

    def warm_up(self, count: int) -> None:
        self._run(count, "Warming up", lead_in=0)
        self.peers.start_together()

    def turn(self) -> list[float]:
        """Whole steps and as many of the ops alone. Returns the former's times, if it has any."""
        whole, count = self.whole, self._turn_steps
        if self.options.iters:
            count = max(count, self.options.iters // _MOST_TURNS)
            count = min(count, self.options.iters - len(self.samples_ms))
        elif whole:
            count = rounded_up(count, whole.cycle_steps)
        # Whichever comes first meets colder caches, so they change places.
        self._whole_first = not self._whole_first
        whole_ms = self.time_whole(count) if self._whole_first else []
        alone_ms = self.time(count)
        taken_ms = whole_ms or self.time_whole(count) or alone_ms
        fitting = math.ceil(_TURN_MS / max(median(taken_ms), 1e-3))
        self._turn_steps = max(min(fitting, _MOST_TURN_STEPS), self.loop.steps_per_run)
        return taken_ms

    def time(self, count: int) -> list[float]:
        """The ops alone. Milliseconds for each of `count` steps, as the slowest rank saw them."""
        if not self.turns:
            self.time_reference()
        runs = len(self.loop.page_faults)
        own_ms = self._run(count, "Timing")
        self.samples_ms += own_ms
        self.page_faults += self.loop.page_faults[runs:]
        self._since_reference_ms += (samples_ms := self.peers.combine(own_ms, "max"))
        if sum(self._since_reference_ms) >= _TURN_MS:
            self.time_reference()
        return samples_ms

    def time_whole(self, count: int) -> list[float]:
        """Likewise for whole steps. Empty if there are none."""
        with _naming_the_op(self.runner):
            return self.whole.time(count) if self.whole else []

    def laps_ms(self) -> list[float] | None:
        """The whole step's parts, if it was timed and has any. A pipeline's ranks need not all have them."""
        starts = lap_starts(self.graph)
        has_laps = self.held and self.peers.combine([bool(starts)], "min")[0]
        return self.whole.laps_ms(starts) if has_laps and self.whole else None

    def time_reference(self) -> None:
        steps_ms, self._since_reference_ms = self._since_reference_ms, []
        if self._reference is None or (self.turns and not steps_ms):
            return
        self.peers.start_together()
        self.turns.append(self._reference.turn(len(steps_ms)))
        if min(steps_ms, default=0.0) < _TURN_MS:
            # So short a step would show that the reference has filled the caches.
            self._run(1, "Warming up", lead_in=0)

    @cached_property
    def whole(self) -> WholeStepTimer | None:
        """Prepared when it is first asked for. If there is none, `no_host_time` says why."""
        trace, graph, options = self.trace, self.graph, self.options
        self.no_host_time = why_no_whole_step(trace, graph, self.peers)
        if self.no_host_time is not None:
            return None
        self.held = plan_holds(trace, graph, self.runner.lowered, options, self._network())
        with _naming_the_op(self.runner):
            work = self._host_work or measure_host_work(
                trace, graph, self.runner.eager, self.runner.inputs, self.peers
            )
            whole = WholeStepTimer(trace, graph, self.runner, self.peers, self.loop, work, self.held.holds)
            if options.warmup:
                whole.warm_up()
        return whole

    def _network(self) -> OnNetwork | None:
        if self.options.network is None:
            return None
        network, calls = NetworkTimes(self.options.network), collective_rows(self.graph, self.peers.groups)
        self.warnings += network.notices(calls)
        return on_network(network, calls, self.trace, self.peers.other_profiles(self.graph.rank))

    def estimated_peak_bytes(self) -> int:
        """Summed over the ranks."""
        program = self.runner.lowered
        return int(self.peers.combine([plan_memory(program).peak[program.placement.target]], "sum")[0])

    def _run(self, count: int, label: str, lead_in: int = 1) -> list[float]:
        with _naming_the_op(self.runner):
            return self.loop.time([self.runner.step], count, label, lead_in)


def with_measurements(result: Result, timer: StepTimer) -> Result:
    timer.time_reference()
    trace, graph = timer.trace, timer.graph
    runner, options, peers, samples_ms = timer.runner, timer.options, timer.peers, timer.samples_ms
    result.step = StepTime(median(samples_ms), [samples_ms], timer.setup_s)
    result.step.page_faults = median_low(timer.page_faults)
    result.step.reference = [timer.turns] if timer.turns else None
    result.warnings += timer.warnings + _not_finite(runner)
    result.gpu_state = typical_state(timer.loop.gauge.readings) if timer.loop.gauge else None
    result.step.restore_ms = timer.loop.restore_ms()
    verifier = Verifier(trace, graph, runner.lowered)
    with _naming_the_op(runner):
        if options.mode == "eager":
            _add_host_times(result, graph, timer)
        peers.time_collectives(result, runner)
        add_steps(result, trace, graph, timer.laps_ms())
        whole = _add_whole_step(result, timer)
        # Whatever profiles comes last: CUPTI stays attached, and would slow what is timed after it.
        if options.profile:
            _write_profile(peers.own_file(options.profile), timer, whole or runner.program)
        if not is_profiling():
            result.memory = with_measured_peak(result.memory, peers.peak_bytes(runner), options.compiles)
            if result.verification and isinstance(runner, BlockRunner):
                runner.verify(result.verification)
            elif result.verification:
                result.warnings += verifier.verify(result.verification, runner, result.ops)
            runner.close()  # An eager step may not fit beside the memory of the graphs.
            # A graph launches the kernels that eager mode does. A fused kernel belongs to no one op.
            if runner.lowered.on_gpu and not options.compiles:
                _add_kernel_times(result, graph, runner, verifier)
    per_step(result, graph.step_count)
    result.plan = runner.plan
    result.warnings += runner.warnings
    for what in left_eager(runner.plan):
        message = f"No op could be {what}, so the step ran eagerly. The breaks say why."
        result.warnings.append(
            Notice("nothing_compiled" if what == "compiled" else "nothing_captured", message)
        )
    return result


def _add_whole_step(result: Result, timer: StepTimer) -> Program | None:
    """Returns its program, if it was timed."""
    result.original.no_host_time = timer.no_host_time
    if not (timer.held and timer.whole):
        return None
    result.whole_step = timer.whole.result()
    add_held(result, timer.graph, timer.held)
    result.warnings += gap_notices(timer.trace, timer.graph)
    return timer.whole.program


def _add_host_times(result: Result, graph: Graph, timer: StepTimer) -> None:
    program, samples_ms = timer.runner.lowered, timer.samples_ms
    affordable = int(_OP_TIMING_MS / max(median(samples_ms), 1e-3))
    [steps] = timer.peers.combine([max(1, min(affordable, len(samples_ms), _MOST_OP_TIMING_STEPS))], "min")
    times = host_times(program, timer.runner.inputs, int(steps))
    for row, op in zip(result.ops, graph.ops, strict=False):  # Rows of missing work come last.
        if op.id in times:
            row.replay_start_us, row.replay_host_us = times[op.id]
            if _runs_on_gpu(op, program):
                row.clock = "device"
            else:
                row.replay_us = row.replay_host_us


def _add_kernel_times(result: Result, graph: Graph, runner: Runner, verifier: Verifier) -> None:
    """Profile each op's kernels, on one stream so that no kernel slows another."""
    program = runner.lowered
    profile = profile_program(program, runner.inputs)
    times, lost = profile.kernel_times(), []
    for row, op in zip(result.ops, graph.ops, strict=False):
        ran = op.id in times and op.id not in program.skipped
        if ran and (times[op.id] != 0 or _runs_on_gpu(op, program)):
            row.replay_us, row.clock = times[op.id], "device"
            if row.replay_us is None:
                lost.append(op.name)
    result.warnings += lost_notices(lost)
    if not result.verification or isinstance(runner, BlockRunner):  # Else they are listed as mismatches.
        result.warnings += verifier.other_kernels(profile)


def _runs_on_gpu(op: Op, program: Program) -> bool:
    return program.on_gpu and (program.placement.moves_cpu or op.uses_gpu)


def _not_finite(runner: Runner) -> list[Notice]:
    bad = set(runner.inputs.not_finite())
    writer = next((each for each in runner.lowered.instructions if bad.intersection(each.writes)), None)
    if writer is None:
        return []
    message = (
        f"With made-up inputs, {writer.op} leaves NaN or infinity in an input. "
        "Every step starts from finite inputs again, but such values can change timings."
    )
    return [Notice("not_finite", message)]


def _write_profile(path: str, timer: StepTimer, program: Program) -> None:
    runner, devices = timer.runner, timer.runner.lowered.placement.devices

    def warm_up() -> None:
        if runner.lowered.on_gpu:
            timer.warm_up(1)  # The profiler may lose the first kernels that it sees.
        runner.inputs.restore()
        timer.peers.start_together()
        synchronize(devices)

    write_profile(path, timer.graph, program, runner.inputs, warm_up)


@contextmanager
def _naming_the_op(runner: Runner) -> Iterator[None]:
    try:
        yield
    except EtreplayError:
        raise
    except Exception as error:  # An operator's own, although the trial run passed.
        failed, program = failed_instruction(error.__traceback__), runner.lowered
        where = f"the replay of {program.path}"
        if failed and not failed.body:
            where = program.describe((failed.awaited or [failed.op])[0])
        raise ReplayError(f"{where} failed: {first_line(error)}") from error
