"""What one process can do for a job of any number of ranks: check it, and dry-run it."""

import hashlib
from dataclasses import replace

import psutil
import torch

from etreplay.analysis.merge import merge_ranks
from etreplay.core.collectives import Agreement
from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.core.text import name_ranks
from etreplay.graph.build import build_graph, require_ops
from etreplay.graph.collectives.agreement import agree
from etreplay.graph.collectives.schedule import schedule_of
from etreplay.measure.original import add_timeline
from etreplay.measure.peers import Peers
from etreplay.measure.settings import place
from etreplay.memory.peak import free_memory
from etreplay.pipeline import replay
from etreplay.program.placement import CPU, Placement
from etreplay.results.model import Result
from etreplay.runtime import plugins
from etreplay.timeline.model import RankProfile
from etreplay.trace.job import Job
from etreplay.transforms.infer.dataflow import DistinctCalls
from etreplay.transforms.infer.trace import open_trace

_OTHER_WAYS = "replay one rank with --rank N, check all with --dry-run, or use more machines with torchrun"
_PROCESS_BYTES = 100 << 20  # Less than any rank needs for itself, before it has a tensor.


def check_ranks(job: Job, options: Options) -> Agreement:
    """Raises InputError if a rank is missing, or if the ranks would hang."""
    plugins.load_modules(options.imports)
    require_ranks(job, max(job.ranks) + 1)
    schedules, empty, known = {}, [], DistinctCalls()

    def add(rank: int) -> None:
        graph = build_graph(open_trace(job, rank, options.step, known=known), options)
        require_ranks(job, graph.world_size)
        if not options.dry_run and not rank:
            require_gpus(job, place(graph, options), options, len(job.ranks))
        schedules[rank] = schedule_of(graph)
        empty.extend([] if graph.ops else [graph])

    job.for_each_rank(add, "Checking ranks")
    if len(empty) == len(job.ranks):
        require_ops(empty[-1])
    return agree(schedules, str(job.path))


def require_ranks(job: Job, world_size: int) -> None:
    if world_size > len(job.ranks):
        missing = sorted(set(range(world_size)) - set(job.ranks))
        raise InputError(
            f"{job.path}: the job has {world_size} ranks, but there is no trace of {name_ranks(missing)}. "
            "Add what is missing, or replay one rank alone with --rank N."
            + "".join(f"\n{message}" for message in job.unreadable[:3])
        )


def require_gpus(job: Job, placement: Placement, options: Options, ranks: int) -> None:
    if placement.target.type == "cuda" and first_gpu(options) + ranks > torch.cuda.device_count():
        raise InputError(
            f"{job.path}: {ranks} ranks need a GPU each, and this machine has "
            f"{torch.cuda.device_count() - first_gpu(options)} to use. Use --device cpu, {_OTHER_WAYS}."
        )


def require_room(job: Job) -> None:
    """Before starting a process for each rank."""
    free = min(free_memory(CPU), psutil.virtual_memory().available)
    if len(job.ranks) * _PROCESS_BYTES > free:
        raise InputError(
            f"{job.path}: {len(job.ranks):,} processes, one for each rank, do not fit in the "
            f"{free / 2**30:,.1f} GiB of memory that is free. You can {_OTHER_WAYS}."
        )


def first_gpu(options: Options) -> int:
    return torch.device(options.device or "cuda").index or 0


class _InTurn(Peers):
    """The ranks of a dry run, one after another in this process."""

    def __init__(self) -> None:
        self.finished: list[tuple[Result, RankProfile | None]] = []

    def finish(self, result: Result, profile: RankProfile | None) -> Result:
        self.finished.append((result, profile))
        return result


def dry_run(job: Job, options: Options) -> Result:
    agreement, peers = check_ranks(job, options), _InTurn()

    def add(rank: int) -> None:
        peers.groups = agreement.groups_of(rank)
        replay(job, rank, options, peers)

    job.for_each_rank(add, "Checking ops")
    result = merge_job(peers.finished)
    result.warnings += agreement.warnings
    return result


def merge_job(ranks: list[tuple[Result, RankProfile | None]]) -> Result:
    results = [result for result, _ in ranks]
    merged = merge_ranks(results)
    if len(results) > 1:
        digest = hashlib.sha256(" ".join(result.trace.digest for result in results).encode())
        merged.trace = replace(merged.trace, digest=digest.hexdigest()[: len(merged.trace.digest)])
    return add_timeline(merged, [profile for _, profile in ranks])
