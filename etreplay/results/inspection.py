"""What `etreplay inspect` finds without running an op. `dataclasses.asdict` gives its JSON."""

from dataclasses import dataclass, field

from etreplay.results.model import Original
from etreplay.results.notice import Notice


@dataclass
class Obstacle:
    """Ops of one name that would be skipped for one reason."""

    name: str
    count: int
    node: int  # The first of them.
    reason: str


@dataclass
class PlannedSubstitution:
    name: str
    count: int
    by: str


@dataclass
class RankInspection:
    rank: int
    nodes: int = 0  # In the whole file.
    ops: int = 0  # Selected for replay.
    collectives: int = 0
    steps: list[int] = field(default_factory=list)
    step: int | None = None  # The one that a replay would run.
    devices: list[str] = field(default_factory=list)
    op_mix: dict[str, int] = field(default_factory=dict)
    collective_mix: dict[str, int] = field(default_factory=dict)
    estimated_peak_bytes: int | None = None
    input_bytes: int | None = None
    original: Original = field(default_factory=Original)
    obstacles: list[Obstacle] = field(default_factory=list)
    substitutions: list[PlannedSubstitution] = field(default_factory=list)


@dataclass
class Inspection:
    name: str
    schema: str
    world_size: int = 1
    ranks: list[RankInspection] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # What would stop the job as a whole.
    warnings: list[Notice] = field(default_factory=list)
