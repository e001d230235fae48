"""One rank's trace, whatever file format it came from."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from etreplay.results.notice import Notice

SCOPE_BACKWARD = 1
SCOPE_USER = 7
STEP_LABEL = "ProfilerStep#"
MARKER_PREFIX = "[pytorch|profiler|"  # The observer's own nodes, for the process and for each thread.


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


KernelKey = tuple[int | None, float]  # The stream and the start, which no two kernels share.


class Kernel(NamedTuple):
    """A span of work that ran apart from the calling thread: on a GPU stream, or in a gloo worker."""

    name: str
    start_us: float
    duration_us: float
    stream: int | None
    thread: int | None = None  # The system's number for a gloo worker.
    grid: tuple[int, ...] = ()  # Three numbers for the grid, then three for the block.
    nbytes: int | None = None  # For a copy or a memset.
    held_by: tuple[KernelKey, ...] = ()  # It was kept from starting until one of these had ended.

    @property
    def key(self) -> KernelKey:
        return self.stream, self.start_us


@dataclass(slots=True)
class Timing:
    """What a node cost in the original run, the nodes below it included."""

    start_us: float  # On the profile's clock; only differences within one trace mean anything.
    host_us: float
    device_us: float | None = None  # None if the profile has no GPU activity, or lost some of this node's.
    kernels: tuple[Kernel, ...] = ()
    other_shapes: bool = False  # The profiled step gave this op other shapes than the traced one.


class Decoder(Protocol):
    """Turns the bytes that a reader kept for a node into arguments."""

    def decode(self, node: Node, raw: bytes) -> list[Argument]: ...


# Adds what another file knows about a node's inputs, in place.
Amendment = Callable[[list[Argument]], None]


class Node:
    """An operator call or a label. Arguments are decoded when first asked for, which can raise InputError."""

    __slots__ = (
        "_amendments",
        "_attrs",
        "_inputs",
        "_outputs",
        "children",
        "decoder",
        "end_order",
        "id",
        "name",
        "parent",
        "parent_id",
        "raw_inputs",
        "raw_outputs",
        "record_id",
        "schema",
        "scope",
        "sequence",
        "thread",
        "timing",
    )

    def __init__(
        self,
        id: int,
        name: str,
        parent_id: int = 0,
        record_id: int = 0,
        sequence: int = -1,
        scope: int = 0,
        thread: int = 1,
        schema: str = "",
        attrs: dict[str, Any] | None = None,
        raw_inputs: bytes = b"",
        raw_outputs: bytes = b"",
        decoder: Decoder | None = None,
    ) -> None:
        self.id = id
        self.name = name
        self.parent_id = parent_id  # As recorded; 0 where the observer gave up on the node.
        self.record_id = record_id
        self.sequence = sequence  # Autograd's sequence number, or -1.
        self.scope = scope
        self.thread = thread
        self.schema = schema  # Empty for all but dispatcher ops.
        self.raw_inputs = raw_inputs
        self.raw_outputs = raw_outputs
        self.decoder = decoder
        self.end_order = 0  # Its place in the file, where the observer writes each node when it ends.
        self.parent: Node | None = None
        self.children: list[Node] = []  # In start order.
        self.timing: Timing | None = None
        self._attrs = dict(attrs) if attrs else None
        self._inputs: list[Argument] | None = None
        self._outputs: list[Argument] | None = None
        self._amendments: tuple[Amendment, ...] = ()

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.name!r})"

    @property
    def inputs(self) -> list[Argument]:
        inputs = self._inputs
        if inputs is None:
            inputs = self.decoder.decode(self, self.raw_inputs) if self.decoder else []
            for amendment in self._amendments:
                amendment(inputs)
            self._inputs = inputs
        return inputs

    @inputs.setter
    def inputs(self, inputs: list[Argument]) -> None:
        self._inputs = inputs

    @property
    def outputs(self) -> list[Argument]:
        outputs = self._outputs
        if outputs is None:
            outputs = self._outputs = self.decoder.decode(self, self.raw_outputs) if self.decoder else []
        return outputs

    @outputs.setter
    def outputs(self, outputs: list[Argument]) -> None:
        self._outputs = outputs

    @property
    def attrs(self) -> dict[str, Any]:
        """The rarer, non-empty attributes: kernel_file, pg_name, comm_size and so on."""
        if self._attrs is None:
            self._attrs = {}
        return self._attrs

    def attr(self, name: str) -> Any:
        """`attrs.get(name)`, without the cost of a dictionary for each node that has none."""
        return self._attrs.get(name) if self._attrs else None

    def amend(self, amendment: Amendment) -> None:
        if self._inputs is None:
            self._amendments += (amendment,)
        else:
            amendment(self._inputs)


def is_marker(node: Node) -> bool:
    return node.name.startswith(MARKER_PREFIX)


@dataclass(frozen=True)
class Group:
    """A process group."""

    name: str
    description: str
    ranks: tuple[int, ...]  # Global ranks, written out in full.
    backend: str


class Launch(NamedTuple):
    """One call that put work on the GPU in the profiled step."""

    node: Node | None  # The innermost one around it.
    at_us: float
    kernels: tuple[Kernel, ...]
    is_graph: bool = False


class Untraced(NamedTuple):
    """An operator call that the profile shows, and for which the trace has no node."""

    node: Node | None  # The innermost one around it.
    names: tuple[str, ...]  # Its own, then those of such calls inside it.
    timing: Timing  # Without the calls inside it that do have nodes.


@dataclass
class Baseline:
    """Where the nodes' timings come from."""

    source: str  # kineto or kineto+observer
    path: Path | None = None
    device: str | None = None
    steps: int = 1  # How many steps each node's time is the median of.
    has_timeline: bool = True  # False if the file holds durations alone, so that no start_us means anything.
    launches: list[Launch] = field(default_factory=list)  # Less those of `untraced`.
    untraced: list[Untraced] = field(default_factory=list)


@dataclass
class Recording:
    """What etreplay's recorder saved beside the trace."""

    step_ms: list[float] = field(default_factory=list)  # Unprofiled.
    environment: dict[str, Any] = field(default_factory=dict)  # torch, device, threads, tf32, cudnn_benchmark
    page_faults: int | None = None  # In an unprofiled step.
    may_have_raised: bool = True  # The recorder gives parents to the orphans that a raising op leaves.


@dataclass
class Trace:
    name: str
    path: Path
    schema: str
    pid: int | None
    nodes: list[Node]  # Every node, in start order.
    roots: list[Node]  # The nodes without a parent. The tree below them has no cycle and holds every node.
    rank: int | None = None
    world_size: int = 1
    groups: list[Group] = field(default_factory=list)
    baseline: Baseline | None = None
    recording: Recording | None = None
    warnings: list[Notice] = field(default_factory=list)  # Grows if decoding an argument takes a repair.
    resource: Callable[[str], bytes | None] = lambda name: None  # A file of the resources folder, by name.

    @cached_property
    def digest(self) -> str:
        """Names the recorded work, whatever the file is called and however it is packed."""
        digest = hashlib.sha256()
        for node in self.nodes:
            text = f"{node.name}|{node.schema}|{node.attr('comm_size')}|".encode(errors="replace")
            digest.update(text + (node.raw_inputs + node.raw_outputs).translate(None, b" "))
        return digest.hexdigest()[:16]
