"""This process's part in a job: the whole of it, or one rank."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from itertools import count
from typing import Any

import torch.distributed as dist

from etreplay.analysis.breakdown.bandwidth import fill_bandwidth
from etreplay.core.errors import InputError
from etreplay.core.notice import once_each
from etreplay.core.options import Options
from etreplay.jobs.helper import helper_for
from etreplay.jobs.ranks import launch, whole_job
from etreplay.jobs.ranks.launch import RankEnv
from etreplay.jobs.ranks.local import replay_on_local_ranks
from etreplay.jobs.ranks.rank import Ranks
from etreplay.jobs.serve import Parent
from etreplay.measure.step import StepTimer
from etreplay.operators import traits
from etreplay.pipeline import HostProfiler, replay
from etreplay.results.model import Result
from etreplay.runtime.machine import check_device
from etreplay.runtime.plugins import set_up_process
from etreplay.runtime.runner import check_mode
from etreplay.trace.job import Job, open_job
from etreplay.trace.loop import default_steps
from etreplay.trace.model import Trace
from etreplay.trace.steps import labelled_steps

_rounds = count()


def check_job(options: Options) -> None:
    check_device(options)
    check_mode(options)


def communicates_alone(trace: Trace, options: Options) -> bool:
    """Whether this is a whole job of one rank, whose collectives can be issued for real."""
    if trace.world_size > 1 or not trace.groups or options.dry_run or options.rank is not None:
        return False
    return any(node.name.startswith(traits.C10D) for node in trace.nodes)


def replay_here(
    job: Job,
    options: Options,
    run_steps: Callable[[StepTimer], None] = StepTimer.run_as_set,
    env: RankEnv | None = None,
    store: Any = None,
    profile_host: HostProfiler | None = None,
) -> Result:
    """The whole job's result. Without `env`, this process has the rank that torchrun gave it, if any."""
    env = env or launch.env_in_job(options)
    if env:
        with _as_rank(job, options, env, store or _torchrun_store(options.timeout)) as ranks:
            _set_up(options)
            _check_size(job, env, is_local=store is not None)
            if options.step is None and env.local_size < env.world_size:
                job, options = _on_one_step(job, options, env, ranks)
            result = replay(job, env.rank, options, ranks, run_steps, profile_host)
    else:
        _set_up(options)
        result = _replay_without_launcher(job, options, run_steps, profile_host)
    fill_bandwidth(result)
    result.warnings = once_each([*job.warnings, *result.warnings])
    return result


def serve_replay(
    parent: Parent,
    path: str,
    kineto: str | None,
    options: Options,
    whole_step: bool,
    env: RankEnv | None = None,
    port: int = 0,
) -> Result | None:
    """The task of a ReplayWorker, and with `env` that of each rank which it starts."""
    job, run_steps = open_job(path, kineto, options.step), partial(_run_steps_as_asked, parent)
    if not env and launch.starts_local_ranks(job, options):
        return replay_on_local_ranks(parent, job, options, whole_step)
    with helper_for(job, may_fork=options.device != "cpu") if whole_step else nullcontext() as profile_host:
        store = env and dist.TCPStore(launch.LOOPBACK, port, timeout=timedelta(seconds=60))
        result = replay_here(job, options, run_steps, env, store, profile_host)
    return None if env and env.rank else result


def _run_steps_as_asked(parent: Parent, timer: StepTimer) -> None:
    parent.send(timer.estimated_peak_bytes())
    runs = {"warm-up": timer.warm_up, "timed": timer.time, "whole": timer.time_whole}
    while (steps := parent.receive()) is not None:
        if steps.kind == "turn":
            parent.send(timer.turn())
        else:
            times_ms = runs[steps.kind](steps.number)
            parent.send(times_ms and [ms / timer.graph.step_count for ms in times_ms])


def _on_one_step(job: Job, options: Options, env: RankEnv, ranks: Ranks) -> tuple[Job, Options]:
    trace = job.read(env.rank)
    sizes = labelled_steps(trace)
    own = default_steps(trace, sizes)
    steps = ranks.leading_steps(own)
    if steps in (own, []) or not (sizes.keys() >= set(steps) or job.has_other_steps):
        return job, options
    if len(steps) > 1:
        job = job.with_step(steps[0])
        job.read(env.rank).job_steps = job.steps = steps
        return job, options
    return job.with_step(steps[0]), replace(options, step=steps[0])


def _set_up(options: Options) -> None:
    check_job(options)
    set_up_process(options)


def _replay_without_launcher(
    job: Job, options: Options, run_steps: Callable[[StepTimer], None], profile_host: HostProfiler | None
) -> Result:
    if options.dry_run and launch.is_whole_job(job, options):
        return whole_job.dry_run(job, options)
    if not communicates_alone(job.read(options.rank), options):
        return replay(job, options.rank, options, None, run_steps, profile_host)
    with _on_loopback(), _as_rank(job, options, RankEnv(), dist.HashStore()) as ranks:
        return replay(job, None, options, ranks, run_steps, profile_host)


@contextmanager
def _as_rank(job: Job, options: Options, env: RankEnv, store: Any) -> Iterator[Ranks]:
    ranks = Ranks(job, options, env, store)
    with ExitStack() as stack:
        # SystemExit is a worker's orderly end.
        stack.push(lambda kind, *_: ranks.close(failed=kind not in (None, SystemExit)))
        with ranks.failures.sharing_failure(str(job.path)):
            yield ranks


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Afterwards the process is as it was, which matters in a notebook."""
    with ExitStack() as undo:
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch.distributed puts in its own.
        for name in launch.INTERFACE_VARIABLES:
            if name not in os.environ:
                os.environ[name] = launch.LOOPBACK_INTERFACE
                undo.callback(os.environ.pop, name)
        yield


def _check_size(job: Job, env: RankEnv, is_local: bool) -> None:
    size = max(job.ranks) + 1
    if size <= env.world_size:
        trace = job.read(env.rank)
        size = trace.world_size if trace.groups else max(trace.world_size, env.world_size)
        if size > env.world_size and is_local:
            whole_job.require_ranks(job, size)
    if size != env.world_size:
        raise InputError(
            f"{job.path}: the job has {size} rank(s), but {env.world_size} processes were started. "
            "Start one for each rank."
        )


def _torchrun_store(timeout: float) -> Any:
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"etreplay/{restart}/{os.environ.get(launch.ROUND, '')}/{next(_rounds)}"
    return dist.PrefixStore(prefix, _connect(timeout))


@cache
def _connect(timeout: float) -> Any:
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
