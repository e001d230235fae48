"""A job's timeline straight from its files, which needs no torch."""

from collections.abc import Callable, Sequence
from typing import Any

from etreplay.analysis.diff.recorded import Recorded
from etreplay.core.notice import once_each
from etreplay.timeline.activity import Account
from etreplay.timeline.explain import accounts_of, required
from etreplay.timeline.model import RankProfile
from etreplay.timeline.profiles import rank_profile
from etreplay.trace.job import Job
from etreplay.trace.model import Trace


def job_accounts(
    job: Job, ranks: Sequence[int] | None = None, on_read: Callable[[Trace], None] = lambda trace: None
) -> list[Account]:
    """One for each rank that has a profile."""

    def read(rank: int) -> RankProfile | None:
        on_read(trace := job.read(rank))
        return rank_profile(trace, rank)

    return accounts_of(list(filter(None, job.for_each_rank(read, "Reading", ranks or ()))))


def recorded_side(job: Job) -> Recorded:
    """Raises InputError if it has no timeline."""
    side = Recorded(job.name, warnings=list(job.warnings))

    def note(trace: Trace) -> None:
        side.warnings += trace.warnings
        side.setup = side.setup or _setup(trace)
        if not (recording := trace.recording):
            return
        peaks = [
            each.peak_bytes
            for device, each in recording.memory.items()
            if device != "cpu" or len(recording.memory) == 1
        ]
        side.peak_bytes = max([*peaks, side.peak_bytes or 0]) or None
        if not recording.waited and (recording.typical_ms or 0) > (side.unprofiled_ms or 0):
            side.unprofiled_ms, side.samples_ms = recording.typical_ms, recording.samples_ms

    side.accounts = required(job_accounts(job, on_read=note), str(job.path), " --by work needs none.")
    side.warnings = once_each(side.warnings)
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
