"""What `share` and `resize` tell of the recordings that they wrote."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.core.notice import Notice


@dataclass
class Disclosure:
    ranks: int = 0
    calls: int = 0
    has_times: bool = False
    custom_operators: set[str] = field(default_factory=set)  # Their schemas.
    kernels: set[str] = field(default_factory=set)
    machines: set[str] = field(default_factory=set)  # Models of CPU or GPU.
    releases: set[str] = field(default_factory=set)
    read_back: set[int] = field(default_factory=set)  # Results of `item` that are also sizes or arguments.
    lost_strings: set[str] = field(default_factory=set)  # The custom operators whose strings were replaced.
    lost_kernels: int = 0  # Launches of Triton kernels.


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
