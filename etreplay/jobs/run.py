"""Running a job: its ranks, its repeats and its modes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import count

import torch
import torch.distributed as dist

from etreplay.analysis.merge import merge_repeats
from etreplay.analysis.stats import interval_ms
from etreplay.analysis.timing_warnings import timing_warnings
from etreplay.core.errors import DoesNotFitError, InputError, ReplayError
from etreplay.core.options import Options
from etreplay.core.progress import progress
from etreplay.jobs import usage
from etreplay.jobs.helper import helper_for
from etreplay.jobs.ranks import launch
from etreplay.jobs.ranks.whole_job import check_ranks, require_ranks, require_room
from etreplay.jobs.replay import check_job, communicates_alone, replay_here
from etreplay.jobs.worker import ReplayWorker
from etreplay.measure.turns import time_in_turns
from etreplay.pipeline import host_work_alone
from etreplay.results.model import Result, describe_row, lost_ops, step_count
from etreplay.runtime.machine import may_use_gpu
from etreplay.runtime.plugins import has_local_definitions
from etreplay.timeline.network import NetworkTimes
from etreplay.torch_private.profiler import gpu_was_profiled, is_profiling
from etreplay.trace.job import Job
from etreplay.trace.model import uses_gpu

_rounds = count()


def reports_here() -> bool:
    """Whether this process is the one that prints and saves the result."""
    env = launch.torchrun_env()
    return env is None or env.rank == 0


def default_mode(job: Job, device: str | None) -> str:
    """The mode of the original's timed steps, as far as the device allows."""
    mode = job.timed_mode or Options.mode
    if device == "cpu" or not torch.cuda.is_available():
        return mode.removesuffix("cuda-graph").removesuffix("-") or Options.mode
    return mode


def run_job(job: Job, options: Options, is_fresh: bool = False) -> Result:
    """`is_fresh` vouches that this process has never profiled, and will time nothing after this replay."""
    _check(job, options)
    is_fresh = is_fresh and not gpu_was_profiled()
    if _fits_here(job, options) and (is_fresh or not _needs_fresh_process(job, options)):
        with helper_for(job, may_fork=False) as helper:
            # A helper would lack whatever keeps the replay in a process that is not fresh.
            profile_host = helper if is_fresh else partial(host_work_alone, job)
            result = replay_here(job, options, profile_host=None if is_profiling() else profile_host)
    else:
        [result] = _in_workers(job, [options])
    return _finished(result)


def run_modes(job: Job, runs: Sequence[Options], on_result: Callable[[Result], None]) -> bool:
    """Whether the modes were timed in turns, for which all must fit in memory at once.

    `runs` differ only in their mode. Under torchrun, the ranks might not agree on whether they fit.
    """
    if len(runs) > 1 and not runs[0].dry_run and launch.torchrun_env() is None:
        for options in runs:
            _check(job, options)
        # If one mode fails, the others' results are still worth having.
        with suppress(DoesNotFitError, ReplayError):
            for result in _in_workers(job, runs):
                on_result(_finished(result))
            return True
    for options in runs:
        on_result(run_job(job, options, is_fresh=len(runs) == 1))
    return False


def _check(job: Job, options: Options) -> None:
    check_job(options)
    _check_network(job, options)
    if launch.starts_local_ranks(job, options):
        require_room(job)
        check_ranks(job, options)
    elif _seems_whole(job, options):
        require_ranks(job, job.read().world_size)


def _finished(result: Result) -> Result:
    result.step.interval_ms = interval_ms(result.step)
    if result.whole_step:
        result.whole_step.interval_ms = interval_ms(result.whole_step)
        _fit_parts(result, result.whole_step.median_ms)
    result.warnings = list(dict.fromkeys([*result.warnings, *timing_warnings(result)]))
    return result


def _fit_parts(result: Result, step_ms: float) -> None:
    """They were timed in a few steps of their own, which give only their proportions."""
    if total_ms := sum((kind.replay_ms or 0.0) * len(kind.steps) for kind in result.kinds):
        for kind in result.kinds:
            kind.replay_ms = (kind.replay_ms or 0.0) * step_ms * step_count(result) / total_ms
    if (tokens := result.generation) and tokens.first_ms and tokens.next_ms:
        scale = step_ms / (tokens.first_ms + tokens.next_ms * (tokens.tokens - 1))
        tokens.first_ms, tokens.next_ms = tokens.first_ms * scale, tokens.next_ms * scale


def _seems_whole(job: Job, options: Options) -> bool:
    """A job's folder with one file left is a job that lacks ranks, not a request to run one alone."""
    wants_all = options.rank is None and options.ops != "compute" and launch.torchrun_env() is None
    return wants_all and len(job.ranks) == 1 and job.is_folder_of_ranks and not job.read().has_fake_ranks


def _check_network(job: Job, options: Options) -> None:
    if options.network is None:
        return
    NetworkTimes(options.network)
    if launch.is_whole_job(job, options) or launch.env_in_job(options):
        raise InputError(
            f"{job.path}: --network times the collectives of one rank alone, and this would run all ranks. "
            "Add --rank N."
        )


def _fits_here(job: Job, options: Options) -> bool:
    if options.dry_run:
        return True
    if options.repeats > 1 or launch.starts_local_ranks(job, options):
        return False
    if not dist.is_initialized() or options.rank is not None:
        return True
    # The caller's own default group is in the way of the replay's.
    return not (launch.torchrun_env() or communicates_alone(job.read(), options))


def _needs_fresh_process(job: Job, options: Options) -> bool:
    """A profiler slows a GPU's launches for good, and nothing tells whether the caller has ever run one.

    A caller that is profiling now wants to see the replay, and another process would lack its own operators.
    """
    if not may_use_gpu(options) or is_profiling():
        return False
    env = launch.env_in_job(options)
    trace = job.read(env.rank if env else options.rank)
    return bool(options.device or uses_gpu(trace)) and not has_local_definitions(
        node.name for node in trace.nodes
    )


def _in_workers(job: Job, runs: Sequence[Options]) -> list[Result]:
    repeats, quiet = [], runs[0].repeats == 1 or not reports_here()
    torch.cuda.empty_cache()  # The workers may need what this process has cached.
    for repeat in progress(range(runs[0].repeats), "Repeats", unit="process", disable=quiet):
        own = [replace(options, profile=None) if repeat else options for options in runs]
        repeats.append(_one_repeat(job, own))
    return [merge_repeats(own) if len(own) > 1 else own[0] for own in zip(*repeats, strict=True)]


def _one_repeat(job: Job, runs: Sequence[Options]) -> list[Result]:
    workers: list[ReplayWorker] = []
    used: list[usage.Footprint] = []
    with ExitStack() as stack:
        for options in runs:
            env = {launch.ROUND: str(next(_rounds))}
            workers.append(stack.enter_context(ReplayWorker(job.path, job.kineto, options, None, env, True)))
            used.append(usage.footprint(workers[-1].pid, workers[-1].prepare()))
            if len(runs) > 1 and not usage.has_room(used, for_another=len(used) < len(runs)):
                raise DoesNotFitError(f"{job.path}: the modes do not fit in memory together.")
        if len(runs) > 1:
            usage.wait_until_idle([worker.pid for worker in workers])
        time_in_turns(workers, runs[0], usage.SETTLE_SECONDS * (len(runs) > 1))
        return [worker.result() for worker in workers]


def strict_failure(result: Result) -> str | None:
    skipped = lost_ops(result)
    if not skipped:
        return None
    first = skipped[0]
    return (
        f"--strict: {len(skipped)} op(s) of {result.trace.name} were skipped, "
        f"first {describe_row(result, first)}: {first.reason}."
    )


def verify_failure(result: Result) -> str | None:
    mismatches = result.verification.mismatches if result.verification else []
    if not mismatches:
        return None
    first = mismatches[0]
    return (
        f"--verify: {len(mismatches)} mismatch(es) in {result.trace.name}, first the {first.what} of "
        f"{describe_row(result, first)}: recorded {first.recorded}, replayed {first.replayed}."
    )
