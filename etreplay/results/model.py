"""The parts of a result, named as in the result file. What was not measured is None, never 0.

Users index `environment`, `settings` and `plan` by key, so those three are typed dictionaries.
"""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from etreplay.core.gpu_state import GpuState
from etreplay.core.notice import Notice
from etreplay.core.recorded import describe_site
from etreplay.core.trust import UNTRUSTED
from etreplay.results.explanation import Explanation

BENCHMARK = "ops"  # What `settings["benchmark"]` is in the result of `etreplay ops`.
HELD_BY_REQUEST = "--hold names it"
NEEDS_GPU = "it is a Triton kernel, which needs a GPU"
WITHHELD = UNTRUSTED, NEEDS_GPU  # How the reasons begin for a kernel that would run elsewhere.
HELD_ALONE = "the other ranks are not replayed"  # Why a lone rank's collectives count as skipped.

Scalar = bool | int | float | str | None
Clock = Literal["host", "device"]
Status = Literal["replayed", "substituted", "skipped"]


class Environment(TypedDict, total=False):
    """The replay's machine and libraries."""

    torch: str
    device: str
    threads: int
    python: str
    platform: str
    etreplay: str
    cuda: str | None
    cudnn: int | None
    variables: dict[str, str]  # Those that tune torch or the libraries beneath it.


class Settings(TypedDict, total=False):
    """The replay's options."""

    mode: str
    device: str | None
    iters: int | None  # None if it ran until the step was known well enough.
    warmup: int
    repeats: int
    seed: int
    tf32: bool | None
    cudnn_benchmark: bool | None
    step: int | str | None
    subgraph: str | None
    ops: str
    skip: list[str]
    hold: list[str]
    network: str | None
    imports: list[str]
    trust_kernels: bool
    strict: bool
    rank: int | None
    verify: bool
    dry_run: bool
    # Only in a result of `ops`.
    benchmark: str
    names: list[str]
    with_backward: bool
    top: int | None
    rank_by: str
    timing: str
    cache: str
    nvtx: bool


class Break(TypedDict):
    """An op that ends a compiled region or a CUDA graph."""

    node: int
    name: str
    reason: str


class Plan(TypedDict, total=False):
    """What the mode did with the program. Each pass adds the keys that are its own."""

    summary: list[str]  # Lines for people.
    breaks: list[Break]
    regions: int
    compiled_share: float  # Of the ops. Views count as compiled.
    compile_s: float
    cached_regions: int  # Those found in Inductor's cache.
    graphs: int
    captured_share: float  # Of the ops. Views count as captured.
    streams: int
    recorded_streams: int | None
    events: int
    values_compared: int  # How many tensors `--verify` compared.
    distinct_calls: int  # In a result of `ops`.


@dataclass
class TraceInfo:
    name: str
    digest: str
    world_size: int = 1
    step: int | None = None
    inferred_dataflow: bool = False  # The trace is a profile alone.
    salvaged: bool = False  # A part of it was lost.
    shared: bool = False  # It is a copy that `etreplay share` made.
    resized_to: int | None = None  # The size, if `etreplay resize` made it.
    fake_ranks: bool = False  # It was recorded under the fake process group, so its own time is no job's.
    steps: list[int] = field(default_factory=list)  # If several ran in a row. Step times are then their mean.
    varies: bool = False  # The original's steps differ, and those that ran are only a sample.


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
class KernelRow:
    """All launches of one kernel in one rank's original step."""

    rank: int
    name: str
    launched_by: str  # The op in which it took longest. Empty if the kernel is all that is known.
    count: int
    original_us: float
    # Only if it takes most of the time of each op that launches it.
    flops_per_s: float | None = None
    bytes_per_s: float | None = None


@dataclass
class Coverage:
    """Each of the step's `ops` is `replayed` or `skipped`. Substituted ops count as replayed."""

    ops: int = 0
    replayed: int = 0
    substituted: int = 0
    skipped: list[Skip] = field(default_factory=list)
    substitutions: list[Substitution] = field(default_factory=list)
    outside: dict[str, int] = field(default_factory=dict)  # How many other ops the file has, by cause.
    skipped_kernels: list[KernelRow] = field(default_factory=list)  # The original's kernels that did not run.
    partial: bool = False  # `--ops` or `--skip` left out a part of the step.
    hidden_work: bool = False  # The original did work that left no op.

    @staticmethod
    def of(ops: int, skipped: list[Skip], substitutions: list[Substitution]) -> "Coverage":
        return Coverage(ops, ops - len(skipped), len(substitutions), skipped, substitutions)


@dataclass
class InputCounts:
    """Tensors that enter the step, by where their contents came from."""

    recorded: int = 0
    in_recorded_range: int = 0
    made_up: int = 0
    lost_numbers: int = 0  # Python numbers that the trace lacks, which were made up.


@dataclass
class ReferenceTurn:
    """One timing of the fixed work that shows how fast the machine was."""

    steps: int  # How many timed steps ran since the turn before it.
    compute_us: float
    memory_us: float
    host_us: float


@dataclass
class StepTime:
    median_ms: float | None = None
    samples_ms: list[list[float]] = field(default_factory=list)  # One list per repeat.
    setup_s: float | None = None  # Compiling and capturing included.
    rank_median_ms: list[float] | None = None  # By rank, when several ran.
    page_faults: int | None = None  # In one timed step.
    reference: list[list[ReferenceTurn]] | None = None  # For each repeat, timings of a fixed workload.
    restore_ms: float | None = None  # On a GPU, what each step spends on keeping its inputs valid.
    interval_ms: list[float] | None = None  # The 95% confidence interval of `median_ms`.


@dataclass
class WholeStep:
    """The step with the original's host work between its ops."""

    median_ms: float
    samples_ms: list[list[float]]  # One list per repeat.
    rank_median_ms: list[float] | None = None
    host_ms: float | None = None  # What the host spent between the ops.
    page_faults: int | None = None  # How many of the original's were incurred again.
    page_fault_ms: float | None = None
    device_busy_ms: float | None = None  # How long the GPU had work.
    rank: int | None = None  # In a job, the one with the most host work, which these parts describe.
    held_ms: float | None = None  # The part of it that is held work, and so no measurement.
    interval_ms: list[float] | None = None  # The 95% confidence interval of `median_ms`.


@dataclass
class PeakParts:
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    activation_bytes: int  # Their gradients included.
    other_bytes: int


@dataclass
class LiveTensor:
    rank: int
    bytes: int
    kind: str  # One of the `parts`, such as "optimizer state".
    shape: str | None = None
    node: int | None = None  # With `name`, the op that made it. None if it is older than the step.
    name: str | None = None
    module: str | None = None  # Where it was made, or for a parameter, first used.


@dataclass
class Memory:
    peak_bytes: int | None = None  # The most tensor memory alive in a step, inputs included.
    estimated_peak_bytes: int | None = None  # The same from the recorded shapes. A dry run has it too.
    input_bytes: int | None = None
    lower_bound: bool = True  # The trace does not say how long the original kept its tensors.
    parts: PeakParts | None = None
    largest: list[LiveTensor] = field(default_factory=list)  # The 20 largest tensors at the peak.
    by_module: dict[str, int] = field(default_factory=dict)  # Bytes at the peak, without those of submodules.


@dataclass
class Original:
    step_ms: float | None = None
    source: str | None = None  # `unprofiled`, `kineto`, `kineto+observer` (too slow) or `resized`.
    linked: float | None = None  # The share of the ops that were found in the profile.
    op_source: str | None = None  # The same as `source`, for the times of single ops.
    profiled_step_ms: float | None = None  # The step's time in that profile.
    steps: int | None = None  # How many steps `step_ms` is the median of, or the mean if they differ.
    device: str | None = None
    threads: int | None = None
    page_faults: int | None = None  # In one unprofiled step.
    no_host_time: str | None = None  # Why there is no `whole_step`.
    peak_bytes: int | None = None
    mode: str | None = None  # After `record --uncompiled`, the mode that `step_ms` was timed in.
    waited: bool = False  # The recorder waited for the GPU after each step, so `step_ms` may be too long.
    cycle_steps: int | None = None  # One in so many steps is slower, and `step_ms` is the mean over them.
    samples_ms: list[float] = field(default_factory=list)  # The unprofiled steps behind `step_ms`.
    gpu_state: GpuState | None = None  # The same as the replay's, if `etreplay record` saved it.


@dataclass
class OuterCall:
    """An op that is replayed as the ops inside it, as the original's profile shows it."""

    name: str
    shapes: str
    rows: int  # This row and those that follow it.
    host_us: float


@dataclass
class OpRow:
    """A row for each op of each rank, in issue order. Its time is that of its kernels if it ran on a GPU."""

    rank: int
    node: int  # Its id in the trace.
    name: str
    replay_us: float | None = None
    original_us: float | None = None
    clock: Clock = "host"  # How `replay_us` was taken.
    original_clock: Clock = "host"  # The same for `original_us`.
    replay_host_us: float | None = None  # On a GPU, the time to launch it.
    original_host_us: float | None = None
    replay_start_us: float | None = None  # From the start of the step.
    original_start_us: float | None = None
    repeats_us: list[float] | None = None  # `replay_us` in each repeat.
    status: Status = "replayed"
    kind: str = "compute"  # `compute`, `collective` or `wait`.
    shapes: str = ""  # Those of its tensor inputs.
    phase: str = "forward"  # `data`, `forward`, `backward` or `optimizer`.
    scope: list[str] = field(default_factory=list)  # The labels around it, outermost first.
    stream: int | None = None
    after: list[int] = field(default_factory=list)  # Nodes of the same rank that it depends on.
    flops: int | None = None
    bytes: int | None = None  # Read and written; 0 for a view.
    live_bytes: int | None = None  # Tensor memory alive when it ends.
    module: str | None = None  # The innermost nn.Module. A backward op has that of its forward op.
    module_class: str | None = None
    source: str | None = None  # The innermost line of the user's own code, such as "model.py:88".
    syncs: bool | None = None  # It made the original's host wait for the GPU.
    # Of the memory that it allocates, what is alive at the step's peak, and what outlives the step.
    at_peak_bytes: int | None = None
    kept_bytes: int | None = None
    unknown_cost: bool | None = None  # `flops` and `bytes` may miss most of its work.
    critical: bool | None = None  # It lay on the original's critical path.
    held_us: float | None = None  # It was skipped, and the whole step kept its stream busy for this long.
    step: int | None = None  # Its number, if several steps ran.
    outer: OuterCall | None = None  # Only the first of the rows within one has it.


@dataclass
class ModuleRow:
    """A module that ops ran in, or that holds one."""

    path: str
    module_class: str
    parent: str | None = None


@dataclass
class Backward:
    """Calls that autograd made for the calls of one forward row."""

    node: int
    name: str
    count: int


@dataclass
class CallRow(OpRow):
    """A row stands for all calls that are alike, and has the node of the first.

    `replay_us`, `repeats_us` and `original_us` are for all `count` of them, so that rows add up to a step.
    Everything else is for one.
    """

    count: int = 1
    call_us: float | None = None  # The median time of one call.
    kernel_us: float | None = None  # The part of it that the GPU spent in kernels.
    calls_per_sample: int | None = None
    overload: str = ""
    arguments: str = ""  # With strides and scalars. A `?` is a number that the trace lost.
    peak_bytes: int | None = None  # Its inputs included.
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    backward: list[Backward] = field(default_factory=list)
    backward_us: float | None = None  # What those cost, for all `count` calls.
    reason: str | None = None  # Why it was skipped, what ran in its place, or that it ran eagerly.
    nvtx: str | None = None


@dataclass
class CollectiveRow:
    rank: int
    node: int
    kind: str
    # Its members, as global ranks. For over 64, a file has `group_at` instead: a position in its `groups`.
    group: list[int]
    bytes: int  # As nccl-tests counts them, and likewise the algorithm and bus bandwidths.
    replay_us: float | None = None  # The call by itself, with no compute beside it and no late rank.
    algbw_gbps: float | None = None
    busbw_gbps: float | None = None
    original_us: float | None = None  # It includes waiting for late ranks.
    original_algbw_gbps: float | None = None
    original_busbw_gbps: float | None = None
    exposed_us: float | None = None  # How long the step stood still for it, late ranks included.
    dtype: str | None = None
    custom_us: float | None = None  # The time of an implementation from `--import`.
    custom_matches: bool | None = None  # Whether that gave torch.distributed's values.
    sent_bytes: int | None = None  # For all_to_all: `bytes` without the rank's own chunk.
    repeats_us: list[float] | None = None  # `replay_us` in each repeat.


@dataclass
class Mismatch:
    rank: int
    node: int | None
    name: str
    what: str  # `shape`, `dtype`, `strides` or another of the checks.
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
    scalars: list[ScalarRow] = field(default_factory=list)  # What each `item()` returned.
    checks: list[str] = field(default_factory=list)  # What was checked.


@dataclass
class StepKind:
    """Those of several steps that ran the same ops on the same shapes. The figures are for one."""

    steps: list[int]
    ops: int
    flops: int
    replay_ms: float | None = None
    original_ms: float | None = None
    peak_bytes: int | None = None  # The most that is alive as one of its ops ends.


@dataclass
class Generation:
    """A step that generates tokens, in its two parts."""

    tokens: float  # Calls of the model in a step.
    first_ms: float | None = None  # The time to the first token, which is the prefill.
    next_ms: float | None = None  # The mean time for each further one.
    original_first_ms: float | None = None  # The original's step, divided as its profile shows.
    original_next_ms: float | None = None


@dataclass
class Result:
    """Everything that one replay measured. Of a job, it has the slowest rank's time and the largest peak."""

    trace: TraceInfo
    environment: Environment
    settings: Settings
    coverage: Coverage = field(default_factory=Coverage)
    step: StepTime = field(default_factory=StepTime)  # The ops alone, without the host's work.
    memory: Memory = field(default_factory=Memory)
    original: Original = field(default_factory=Original)  # The recorded run.
    inputs: InputCounts = field(default_factory=InputCounts)
    ops: list[OpRow] = field(default_factory=list)
    collectives: list[CollectiveRow] = field(default_factory=list)  # A row for each rank and call.
    verification: Verification | None = None  # What `--verify` found.
    plan: Plan = field(default_factory=lambda: Plan())  # What the mode did. Its keys depend on the mode.
    warnings: list[Notice] = field(default_factory=list)
    whole_step: WholeStep | None = None
    modules: list[ModuleRow] = field(default_factory=list)  # Each after its parent.
    timeline: Explanation | None = None  # Where the original's step went.
    gpu_state: GpuState | None = None  # What NVML said of the GPU while the steps were timed.
    kinds: list[StepKind] = field(default_factory=list)  # If several steps ran, those of the first rank.
    generation: Generation | None = None
    kernels: list[KernelRow] = field(
        default_factory=list
    )  # The first rank's in the original, the costliest first.


def step_count(result: Result) -> int:
    """The rows of `ops` and `collectives` are those of so many steps."""
    return len(result.trace.steps) or 1


def copies(result: Result) -> int:
    """A sum over the rows of `ops`, divided by this, is that of one step of one rank."""
    return max(
        len({op.rank for op in result.ops} | {row.rank for row in result.collectives}), 1
    ) * step_count(result)


def is_operator_benchmark(result: Result) -> bool:
    """The other kind of Result is a replay of a step. The rows of this kind are CallRows."""
    return result.settings.get("benchmark") == BENCHMARK


def lost_ops(result: Result) -> list[Skip]:
    """The skipped ops but a lone rank's collectives, which it could never run."""
    return [skip for skip in result.coverage.skipped if skip.reason != HELD_ALONE]


def held_ms(result: Result) -> float:
    return (result.whole_step and result.whole_step.held_ms) or 0.0


def site_texts(result: Result) -> dict[tuple[int, int | None], str]:
    """By rank and node, text such as " in blocks.3.mlp.up at model.py:88" for the ops that have a site."""
    known = (op for op in result.ops if op.module or op.source)
    return {(op.rank, op.node): describe_site(op.module, op.source) for op in known}


def describe_row(result: Result, row: Skip | Mismatch) -> str:
    """The op that it is about, for messages."""
    return f"node {row.node} ({row.name}){site_texts(result).get((row.rank, row.node), '')}"
