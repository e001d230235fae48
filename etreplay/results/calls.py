"""The rows of an operator benchmark. Its file is a result like any other, with more keys in each row."""

from dataclasses import dataclass, field

from etreplay.results.model import OpRow

BENCHMARK = "ops"  # In `settings.benchmark`.


@dataclass
class Backward:
    """Calls that autograd made for the calls of one forward row."""

    node: int  # Names their row.
    name: str
    count: int


@dataclass
class CallRow(OpRow):
    """All calls that are alike, named by the node of the first.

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
