"""What the operator benchmark takes beyond the options of a replay."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from etreplay.core.errors import InputError

BACK_TO_BACK, SEPARATE = TIMINGS = ("back-to-back", "separate")
WARM, FLUSHED = CACHES = ("warm", "flushed")
REPLAY, ORIGINAL = RANKINGS = ("replay", "original")


@dataclass(frozen=True)
class OpsSettings:
    names: tuple[str, ...] = ()
    with_backward: bool = False
    top: int | None = None
    timing: str = BACK_TO_BACK
    cache: str = WARM
    nvtx: bool = False
    rank_by: str | None = None  # None: by the original's times if it ran on other hardware.

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise InputError(f"--top cannot be {self.top}. Use a whole number from 1.")
        if self.cache == FLUSHED and self.timing == BACK_TO_BACK:
            raise InputError(
                "--cache flushed needs a pause before each call, which --timing back-to-back leaves no "
                "room for. Use --timing separate."
            )

    def selects(self, name: str) -> bool:
        """A pattern may leave out the namespace."""
        spellings = name, name.rpartition("::")[2]
        return not self.names or any(fnmatchcase(s, pattern) for pattern in self.names for s in spellings)
