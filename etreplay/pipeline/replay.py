"""The whole pipeline: files -> Trace -> Graph -> Program -> Result."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from etreplay.graph.build import build_graph
from etreplay.graph.host_gaps import why_no_gaps
from etreplay.inference.trace import with_dataflow
from etreplay.options import Options
from etreplay.pipeline.describe import describe, with_dry_run
from etreplay.pipeline.host_work import Elsewhere
from etreplay.pipeline.measure import StepTimer, with_measurements
from etreplay.pipeline.peers import Alone, Peers
from etreplay.pipeline.settings import cut_as_recorded, switches_for, with_recorded_settings
from etreplay.pipeline.trial import find_working_program
from etreplay.results.model import Result
from etreplay.runtime.failures import converting_oom_errors
from etreplay.runtime.machine import configured
from etreplay.runtime.runner import make_runner
from etreplay.trace.job import Job


def replay(
    job: Job,
    rank: int | None,
    options: Options,
    peers: Peers | None = None,
    run_steps: Callable[[StepTimer], None] = StepTimer.run_as_set,
    elsewhere: Elsewhere | None = None,
) -> Result:
    """Replay one rank in this process. `run_steps` decides when steps run, which `ab` needs to control.

    `elsewhere` profiles a GPU replay for its whole step, so that this process is timed unprofiled.
    """
    peers = peers or Alone()
    trace = peers.as_launched(with_dataflow(job.read(rank)))
    started = time.perf_counter()
    options = with_recorded_settings(options, trace, peers.default_threads)
    graph = build_graph(trace, options)
    placement = peers.place(graph, options)
    is_timed_on_gpu = placement.target.type == "cuda" and not options.dry_run
    host_work = None
    if elsewhere and is_timed_on_gpu and not why_no_gaps(trace, graph):
        host_work = elsewhere(rank, options, peers.own_gpu)

    with (
        configured(options, placement, switches_for(trace, options, placement)),
        converting_oom_errors(job.path),
    ):
        issuer = peers.connect(graph, placement)
        # Lower the graph to a program and try it, again and again until no op fails.
        reopen = partial(build_graph, trace, options)
        trial = find_working_program(graph, placement, options, reopen, issuer, peers.on_this_machine)
        trial = trial._replace(program=cut_as_recorded(trial.program, trace, trial.graph, options))
        if options.dry_run:
            return with_dry_run(describe(trace, trial, options, peers), trial, options)

        # The runner applies the mode's passes to the program, and generates its code.
        with closing(make_runner(trial.program, trial.inputs, options)) as runner:
            timer = StepTimer(
                trace, trial.graph, runner, options, peers, time.perf_counter() - started, host_work
            )
            run_steps(timer)
            return with_measurements(describe(trace, trial, options, peers), timer)
