"""Running a job: its ranks and its repeats."""

from dataclasses import replace
from itertools import count

import torch.distributed as dist

from etreplay.analysis.doubts import timing_doubts
from etreplay.analysis.merge import merge_repeats
from etreplay.jobs import launch
from etreplay.jobs.replay import Replay, check_job, communicates_alone
from etreplay.jobs.source import JobSource
from etreplay.jobs.whole_job import check_ranks, require_ranks, require_room
from etreplay.jobs.worker import Worker
from etreplay.options import Options
from etreplay.progress import progress
from etreplay.results.model import Result
from etreplay.runtime.machine import may_use_gpu

__all__ = ["check_job", "reports_here", "run_job"]

_rounds = count()


def reports_here() -> bool:
    """Whether this process is the one that prints and saves the result."""
    seat = launch.torchrun_seat()
    return seat is None or seat.rank == 0


def run_job(source: JobSource, options: Options, one_of_several: bool = False) -> Result:
    """On a GPU, each of several replays gets a fresh process, which no profiler has slowed down."""
    check_job(options)
    if launch.needs_crew(source, options):
        require_room(source)
        check_ranks(source, options)
    elif _seems_whole(source, options):
        require_ranks(source, source.read(source.ranks[0]).world_size)
    if _fits_here(source, options) and not (one_of_several and may_use_gpu(options)):
        with Replay(source, options) as replay:
            result = _measure(replay, options)
    else:
        result = _in_workers(source, options)
    result.warnings = list(dict.fromkeys([*result.warnings, *timing_doubts(result)]))
    return result


def _seems_whole(source: JobSource, options: Options) -> bool:
    """A job's folder with one file left is a job that lacks ranks, not a request to run one alone."""
    wants_all = options.rank is None and options.ops != "compute" and launch.torchrun_seat() is None
    return wants_all and len(source.ranks) == 1 and source.is_folder_of_ranks


def _fits_here(source: JobSource, options: Options) -> bool:
    if options.dry_run:
        return True
    if options.repeats > 1 or launch.needs_crew(source, options):
        return False
    if not dist.is_initialized() or options.rank is not None:
        return True
    # The caller's own default group is in the way of the replay's.
    return not (launch.torchrun_seat() or communicates_alone(source.read(source.ranks[0]), options))


def _in_workers(source: JobSource, options: Options) -> Result:
    results, quiet = [], options.repeats == 1 or not reports_here()
    for repeat in progress(range(options.repeats), "Repeats", unit="process", disable=quiet):
        own = replace(options, profile=None) if repeat else options
        with Worker(source.path, source.kineto, own, env={launch.ROUND: str(next(_rounds))}) as worker:
            results.append(_measure(worker, options))
    return merge_repeats(results) if len(results) > 1 else results[0]


def _measure(replay: Replay | Worker, options: Options) -> Result:
    replay.prepare()
    if not options.dry_run:
        replay.warm_up(options.warmup)
        replay.time(options.iters)
    return replay.result()
