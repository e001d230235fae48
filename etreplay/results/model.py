"""The parts of a result, named as in the result file. What was not measured is None, never 0.

Users index `environment`, `settings` and `plan` by key, so those three are typed dictionaries.
"""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from etreplay.core.notice import Notice
from etreplay.core.recorded import describe_site

BENCHMARK = "ops"  # What `settings["benchmark"]` is in the result of `etreplay ops`.

Scalar = bool | int | float | str | None
Clock = Literal["host", "device"]
Status = Literal["replayed", "substituted", "skipped"]


class Environment(TypedDict, total=False):
    """The machine and the libraries that a result was measured with."""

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
    """The options that a result was measured with."""

    mode: str
    device: str | None
    iters: int
    warmup: int
    repeats: int
    seed: int
    tf32: bool | None
    cudnn_benchmark: bool | None
    step: int | str | None
    subgraph: str | None
    ops: str
    skip: list[str]
    imports: list[str]
    trust_kernels: bool
    strict: bool
    rank: int | None
    verify: bool
    dry_run: bool
    # An operator benchmark has these too.
    benchmark: str
    names: list[str]
    with_backward: bool
    top: int | None
    rank_by: str
    timing: str
    cache: str
    nvtx: bool


class Break(TypedDict):
    """An op at which a compiled region or a CUDA graph ends."""

    node: int
    name: str
    reason: str


class Plan(TypedDict, total=False):
    """What the mode did with the program. Each pass adds the keys that are its own."""

    summary: list[str]  # A line for people from each.
    breaks: list[Break]
    regions: int
    compiled_share: float
    compile_s: float
    cached_regions: int
    graphs: int
    captured_share: float
    streams: int
    recorded_streams: int | None
    events: int
    values_compared: int
    distinct_calls: int  # In an operator benchmark.


@dataclass
class TraceInfo:
    name: str
    digest: str
    world_size: int = 1
    step: int | None = None
    inferred_dataflow: bool = False  # It is a profile alone, which does not say where a tensor came from.
    salvaged: bool = False  # A part of it was lost.
    shared: bool = False  # It is a copy that `etreplay share` made.
    resized_to: int | None = None  # The size, if `etreplay resize` made it.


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
    flops_per_s: float | None = None  # Only if it takes most of the time of each op that launches it.


@dataclass
class Coverage:
    """`ops` is `replayed` plus the skipped ones; substituted ops count as replayed."""

    ops: int = 0
    replayed: int = 0
    substituted: int = 0
    skipped: list[Skip] = field(default_factory=list)
    substitutions: list[Substitution] = field(default_factory=list)
    outside: dict[str, int] = field(default_factory=dict)  # By cause: how many of the file's other ops.
    skipped_kernels: list[KernelRow] = field(default_factory=list)  # Those of the skipped ops.
    partial: bool = False  # --ops or --skip left out ops that the original's step time includes.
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
    lost_numbers: int = 0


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
    reference: list[list[ReferenceTurn]] | None = None  # One list per repeat, if there are several.
    restore_ms: float | None = None  # On a GPU, what each step spends on keeping its inputs valid.


@dataclass
class WholeStep:
    """The step with the original's host work between its ops. The other fields say where its time goes."""

    median_ms: float
    samples_ms: list[list[float]]  # One list per repeat.
    rank_median_ms: list[float] | None = None
    host_ms: float | None = None  # What the host spent between the ops.
    page_faults: int | None = None  # Those of the original's that were incurred again.
    page_fault_ms: float | None = None
    device_busy_ms: float | None = None  # For how long the GPU had work.


@dataclass
class PeakParts:
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    activation_bytes: int  # Their gradients included.
    other_bytes: int


@dataclass
class LiveTensor:
    """One that is alive at the peak."""

    rank: int
    bytes: int
    kind: str  # parameters, gradients, optimizer state, activations or other
    shape: str | None = None  # Such as "float32[8, 64]".
    node: int | None = None  # With `name`, the op that made it. None if it is older than the step.
    name: str | None = None
    module: str | None = None  # That of the op which made it, or the first to use a parameter.


@dataclass
class Memory:
    peak_bytes: int | None = None
    estimated_peak_bytes: int | None = None
    input_bytes: int | None = None
    lower_bound: bool = True  # The trace does not say how long the original kept its tensors.
    parts: PeakParts | None = None
    largest: list[LiveTensor] = field(default_factory=list)
    by_module: dict[str, int] = field(default_factory=dict)  # Bytes at the peak, without those of submodules.


@dataclass
class Original:
    step_ms: float | None = None
    source: str | None = None  # unprofiled, kineto or kineto+observer; or resized, which has no figures.
    linked: float | None = None
    op_source: str | None = None  # Where the times of single ops come from: kineto or kineto+observer.
    profiled_step_ms: float | None = None  # The step in the profile that the ops' times come from.
    steps: int | None = None  # How many steps `step_ms` is the median of.
    device: str | None = None
    threads: int | None = None
    page_faults: int | None = None  # In one unprofiled step.
    no_host_time: str | None = None  # Why its host work is unknown, so that there is no whole step.
    peak_bytes: int | None = None
    # After `record --uncompiled`, the mode that `step_ms` was timed in. The rest is of an uncompiled step.
    mode: str | None = None
    waited: bool = False  # The recorder waited for the GPU after each step, so `step_ms` may be too long.
    cycle_steps: int | None = None  # One in so many steps is slower, and `step_ms` is the mean over them.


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
    bytes: int | None = None  # Read and written; 0 for a view.
    live_bytes: int | None = None  # Tensor memory alive when it ends.
    # An op of the backward pass has those of its forward op.
    module: str | None = None  # The path of the innermost nn.Module that it ran in.
    module_class: str | None = None
    source: str | None = None  # The innermost line of the user's own code, such as "model.py:88".
    syncs: bool | None = None  # It made the original's host wait for the GPU.
    # Of the memory that it allocates, what is alive at the step's peak, and what outlives the step.
    at_peak_bytes: int | None = None
    kept_bytes: int | None = None
    unknown_cost: bool | None = None  # `flops` and `bytes` may miss most of its work.


@dataclass
class ModuleRow:
    """A module that ops ran in, or that holds one."""

    path: str
    module_class: str
    parent: str | None = None


@dataclass
class Backward:
    """Calls that autograd made for the calls of one forward row."""

    node: int  # Names their row.
    name: str
    count: int


@dataclass
class CallRow(OpRow):
    """A row of an operator benchmark: all calls that are alike, named by the node of the first.

    `replay_us`, `repeats_us` and `original_us` are for all `count` of them, so that rows add up to a step.
    Everything else is for one.
    """

    count: int = 1
    call_us: float | None = None
    kernel_us: float | None = None  # The part of it that the GPU spent in kernels.
    calls_per_sample: int | None = None
    overload: str = ""
    arguments: str = ""  # With strides and scalars.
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
    environment: Environment
    settings: Settings
    coverage: Coverage = field(default_factory=Coverage)
    step: StepTime = field(default_factory=StepTime)
    memory: Memory = field(default_factory=Memory)
    original: Original = field(default_factory=Original)
    inputs: InputCounts = field(default_factory=InputCounts)
    ops: list[OpRow] = field(default_factory=list)
    collectives: list[CollectiveRow] = field(default_factory=list)
    verification: Verification | None = None
    plan: Plan = field(default_factory=lambda: Plan())
    warnings: list[Notice] = field(default_factory=list)
    whole_step: WholeStep | None = None
    modules: list[ModuleRow] = field(default_factory=list)  # Each after its parent.


def is_operator_benchmark(result: Result) -> bool:
    """The other kind of Result is a replay of a step. The rows of this kind are CallRows."""
    return result.settings.get("benchmark") == BENCHMARK


def site_texts(result: Result) -> dict[tuple[int, int | None], str]:
    """By rank and node, text such as " in blocks.3.mlp.up at model.py:88" for the ops that have a site."""
    known = (op for op in result.ops if op.module or op.source)
    return {(op.rank, op.node): describe_site(op.module, op.source) for op in known}


def describe_row(result: Result, row: Skip | Mismatch) -> str:
    """The op that it is about, for messages."""
    return f"node {row.node} ({row.name}){site_texts(result).get((row.rank, row.node), '')}"
