"""The process that profiles a GPU replay for its host work, so that the one which times it never has to.

Once CUPTI has been attached to a process, it slows every launch there.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from etreplay.core.options import Options
from etreplay.jobs.serve import Parent
from etreplay.jobs.worker import Worker
from etreplay.measure.host_time.work import StepsWork
from etreplay.pipeline import HostProfiler, host_work_alone
from etreplay.runtime.plugins import set_up_process
from etreplay.trace.job import Job, open_job


@contextmanager
def helper_for(job: Job, may_fork: bool) -> Iterator[HostProfiler]:
    """A function that asks a helper process, once.

    Forking saves the helper its imports, but must be done before this process uses CUDA.
    """
    with ExitStack() as stack:

        def start(fork: bool) -> Worker:
            return stack.enter_context(
                Worker(f"{__name__}:serve", (job.path, job.kineto), nested=True, fork=fork)
            )

        def ask(rank: int | None, options: Options, own_gpu: int | None) -> StepsWork:
            with forked or start(fork=False) as worker:  # Its memory is free again once it has gone.
                worker.send((rank, options, own_gpu))
                return worker.receive("profiling the replay")

        can_fork = may_fork and sys.platform == "linux" and torch.backends.cuda.is_built()
        forked = start(fork=True) if can_fork else None
        yield ask


def serve(parent: Parent, path: str, kineto: str | None) -> StepsWork:
    rank, options, own_gpu = parent.receive()
    set_up_process(options)
    return host_work_alone(open_job(path, kineto, options.step), rank, options, own_gpu)
