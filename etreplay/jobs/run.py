"""Running a job: its ranks and its repeats."""

from dataclasses import replace

from etreplay.analysis.doubts import timing_doubts
from etreplay.analysis.merge import merge_repeats
from etreplay.jobs.launch import torchrun_seat
from etreplay.jobs.replay import Replay, check_job
from etreplay.jobs.source import JobSource
from etreplay.jobs.worker import Worker
from etreplay.options import Options
from etreplay.progress import progress
from etreplay.results.model import Result

__all__ = ["check_job", "reports_here", "run_job"]


def reports_here() -> bool:
    """Whether this process is the one that prints and saves the result."""
    seat = torchrun_seat()
    return seat is None or seat.rank == 0


def run_job(source: JobSource, options: Options) -> Result:
    check_job(options)
    if options.dry_run or options.repeats == 1:
        with Replay(source, options) as replay:
            result = _measure(replay, options)
    else:
        result = _in_workers(source, options)
    result.warnings = list(dict.fromkeys([*result.warnings, *timing_doubts(result)]))
    return result


def _in_workers(source: JobSource, options: Options) -> Result:
    results = []
    for repeat in progress(range(options.repeats), "Repeats", unit="process"):
        own = replace(options, profile=None) if repeat else options
        with Worker(source.path, source.kineto, own) as worker:
            results.append(_measure(worker, options))
    return merge_repeats(results) if len(results) > 1 else results[0]


def _measure(replay: Replay | Worker, options: Options) -> Result:
    replay.prepare()
    if not options.dry_run:
        replay.warm_up(options.warmup)
        replay.time(options.iters)
    return replay.result()
