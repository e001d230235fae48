"""Writing the shared copy of a whole job."""

import re
from pathlib import Path

from etreplay.errors import InputError
from etreplay.files import filling
from etreplay.inference.trace import why_not_replayable, with_dataflow, without_arguments
from etreplay.progress import progress
from etreplay.results.disclosure import Disclosure
from etreplay.results.notice import Notice
from etreplay.sharing.names import Names
from etreplay.sharing.trace import SHARED, shareable
from etreplay.trace.job import Job
from etreplay.trace.write import write_recording

_COPIED = re.compile(r"(rank\d+|trace)\.(et|recording)\.json")


def share_job(job: Job, folder: Path) -> tuple[Disclosure, list[Notice]]:
    """Also returns the warnings about the original."""
    _check_folder(job, folder)
    names, disclosure, warnings = Names(), Disclosure(), list(job.warnings)
    with filling(folder) as scratch:
        for rank in progress(job.ranks, "Copying", unit="rank"):
            trace = job.read(rank)
            trace = without_arguments(trace) if why_not_replayable(trace) else with_dataflow(trace)
            shared = shareable(trace, rank, names, disclosure)
            # A folder with one file of several ranks' would be taken for a job that lacks the rest.
            is_alone = len(job.ranks) == 1 and trace.world_size > 1 and not job.is_folder_of_ranks
            write_recording(shared, scratch / ("trace" if is_alone else f"rank{rank}"))
            warnings += trace.warnings
    return disclosure, list(dict.fromkeys(warnings))


def _check_folder(job: Job, folder: Path) -> None:
    """The whole folder will be sent, so it must hold nothing else."""
    target = folder.resolve()
    if any(
        target == path.resolve() or target == path.resolve().parent
        for path in job.inputs
        if path != job.path or path.is_file()
    ):
        raise InputError(f"cannot write into {folder}: it holds the original. Name a new folder.")
    if target.is_relative_to(job.path.resolve()):
        raise InputError(f"cannot write into {folder}: it lies within {job.path}. Name a folder outside it.")
    other = next((path for path in sorted(folder.glob("*")) if not _is_earlier_copy(path)), None)
    if other is not None:
        raise InputError(
            f"cannot write into {folder}: it holds {other.name}, which would be sent along. "
            "Name a new or empty folder."
        )


def _is_earlier_copy(path: Path) -> bool:
    found = _COPIED.fullmatch(path.name)
    sidecar = found and path.with_name(f"{found[1]}.recording.json")
    if not (sidecar and path.is_file() and sidecar.is_file()):
        return False
    with sidecar.open("rb") as stream:
        return f'"{SHARED.code}"'.encode() in stream.read(1024)
