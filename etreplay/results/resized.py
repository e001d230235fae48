"""What resizing a job came to."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from etreplay.errors import InputError
from etreplay.results.notice import Notice


@dataclass
class Resized:
    """It stands for its folder wherever a path is taken, as in `etreplay.replay(resized)`."""

    size: int
    estimated_peak_bytes: int  # Of the rank that needs the most.
    left_out: list[str]  # What that estimate does not count.
    path: Path | None = None  # None if nothing was written.
    limit: str | None = None  # Why a search ended at this size, if it was not for lack of memory.
    warnings: list[Notice] = field(default_factory=list)

    def __fspath__(self) -> str:
        if self.path is None:
            raise InputError(f"the recording at size {self.size} was not written. Give `resize` an `output`.")
        return os.fspath(self.path)
