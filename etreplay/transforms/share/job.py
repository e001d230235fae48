"""Writing the shared copy of a whole job."""

from pathlib import Path

from etreplay.core.files import filling
from etreplay.core.notice import Notice, once_each
from etreplay.core.progress import progress
from etreplay.results.transformed import Disclosure
from etreplay.trace.job import Job
from etreplay.trace.new_folder import earlier_output, file_stem
from etreplay.trace.recording.write import write_recording
from etreplay.transforms.infer.trace import open_trace
from etreplay.transforms.share.names import Names
from etreplay.transforms.share.trace import shareable


def share_job(job: Job, folder: Path) -> tuple[Disclosure, list[Notice]]:
    """Write the copy. Returns what it discloses, and the warnings about the original."""
    names, disclosure, warnings = Names(), Disclosure(), list(job.warnings)
    with filling(folder, earlier_output(folder, [job], "share")) as scratch:
        for rank in progress(job.ranks, "Copying", unit="rank"):
            trace = open_trace(job, rank, needs_shapes=False)
            shared = shareable(trace, rank, names, disclosure)
            write_recording(shared, scratch / file_stem(job, rank, trace), "share")
            warnings += trace.warnings
    return disclosure, once_each(warnings)
