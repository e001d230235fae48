"""Resizing all ranks of a job together, and writing the new recording."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from math import inf
from pathlib import Path

from etreplay.errors import InputError
from etreplay.files import filling
from etreplay.graph.agreement import agree
from etreplay.graph.schedule import schedule_of
from etreplay.inference.trace import with_dataflow
from etreplay.progress import progress
from etreplay.resizing.integers import spacing
from etreplay.resizing.peak import Peak, estimated_peak
from etreplay.resizing.search import LARGEST_SIZE, largest_size
from etreplay.resizing.trace import Resizer, SizeError
from etreplay.results.resized import Resized
from etreplay.text import name_ranks, printable
from etreplay.trace.job import Job
from etreplay.trace.new_folder import file_stem
from etreplay.trace.write import write_recording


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
        with filling(folder) if folder else nullcontext() as scratch:
            for rank in progress(self._ranks, "Resizing", unit="rank"):
                trace, graph = self._resizer(rank).at(size)
                peaks.append(estimated_peak(graph))
                schedules[rank] = schedule_of(graph)
                warnings += [notice for notice in trace.warnings if notice.code != "resized"]
                if scratch:
                    write_recording(trace, scratch / file_stem(self._jobs[-1], rank, trace))
            if len(schedules) == trace.world_size > 1:
                agree(schedules, f"{self._paths}, at size {size:,}")
        return Resized(size, *max(peaks), folder, warnings=list(dict.fromkeys(warnings)))

    def fitting(self, limit_bytes: int, folder: Path | None) -> Resized:
        """At the largest size whose estimated peak is within the limit on every rank."""
        size, refusal = None, None
        for rank in self._ranks:
            tries = _Tries(self._resizer(rank))
            if size is None or tries.peak_at(size) > limit_bytes:
                start = self._first_that_fits(tries, limit_bytes)
                above = size or (LARGEST_SIZE + 1 if start in self._sizes else self._sizes[0])
                size = largest_size(tries.peak_at, limit_bytes, start, spacing(self._sizes), above)
                refusal = tries.refusal_above(size)
            tries.bar.close()
        assert size is not None
        return replace(self.to(size, folder), limit=refusal)

    def _first_that_fits(self, tries: "_Tries", limit_bytes: int) -> int:
        size = self._sizes[0]
        while tries.peak_at(size) > limit_bytes and size > 2:
            size = max(size // 2, 2)
        if tries.peak_at(size) <= limit_bytes:
            return size
        if not tries.peaks:
            raise tries.refusals[self._sizes[0]]
        raise InputError(
            f"{self._paths}: no size fits in {limit_bytes:,} bytes, since size {min(tries.peaks)} needs "
            f"{tries.peaks[min(tries.peaks)]:,}. Give a larger limit."
        )

    def _resizer(self, rank: int) -> Resizer:
        if self._latest is None or self._latest[0] != rank:
            self._latest = None
            self._latest = rank, Resizer([with_dataflow(job.read(rank)) for job in self._jobs], self._sizes)
        return self._latest[1]


class _Tries:
    """One rank at the sizes that a search has asked for."""

    def __init__(self, resizer: Resizer) -> None:
        self._resizer = resizer
        self.peaks: dict[int, int] = {}
        self.refusals: dict[int, SizeError] = {}
        self.bar = progress(None, "Trying sizes", unit="size")

    def peak_at(self, size: int) -> float:
        if size not in self.peaks and size not in self.refusals:
            try:
                self.peaks[size] = estimated_peak(self._resizer.at(size)[1]).nbytes
            except SizeError as error:
                self.refusals[size] = error.with_traceback(None)
            self.bar.update()
        return self.peaks.get(size, inf)

    def refusal_above(self, size: int) -> str | None:
        """Why the search went no further, unless some larger size needed too much memory."""
        if max(self.peaks) > size:
            return None
        larger = [each for each in self.refusals if each > size]
        return str(self.refusals[min(larger)]) if larger else f"No size above {LARGEST_SIZE:,} is tried."
