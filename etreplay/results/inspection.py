"""What `etreplay inspect` finds without running an op. `dataclasses.asdict` gives its JSON."""

from dataclasses import dataclass, field

from etreplay.core.notice import Notice
from etreplay.results.explanation import Activity, JobFindings
from etreplay.results.model import KernelRow, Original


@dataclass
class Obstacle:
    """Ops of one name that would be skipped for one reason."""

    name: str
    count: int
    node: int  # The first of them.
    reason: str
    module: str | None = None
    source: str | None = None
    share: float | None = None  # Of the original's op time. Beside a GPU, only kernels count.


@dataclass
class PlannedSubstitution:
    name: str
    count: int
    by: str


@dataclass
class OpCost:
    """The original's calls of one operator on one set of shapes. On a GPU the time is their kernels'."""

    name: str
    shapes: str
    count: int
    original_us: float
    flops_per_s: float | None
    bytes_per_s: float | None = None


@dataclass
class RankInspection:
    rank: int
    nodes: int = 0  # In the whole file.
    ops: int = 0  # Selected for replay.
    collectives: int = 0
    steps: list[int] = field(default_factory=list)
    step: int | None = None  # The one that a replay would run.
    chosen: list[int] = field(default_factory=list)  # If it would run several, which the counts are then of.
    devices: list[str] = field(default_factory=list)
    op_mix: dict[str, int] = field(default_factory=dict)  # Calls by operator.
    collective_mix: dict[str, int] = field(default_factory=dict)
    estimated_peak_bytes: int | None = None
    input_bytes: int | None = None
    lower_bound: bool = True
    original: Original = field(default_factory=Original)
    obstacles: list[Obstacle] = field(default_factory=list)
    substitutions: list[PlannedSubstitution] = field(default_factory=list)
    activity: Activity | None = None
    op_costs: list[OpCost] = field(default_factory=list)  # By operator and shapes, the costliest first.
    kernels: list[KernelRow] = field(default_factory=list)  # The costliest first.
    skipped_kernels: list[KernelRow] = field(default_factory=list)  # Those that would not run.


@dataclass
class Inspection(JobFindings):
    name: str
    schema: str
    world_size: int = 1
    ranks: list[RankInspection] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # What would stop the job as a whole.
    warnings: list[Notice] = field(default_factory=list)
    inferred_dataflow: bool = False
    shared: bool = False
    resized_to: int | None = None
