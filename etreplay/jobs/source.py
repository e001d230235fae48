"""Where a job's traces come from, in a form that another process can open again."""

from __future__ import annotations

from pathlib import Path

from etreplay.files import StrPath
from etreplay.trace.job import UNREADABLE_FILE, open_job
from etreplay.trace.model import Trace
from etreplay.trace.ranks import is_named_for_a_rank


class JobSource:
    def __init__(self, path: StrPath, kineto: StrPath | None = None) -> None:
        self.path, self.kineto = Path(path), Path(kineto) if kineto else None
        self._job = open_job(path, kineto)
        self.name, self.ranks, self.warnings = self._job.name, self._job.ranks, self._job.warnings
        self.inputs = self._job.inputs
        self._latest: tuple[int, Trace] | None = None

    @property
    def is_folder_of_ranks(self) -> bool:
        """Whether it was meant to hold a whole job, however few files it has now."""
        return self.path.is_dir() and all(is_named_for_a_rank(f.source) for f in self._job.files.values())

    @property
    def unreadable(self) -> list[str]:
        """Why each file that looks like a part of the job could not be used."""
        return [notice.message for notice in self.warnings if notice.code == UNREADABLE_FILE]

    def read(self, rank: int) -> Trace:
        """Only the latest is kept, since a job's traces together may not fit in memory."""
        if self._latest is None or self._latest[0] != rank:
            self._latest = None
            self._latest = rank, self._job.read(rank)
        return self._latest[1]
