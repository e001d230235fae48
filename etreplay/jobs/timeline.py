"""A job's timeline straight from its files, which needs no torch."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from etreplay.analysis.diff.recorded import Recorded
from etreplay.core.collector import long_lived
from etreplay.core.notice import Notice, once_each
from etreplay.timeline.activity import Account
from etreplay.timeline.explain import accounts_of, required
from etreplay.timeline.model import RankProfile
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.job import Job
from etreplay.trace.model import Recording, Trace


class _Read(NamedTuple):
    """What a comparison keeps of one rank's trace."""

    profile: RankProfile | None
    warnings: list[Notice]
    setup: dict[str, Any]
    recording: Recording | None


def job_accounts(job: Job, ranks: Sequence[int] = ()) -> list[Account]:
    """One for each rank that has a profile."""
    profiles = job.for_each_rank(
        lambda rank: rank_profile(job.read(rank), rank), "Reading", ranks, may_fork=True
    )
    return accounts_of(list(filter(None, profiles)))


@long_lived()
def recorded_side(job: Job) -> Recorded:
    """Raises InputError if it has no timeline."""

    def read(rank: int) -> _Read:
        trace = job.read(rank)
        return _Read(rank_profile(trace, rank), trace.warnings, _setup(trace), trace.recording)

    ranks = job.for_each_rank(read, "Reading", may_fork=True)
    job.forget()
    accounts = accounts_of([each.profile for each in ranks if each.profile])
    side = Recorded(
        job.name, required(accounts, str(job.path), " --by work needs none."), setup=ranks[0].setup
    )
    side.warnings = once_each(chain(job.warnings, *(each.warnings for each in ranks)))
    for recording in (each.recording for each in ranks if each.recording):
        peaks = [
            each.peak_bytes
            for device, each in recording.memory.items()
            if device != "cpu" or len(recording.memory) == 1
        ]
        side.peak_bytes = max([*peaks, side.peak_bytes or 0]) or None
        if not recording.waited and (recording.typical_ms or 0) > (side.unprofiled_ms or 0):
            side.unprofiled_ms, side.samples_ms = recording.typical_ms, recording.samples_ms
    return side


def _setup(trace: Trace) -> dict[str, Any]:
    found: dict[str, Any] = {"ranks": trace.world_size}
    if baseline := trace.baseline:
        found |= {"device": baseline.device, "observer": baseline.source == "kineto+observer"}
        found["record_shapes"] = baseline.has_shapes
        found["with_stack"] = any(step.python_calls for runs in baseline.profiled_steps for step in runs)
    if recording := trace.recording:
        found |= {name: value for name, value in recording.environment.items() if name != "etreplay"}
        found["mode"] = trace.timed_mode or "eager"
    return found
