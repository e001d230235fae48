"""What `etreplay record` and the processes that it starts tell each other."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from etreplay.files import write_output
from etreplay.recorder.plan import Plan

VARIABLE = "ETREPLAY_RECORD"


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
        """One for each rank that has stepped an optimizer: that of its most successful process."""
        reported = [Status(**json.loads(path.read_text())) for path in Path(self.status_folder).glob("pid*")]
        reported.sort(key=lambda status: (status.rank, status.done, status.steps))
        return list({status.rank: status for status in reported}.values())
