"""The folder into which a job's traces are written anew, in place of an earlier output."""

from collections.abc import Iterable
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.core.files import is_scratch
from etreplay.trace.job import Job
from etreplay.trace.model import Trace
from etreplay.trace.recording.authorship import Author, author_of


def file_stem(job: Job, rank: int, trace: Trace) -> str:
    """A folder with one file of several ranks' would be taken for a job that lacks the rest."""
    is_alone = len(job.ranks) == 1 and trace.world_size > 1 and not job.is_folder_of_ranks
    return "trace" if is_alone else f"rank{rank}"


def earlier_output(folder: Path, originals: Iterable[Job], author: Author) -> list[Path]:
    """The files in the folder. Raises if it holds any that this command did not write."""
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
    paths = [path for path in sorted(folder.glob("*")) if not is_scratch(path)]
    if other := next((path for path in paths if not path.is_file() or author_of(path) != author), None):
        raise InputError(
            f"cannot write into {folder}: it holds {other.name}, which is no earlier output of "
            f"`etreplay {author}`. Name a new or empty folder."
        )
    return paths
