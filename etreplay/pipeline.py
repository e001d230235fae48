"""The whole pipeline: files -> Trace -> Graph -> Program -> Result, to which the Trace's Timeline adds."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from etreplay.core.options import Options
from etreplay.graph.autograd import is_checkpointed
from etreplay.graph.build import build_graph
from etreplay.graph.model import Graph
from etreplay.measure.describe import describe, with_dry_run
from etreplay.measure.held.choice import check_request, is_like_hardware
from etreplay.measure.host_time.original import ops_after_waits, why_no_gaps
from etreplay.measure.host_time.work import StepsWork, measure_host_work
from etreplay.measure.laps import add_steps
from etreplay.measure.original import profile_of
from etreplay.measure.peers import Alone, Peers
from etreplay.measure.settings import switches_for, with_recorded_settings
from etreplay.measure.step import StepTimer, with_measurements
from etreplay.measure.trial import find_working_program
from etreplay.program.model import Program
from etreplay.program.passes import MODES, run_passes
from etreplay.results.model import Result
from etreplay.runtime.failures import converting_oom_errors
from etreplay.runtime.machine import configured
from etreplay.runtime.runner import make_runner
from etreplay.trace.job import Job
from etreplay.trace.model import Trace
from etreplay.transforms.infer.trace import open_trace

# Calls `host_work_alone` in another process, since a profile of the GPU slows all later launches in its own.
HostProfiler = Callable[[int | None, Options, int | None], StepsWork]


def replay(
    job: Job,
    rank: int | None,
    options: Options,
    peers: Peers | None = None,
    run_steps: Callable[[StepTimer], None] = StepTimer.run_as_set,
    profile_host: HostProfiler | None = None,
) -> Result:
    """Replay one rank in this process. `run_steps` decides when steps run, which `ab` needs to control.

    `profile_host` profiles a GPU replay for its whole step, so that this process is timed unprofiled.
    """
    peers = peers or Alone(job)
    trace = peers.as_launched(open_trace(job, rank, options.step))
    started = time.perf_counter()
    options = with_recorded_settings(options, trace, peers.default_threads)
    graph = build_graph(trace, options)
    placement = peers.place(graph, options)
    is_timed_on_gpu = placement.target.type == "cuda" and not options.dry_run
    host_work = None
    if profile_host and is_timed_on_gpu and not why_no_gaps(trace, graph):
        host_work = profile_host(rank, options, peers.own_gpu)

    with (
        configured(options, placement, switches_for(trace, options, placement)),
        converting_oom_errors(job.path),
    ):
        issuer = peers.connect(graph, placement)
        if check_request(trace, graph, options, partial(peers.combine, reduction="max")):
            issuer = None
        # This calls `lower` on the graph and tries the program, again and again until no op fails.
        reopen = partial(build_graph, trace, options)
        is_like, sharers = is_like_hardware(trace, placement), peers.on_this_machine
        trial = find_working_program(
            graph, placement, options, reopen, issuer, sharers, is_like_hardware=is_like
        )
        trial = trial._replace(program=_with_originals_breaks(trial.program, trace, trial.graph, options))
        if options.dry_run:
            result = with_dry_run(describe(trace, trial, options, peers), trial, options)
            add_steps(result, trace, trial.graph)
        else:
            # The runner calls `run_passes` with the mode's passes, and generates the program's code.
            with closing(make_runner(trial.program, trial.inputs, options)) as runner:
                setup_s = time.perf_counter() - started
                timer = StepTimer(trace, trial.graph, runner, options, peers, setup_s, host_work)
                run_steps(timer)
                result = with_measurements(describe(trace, trial, options, peers), timer)
    # This builds the original's timeline from all ranks' profiles, and adds what it tells.
    return peers.finish(result, profile_of(trace, trial.graph, options))


def host_work_alone(job: Job, rank: int | None, options: Options, own_gpu: int | None) -> StepsWork:
    """Work out one rank's host work from its files, with stand-ins for any collectives.

    `options` are those that `replay` has completed. Unlike `Alone`, plain `Peers` accept a rank without ops.
    """
    trace, peers = open_trace(job, rank, options.step), Peers()
    peers.own_gpu = own_gpu
    graph = build_graph(trace, options)
    placement = peers.place(graph, options)
    with (
        configured(options, placement, switches_for(trace, options, placement)),
        converting_oom_errors(job.path),
    ):
        trial = find_working_program(graph, placement, options, partial(build_graph, trace, options))
        eager = run_passes(trial.program, MODES["eager"])
        return measure_host_work(trace, trial.graph, eager, trial.inputs, peers)


def _with_originals_breaks(program: Program, trace: Trace, graph: Graph, options: Options) -> Program:
    """Regions and graphs must end where the original's host waited, and where its own did."""
    program = replace(program, step_starts=[int(start) for start in list(graph.chosen.values())[1:]])
    if options.mode != "eager" and program.on_gpu:
        program = replace(program, host_waits=ops_after_waits(trace, graph))
    if trace.timed_mode != options.mode:
        return program
    if trace.recording and trace.recording.timed_mode:
        left_eager = frozenset(op.id for op in graph.ops if not op.node.site.compiled)
        # A graph passes only tensors on. And a compiler would merge a checkpoint's two forward passes.
        jointly = not (options.captures or is_checkpointed(graph))
        return replace(program, left_eager=left_eager, compiles_jointly=jointly)
    launches = {op.node.attr("graph"): op.id for op in reversed(graph.ops)}
    return replace(
        program,
        left_eager=frozenset(op.id for op in graph.ops if not op.node.attr("graph")),
        host_waits=sorted({*program.host_waits, *launches.values()}),
        has_recorded_graphs=True,
    )
