"""One rank's trace, whatever file format it came from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from etreplay.results.notice import Notice

SCOPE_BACKWARD = 1
SCOPE_USER = 7


class TensorRef(NamedTuple):
    """A tensor as one node saw it. Both ids are addresses, which later tensors reuse."""

    id: int
    storage: int  # 0: it has none (sparse, MKLDNN, jagged).
    offset: int  # In elements.
    numel: int
    itemsize: int
    device: str
    dtype: str  # torch's name, such as "float32"; an unknown spelling is kept as written.
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None in traces that lack them.
    range: tuple[int, int] | None = None  # Inclusive bounds of its values.
    data: Callable[[], bytes] | None = None  # Its elements in row-major order, where saved and sound.
    number: bool | int | float | complex | None = None  # The Python number that it stood for, if saved.


class Opaque(NamedTuple):
    """An argument of which the trace kept only the type: Object, Generator, ComplexDouble and the like."""

    type: str


class Exact(float):
    """A float known at full precision. A plain float in a trace was rounded to six decimals."""


# A TensorRef, Opaque, None (an undefined tensor too), bool, int, float, complex, str, or a list of these.
Argument = Any


class Kernel(NamedTuple):
    """A span of work that ran apart from the calling thread: on a GPU stream, or in a gloo worker."""

    name: str
    start_us: float
    duration_us: float
    stream: int | None


@dataclass(slots=True)
class Timing:
    """What a node cost in the original run, the nodes below it included."""

    start_us: float  # On the profile's clock; only differences within one trace mean anything.
    host_us: float
    device_us: float | None = None  # None if the profile has no GPU activity at all.
    kernels: tuple[Kernel, ...] = ()


class Node:
    """An operator call or a label. Arguments are decoded when first asked for."""

    id: int
    name: str
    schema: str  # Empty for all but dispatcher ops.
    parent: Node | None
    children: list[Node]  # In start order.
    thread: int
    scope: int
    record_id: int
    sequence: int  # Autograd's sequence number, or -1.
    timing: Timing | None
    inputs: list[Argument]
    outputs: list[Argument]
    attrs: dict[str, Any]  # The rarer, non-empty attributes: kernel_file, pg_name, comm_size and so on.


@dataclass(frozen=True)
class Group:
    """A process group."""

    name: str
    description: str
    ranks: tuple[int, ...]  # Global ranks, written out in full.
    backend: str


@dataclass
class Baseline:
    """Where the nodes' timings come from."""

    source: str  # kineto or kineto+observer
    path: Path | None = None
    device: str | None = None
    steps: int = 1  # How many steps each node's time is the median of.
    graph_launches: int = 0  # CUDA graph launches, whose work no node shows.
    unattributed_us: float = 0.0  # GPU time in the traced window that belongs to no node.


@dataclass
class Recording:
    """What etreplay's recorder saved beside the trace."""

    step_ms: list[float] = field(default_factory=list)  # Unprofiled.
    environment: dict[str, Any] = field(default_factory=dict)  # torch, device, threads, tf32, cudnn_benchmark


@dataclass
class Trace:
    name: str
    path: Path
    digest: str
    schema: str
    pid: int | None
    nodes: list[Node]  # Every node, in start order.
    roots: list[Node]  # The nodes without a parent. The tree below them has no cycle and holds every node.
    rank: int | None = None
    world_size: int = 1
    groups: list[Group] = field(default_factory=list)
    baseline: Baseline | None = None
    recording: Recording | None = None
    warnings: list[Notice] = field(default_factory=list)
    resource: Callable[[str], bytes | None] = lambda name: None  # A file of the resources folder, by name.
