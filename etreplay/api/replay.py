"""Replaying from Python."""

from typing import Any

from etreplay.api.result import Result, public_result
from etreplay.api.trace import Trace, job_of
from etreplay.errors import ReplayError
from etreplay.files import StrPath, check_outputs
from etreplay.options import Options


def replay(trace: Trace | StrPath, *, kineto: StrPath | None = None, **options: Any) -> Result:
    """Replay one step and time it.

    The options are those of the command line: `mode`, `device`, `iters`, `warmup`, `repeats`, `threads`,
    `seed`, `tf32`, `cudnn_benchmark`, `step`, `subgraph`, `ops`, `skip`, `imports`, `trust_kernels`,
    `verify`, `dry_run`, `strict`, `rank`, `timeout` and `profile`.

    Raises InputError for bad input, and ReplayError if the replay fails or `strict` finds a skipped op.
    What `verify` finds is in `result.verification`.
    """
    from etreplay.jobs.launch import profile_paths
    from etreplay.jobs.run import run_job, strict_failure

    settings = Options(**options)
    check_outputs([settings.profile])
    source = job_of(trace, kineto)
    inputs = [path.absolute() for path in (*source.inputs, *settings.imported_files())]
    check_outputs(profile_paths(source, settings), inputs)
    result = public_result(run_job(source, settings), inputs)
    if settings.strict and (failure := strict_failure(result)):
        raise ReplayError(failure)
    return result
