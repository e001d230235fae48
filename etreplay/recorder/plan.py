"""The plan of a recording, and what `etreplay record` and the processes that it starts tell each other."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from etreplay.core.errors import InputError
from etreplay.core.files import write_output

VARIABLE = "ETREPLAY_RECORD"
USUALLY_PROFILED = 3

Event = Literal["optimizer-made", "name-found", "name-unfit"]


@dataclass(frozen=True)
class Plan:
    warmup: int = 3
    iters: int = 7
    profiled: int | None = None  # By default `USUALLY_PROFILED`, or fewer if they are long.
    save_data: bool = False
    uncompiled: bool = False
    stops: bool = False  # The script is to end as soon as the recording is over.
    steps: int | None = None  # So many are traced. By default one, or more if they differ.
    max_gb: float = 2.0  # Of the raw trace. The profiler beside it takes three times that in memory.

    def __post_init__(self) -> None:
        if not (isinstance(self.max_gb, int | float) and self.max_gb > 0):
            raise InputError(f"max_gb is {self.max_gb!r}, but must be a number above 0.")
        for name, least in (("warmup", 0), ("iters", 1), ("profiled", 1), ("steps", 1)):
            value = getattr(self, name)
            if value is None and name in ("profiled", "steps"):
                continue
            if not isinstance(value, int) or value < least:
                raise InputError(f"{name} is {value!r}, but must be a whole number, {least} or more.")

    @property
    def counts(self) -> tuple[int, int, int]:
        """Of the timed, the profiled and the traced steps."""
        traced = self.steps or 1
        return max(self.iters, traced), max(self.profiled or USUALLY_PROFILED, traced), traced

    @property
    def length(self) -> int:
        return self.warmup + sum(self.counts) + 1

    def describe(self) -> str:
        timed, profiled, traced = self.counts
        return (
            f"{self.length} steps ({self.warmup} of warm-up, {timed} timed, {profiled} profiled, "
            f"1 at rest and {traced} traced)"
        )


class Saved(NamedTuple):
    """What a whole recording holds."""

    timed: int  # Steps.
    profiled: int
    is_short: bool  # The program ended early, so the trace is one from the warm-up.
    timed_mode: str | None  # How the timed steps ran, if the traced one ran without torch.compile.
    has_ops: bool
    copied: list[str]  # The names of the Triton functions whose source it holds, other than Inductor's.
    why_unsigned: str | None
    traced: int  # Steps.
    differ: bool  # The program's steps do.
    period: int | None  # They repeat after so many.
    is_final: bool  # If not, the recorder is making a better one.


@dataclass
class Status:
    """How far one process has come."""

    rank: int = 0
    world_size: int = 1
    steps: int = 0
    saved: Saved | None = None
    exited: bool = False  # Python ran its exit handlers, so `steps` is final.
    stopping: bool = False  # It is ending the script, for --stop.
    interrupted: bool = False  # By the program's own profiler.
    on_other_threads: int = 0  # Calls that were no steps for that reason.
    problem: str | None = None
    modules: list[str] = field(default_factory=list)  # The classes whose calls are a step, if any are.
    other_modules: list[str] = field(default_factory=list)  # Outermost ones that were called between steps.

    @property
    def done(self) -> bool:
        return self.saved is not None


@dataclass(frozen=True)
class Session:
    folder: str
    status_folder: str
    plan: Plan
    calls_per_step: int | None = None
    step_on: str | None = None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_environment() -> Session:
        fields = json.loads(os.environ[VARIABLE])
        return Session(**fields | {"plan": Plan(**fields["plan"])})

    def report(self, status: Status) -> None:
        write_output(self._status_file(), json.dumps(asdict(status)))

    def withdraw(self) -> None:
        self._status_file().unlink(missing_ok=True)

    def statuses(self) -> list[Status]:
        """The status of each rank that has made a step, from its process that got furthest."""
        reported = []
        for path in Path(self.status_folder).glob("pid*"):
            with suppress(FileNotFoundError):  # It has been withdrawn.
                fields = json.loads(path.read_text())
                reported.append(Status(**fields | {"saved": fields["saved"] and Saved(*fields["saved"])}))
        reported.sort(key=lambda status: (status.rank, not status.modules, status.done, status.steps))
        return list({status.rank: status for status in reported}.values())

    def announce(self, event: Event) -> None:
        """Tell every process of the command."""
        with suppress(OSError):  # This process may have outlived the command.
            Path(self.status_folder, event).touch()

    def has_happened(self, event: Event) -> bool:
        return os.path.exists(os.path.join(self.status_folder, event))

    def _status_file(self) -> Path:
        return Path(self.status_folder) / f"pid{os.getpid()}"
