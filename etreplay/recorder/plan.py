"""The plan of a recording, and what `etreplay record` and the processes that it starts tell each other."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from etreplay.errors import InputError
from etreplay.files import write_output

VARIABLE = "ETREPLAY_RECORD"


@dataclass(frozen=True)
class Plan:
    warmup: int = 3
    iters: int = 7
    profiled: int = 3
    save_data: bool = False

    def __post_init__(self) -> None:
        for name, least in (("warmup", 0), ("iters", 1), ("profiled", 1)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise InputError(f"{name} is {value!r}, but must be a whole number, {least} or more.")

    @property
    def steps(self) -> int:
        return self.warmup + self.iters + self.profiled + 2

    def describe(self) -> str:
        return (
            f"{self.steps} steps ({self.warmup} of warm-up, {self.iters} timed, {self.profiled} profiled, "
            "1 at rest and 1 traced)"
        )


@dataclass
class Status:
    """How far one process has come."""

    rank: int = 0
    world_size: int = 1
    steps: int = 0
    done: bool = False
    exited: bool = False  # Python ran its exit handlers, so `steps` is final.
    problem: str | None = None


@dataclass(frozen=True)
class Session:
    folder: str
    status_folder: str
    plan: Plan
    calls_per_step: int | None = None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_environment() -> Session:
        fields = json.loads(os.environ[VARIABLE])
        return Session(**fields | {"plan": Plan(**fields["plan"])})

    def report(self, status: Status) -> None:
        write_output(Path(self.status_folder) / f"pid{os.getpid()}", json.dumps(asdict(status)))

    def statuses(self) -> list[Status]:
        """The status of each rank that has stepped an optimizer, from its process that got furthest."""
        reported = [Status(**json.loads(path.read_text())) for path in Path(self.status_folder).glob("pid*")]
        reported.sort(key=lambda status: (status.rank, status.done, status.steps))
        return list({status.rank: status for status in reported}.values())
