"""Resizing all ranks of a job together, and writing the new recording."""

from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.core.files import filling
from etreplay.core.notice import Notice, once_each
from etreplay.core.progress import progress
from etreplay.core.text import name_ranks, printable
from etreplay.graph.collectives.agreement import agree
from etreplay.graph.collectives.schedule import schedule_of
from etreplay.results.transformed import Resized
from etreplay.trace.job import Job
from etreplay.trace.new_folder import earlier_output, file_stem
from etreplay.trace.recording.write import write_recording
from etreplay.transforms.infer.trace import open_trace
from etreplay.transforms.resize.fit import Fit, Peak, estimated_peak
from etreplay.transforms.resize.trace import Resizer


class JobResizer:
    def __init__(self, jobs: Mapping[int, Job]) -> None:
        """`jobs` has a recording for each size."""
        self._sizes = tuple(sorted(jobs))
        self._jobs = [jobs[size] for size in self._sizes]
        self._paths = ", ".join(printable(job.path) for job in self._jobs)
        self._ranks = self._jobs[0].ranks
        self._latest: tuple[int, Resizer] | None = None  # All ranks together may not fit in memory.
        if other := next((job for job in self._jobs if job.ranks != self._ranks), None):
            raise InputError(
                f"{printable(self._jobs[0].path)} has {name_ranks(self._ranks)}, but {printable(other.path)} "
                f"has {name_ranks(other.ranks)}. Record the same job each time, and change only the size."
            )

    def to(self, size: int, folder: Path | None) -> Resized:
        """Nothing is written unless every rank can be resized."""
        peaks: list[Peak] = []
        schedules, warnings = {}, [notice for job in self._jobs for notice in job.warnings]
        output = filling(folder, earlier_output(folder, self._jobs, "resize")) if folder else nullcontext()
        with output as scratch:
            for rank in progress(self._ranks, "Resizing", unit="rank"):
                trace, graph = self._resizer(rank).at(size)
                peaks.append(estimated_peak(graph))
                schedules[rank] = schedule_of(graph)
                warnings += trace.warnings
                if scratch:
                    write_recording(trace, scratch / file_stem(self._jobs[-1], rank, trace), "resize")
            if len(schedules) == trace.world_size > 1:
                agree(schedules, f"{self._paths}, at size {size:,}")
        return Resized(size, *max(peaks), folder, warnings=once_each(warnings))

    def fitting(self, limit_bytes: int, folder: Path | None) -> Resized:
        """At the largest size that needs no more than the limit on any rank."""
        size, refusal, is_fragmented = None, None, False
        for rank in self._ranks:
            with closing(Fit(self._resizer(rank), self._sizes, limit_bytes, self._paths)) as fit:
                if size is None or not fit.fits(size):
                    size = fit.largest(below=size)
                    refusal, is_fragmented = fit.refusal_above(size), fit.is_fragmented(size)
        assert size is not None
        resized = replace(self.to(size, folder), limit=refusal)
        if is_fragmented and not refusal:
            message = (
                f"the tensors take only {resized.estimated_peak_bytes / limit_bytes:.0%} of the limit, but "
                "torch's allocator would be unable to use the rest. A larger size may fit with "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and --to gives its tensors' peak."
            )
            resized.warnings.append(Notice("fragmentation", message))
        return resized

    def _resizer(self, rank: int) -> Resizer:
        if self._latest is None or self._latest[0] != rank:
            self._latest = None
            traces = [open_trace(job, rank) for job in self._jobs]
            self._latest = rank, Resizer(traces, self._sizes)
        return self._latest[1]
