"""The parts of a result, named as in the result file. What was not measured is None, never 0."""

from dataclasses import dataclass, field
from typing import Any, Literal

from etreplay.results.notice import Notice

Scalar = bool | int | float | str | None
Clock = Literal["host", "device"]
Status = Literal["replayed", "substituted", "skipped"]


@dataclass
class TraceInfo:
    name: str
    digest: str
    world_size: int = 1
    step: int | None = None


@dataclass
class Skip:
    rank: int
    node: int
    name: str
    reason: str


@dataclass
class Substitution:
    rank: int
    node: int
    name: str
    by: str


@dataclass
class Coverage:
    """`ops` is `replayed` plus the skipped ones; substituted ops count as replayed."""

    ops: int = 0
    replayed: int = 0
    substituted: int = 0
    skipped: list[Skip] = field(default_factory=list)
    substitutions: list[Substitution] = field(default_factory=list)
    outside: dict[str, Any] = field(default_factory=dict)  # By cause: how many of the file's other ops.


@dataclass
class InputCounts:
    """Tensors that enter the step, by where their contents came from."""

    recorded: int = 0
    in_recorded_range: int = 0
    made_up: int = 0
    lost_numbers: int = 0


@dataclass
class StepTime:
    median_ms: float | None = None
    samples_ms: list[list[float]] = field(default_factory=list)  # One list per repeat.
    setup_s: float | None = None  # Compiling and capturing included.
    rank_median_ms: list[float] | None = None  # By rank, when several ran.
    page_faults: int | None = None  # In one timed step.


@dataclass
class Memory:
    peak_bytes: int | None = None
    estimated_peak_bytes: int | None = None
    input_bytes: int | None = None


@dataclass
class Original:
    step_ms: float | None = None
    source: str | None = None  # unprofiled, kineto or kineto+observer
    linked: float | None = None
    op_source: str | None = None  # Where the times of single ops come from: kineto or kineto+observer.
    profiled_step_ms: float | None = None  # The step in the profile that the ops' times come from.
    steps: int | None = None  # How many steps `step_ms` is the median of.
    device: str | None = None
    threads: int | None = None
    page_faults: int | None = None  # In one unprofiled step.


@dataclass
class OpRow:
    """One op of the step, in issue order.

    `replay_us` and `original_us` are of one kind, named by `clock`: kernel time for ops that ran on a GPU,
    else host time. Start times count from the start of the step.
    """

    rank: int
    node: int
    name: str
    replay_us: float | None = None
    original_us: float | None = None
    clock: Clock = "host"  # How `replay_us` was taken.
    original_clock: Clock = "host"  # Differs from `clock` only when the hardware does.
    replay_host_us: float | None = None
    original_host_us: float | None = None
    replay_start_us: float | None = None
    original_start_us: float | None = None
    repeats_us: list[float] | None = None  # `replay_us` in each repeat.
    status: Status = "replayed"
    kind: str = "compute"  # compute, collective or wait
    shapes: str = ""  # The tensor inputs, such as "float32[8, 64], float32[64, 64]".
    phase: str = "forward"  # data, forward, backward or optimizer
    scope: list[str] = field(default_factory=list)  # User annotations around the op, outermost first.
    stream: int | None = None
    after: list[int] = field(default_factory=list)  # Nodes of the same rank that it depends on.
    flops: int | None = None
    bytes: int | None = None  # Read and written.
    live_bytes: int | None = None  # Tensor memory alive when it ends.


@dataclass
class CollectiveRow:
    rank: int
    node: int
    kind: str
    group: list[int]
    bytes: int
    replay_us: float | None = None
    algbw_gbps: float | None = None
    busbw_gbps: float | None = None
    original_us: float | None = None
    original_algbw_gbps: float | None = None
    original_busbw_gbps: float | None = None
    exposed_us: float | None = None  # How long the step stood still for it; the rest overlapped compute.
    dtype: str | None = None
    custom_us: float | None = None  # An implementation from --import, timed beside torch.distributed's.
    custom_matches: bool | None = None
    sent_bytes: int | None = None  # For all_to_all: `bytes` without the rank's own chunk.
    repeats_us: list[float] | None = None  # `replay_us` in each repeat.


@dataclass
class Mismatch:
    rank: int
    node: int | None
    name: str
    what: str  # shape, dtype, strides, leaf_ops, scalar or value
    recorded: str
    replayed: str


@dataclass
class ScalarRow:
    rank: int
    node: int
    recorded: Scalar
    replayed: Scalar


@dataclass
class Verification:
    mismatches: list[Mismatch] = field(default_factory=list)
    scalars: list[ScalarRow] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # What was checked, so that "no mismatch" has a meaning.


@dataclass
class Result:
    """Everything that one replay measured."""

    trace: TraceInfo
    environment: dict[str, Any]
    settings: dict[str, Any]
    coverage: Coverage = field(default_factory=Coverage)
    step: StepTime = field(default_factory=StepTime)
    memory: Memory = field(default_factory=Memory)
    original: Original = field(default_factory=Original)
    inputs: InputCounts = field(default_factory=InputCounts)
    ops: list[OpRow] = field(default_factory=list)
    collectives: list[CollectiveRow] = field(default_factory=list)
    verification: Verification | None = None
    plan: dict[str, Any] = field(default_factory=dict)  # What the mode did: regions, graphs, streams.
    warnings: list[Notice] = field(default_factory=list)
