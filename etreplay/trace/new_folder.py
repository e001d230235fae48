"""The folder into which a job's traces are written anew, in place of whatever it held."""

import re
from collections.abc import Iterable
from pathlib import Path

from etreplay.errors import InputError
from etreplay.results.notice import Code
from etreplay.trace.job import Job
from etreplay.trace.model import Trace

_WRITTEN = re.compile(r"(rank\d+|trace)\.(et|recording)\.json")


def file_stem(job: Job, rank: int, trace: Trace) -> str:
    """A folder with one file of several ranks' would be taken for a job that lacks the rest."""
    is_alone = len(job.ranks) == 1 and trace.world_size > 1 and not job.is_folder_of_ranks
    return "trace" if is_alone else f"rank{rank}"


def check_folder(folder: Path, originals: Iterable[Job], code: Code, fate: str) -> None:
    """It may hold only an earlier output, whose first warning has `code`. `fate` is that of another file."""
    target = folder.resolve()
    for job in originals:
        if any(
            target == path.resolve() or target == path.resolve().parent
            for path in job.inputs
            if path != job.path or path.is_file()
        ):
            raise InputError(f"cannot write into {folder}: it holds the original. Name a new folder.")
        if target.is_relative_to(job.path.resolve()):
            raise InputError(
                f"cannot write into {folder}: it lies within {job.path}. Name a folder outside it."
            )
    other = next((path for path in sorted(folder.glob("*")) if not _is_earlier_output(path, code)), None)
    if other is not None:
        raise InputError(
            f"cannot write into {folder}: it holds {other.name}, which would be {fate}. "
            "Name a new or empty folder."
        )


def _is_earlier_output(path: Path, code: Code) -> bool:
    found = _WRITTEN.fullmatch(path.name)
    sidecar = found and path.with_name(f"{found[1]}.recording.json")
    if not (sidecar and path.is_file() and sidecar.is_file()):
        return False
    with sidecar.open("rb") as stream:
        return f'"warnings":[["{code}"'.encode() in stream.read(1024)
