"""The pipeline's stages up to a runner, for benchmarks and tests that run steps themselves."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.measure.settings import place, switches_for, with_recorded_settings
from etreplay.measure.trial import Trial, find_working_program
from etreplay.runtime.machine import configured
from etreplay.runtime.runner import Runner, make_runner
from etreplay.runtime.timing import time_once
from etreplay.trace.job import open_job
from etreplay.transforms.infer.trace import open_trace


@contextmanager
def tried(path: str | Path, **chosen) -> Iterator[Trial]:
    trace = open_trace(open_job(path))
    options = with_recorded_settings(Options(**chosen), trace)
    graph = build_graph(trace, options)
    placement = place(graph, options)
    with configured(options, placement, switches_for(trace, options, placement)):
        yield find_working_program(graph, placement, options, partial(build_graph, trace, options))


@contextmanager
def prepared(path: str | Path, **chosen) -> Iterator[Runner]:
    with (
        tried(path, **chosen) as trial,
        closing(make_runner(trial.program, trial.inputs, Options(**chosen))) as runner,
    ):
        yield runner


def time_step(runner: Runner) -> float:
    """Milliseconds."""
    runner.inputs.restore()
    return time_once(runner.step, runner.program.placement.devices)
