"""A job's timeline straight from its files, which needs no torch."""

from collections.abc import Sequence

from etreplay.core.progress import progress
from etreplay.timeline.activity import Account
from etreplay.timeline.explain import accounts_of
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.job import Job


def job_accounts(job: Job, ranks: Sequence[int] | None = None) -> list[Account]:
    """One for each rank that has a profile."""
    each_rank = progress(ranks or job.ranks, "Reading", unit="rank")
    return accounts_of([profile for rank in each_rank if (profile := rank_profile(job.read(rank), rank))])
