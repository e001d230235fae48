"""The DAG of one step: ops, the values that flow between them, and the storage behind those."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import mul
from typing import TYPE_CHECKING, Any, NamedTuple

from etreplay.operators.resolve import Operator
from etreplay.operators.rules import Call
from etreplay.results.model import Clock
from etreplay.results.notice import Notice
from etreplay.trace.model import Group, Kernel, Node, TensorRef, Timing, Trace

if TYPE_CHECKING:
    import networkx

COMPUTE, COLLECTIVE, WAIT, KERNEL = "compute", "collective", "wait", "kernel"


class Buffer:
    """One life of a storage: from its allocation to the next tensor that gets its address."""

    __slots__ = ("dtype", "is_saved_state", "latest", "pinned", "producer", "readers", "views", "writer")

    def __init__(self, dtype: str, producer: Op | None) -> None:
        self.dtype = dtype
        self.producer = producer  # None: it comes from outside the selected ops.
        self.writer = producer
        self.readers: list[Op] = []  # Since the last write.
        self.views: dict[tuple[Any, ...], Value] = {}
        self.latest: Value | None = None
        self.pinned = False  # It is page-locked host memory.
        self.is_saved_state = False  # A kernel left it for its backward, in a form of its own.


class Value:
    """One tensor object: a view of a buffer."""

    __slots__ = ("buffer", "producer", "ref", "retired")

    def __init__(self, ref: TensorRef, buffer: Buffer, producer: Op | None) -> None:
        self.ref = ref
        self.buffer = buffer
        self.producer = producer  # None for an input, and for a view that no recorded op made.
        self.retired = False  # An op has since changed this object's sizes or storage in place.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape

    @property
    def dtype(self) -> str:
        return self.ref.dtype

    @property
    def strides(self) -> tuple[int, ...] | None:
        return self.ref.strides

    @property
    def numel(self) -> int:
        return self.ref.numel

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Number(NamedTuple):
    """A Python number in a Tensor argument."""

    kind: str  # The dtype that the trace shows for it.
    value: bool | int | float | complex | None  # None: the trace lost it.


class StorageOf(NamedTuple):
    """A Storage argument."""

    value: Value


class Context(NamedTuple):
    """Where in the step an op ran."""

    phase: str = "forward"
    scope: tuple[str, ...] = ()


@dataclass
class Collective:
    """A call into torch.distributed. Its op's arguments are `[inputs, outputs]`, two flat lists."""

    kind: str
    form: str  # The kind, or a variant of it such as all_gather_base or all_reduce_coalesced.
    groups: tuple[Group, ...]  # Those it may have run on, the likeliest first; one where the trace says.
    reduce_op: str | None = None
    peer: int | None = None  # Root, source or destination, as a rank within the group.
    tag: int = 0
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    is_async: bool = True
    on_callers_stream: bool = False  # As synchronous calls are since torch 2.8; else on the backend's own.
    barrier_device: str = ""  # A barrier has no tensors to tell its backend by.
    work: tuple[Any, ...] | None = None  # What its recorded wait will refer to.
    stands_in: bool = False  # It replaces a custom op.


class Op:
    """One call that a replay makes."""

    __slots__ = (
        "after",
        "args",
        "collective",
        "context",
        "doubtful",
        "facts",
        "held_by",
        "kind",
        "node",
        "operator",
        "reads",
        "results",
        "stream",
        "waits",
        "writes",
    )

    def __init__(self, node: Node, operator: Operator, context: Context, kind: str = COMPUTE) -> None:
        self.node = node
        self.operator = operator
        self.context = context
        self.kind = kind
        self.collective: Collective | None = None
        self.args: list[Any] = []  # In the recorded order, with a Value or Number for each tensor.
        self.results: list[Any] = []
        self.reads: list[Value] = []  # Every tensor among the arguments.
        self.writes: list[Value] | tuple[()] = ()  # Those of them that it changes.
        self.after: dict[Op, str] = {}  # The ops that it must follow, each with the hazard between them.
        self.waits: list[Op] | tuple[()] = ()  # Collectives that must finish before it starts.
        self.facts: dict[Value, TensorRef] | None = None  # Recorded ranges and contents of its arguments.
        self.doubtful: Value | None = None  # An operand that may really be a Python number.
        self.stream: int | None = None  # The CUDA stream that it ran on in the original, if that is known.
        self.held_by: list[Op] | tuple[()] = ()  # Its stream was seen to wait for one of these, on another.

    @property
    def id(self) -> int:
        return self.node.id

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """What it ran in the original, as far as a profile shows."""
        return self.node.timing.kernels if self.node.timing else ()

    @property
    def tensors(self) -> list[Value]:
        """Its arguments' and its results'."""
        return [*self.reads, *leaves(self.results, Value)]

    @property
    def uses_gpu(self) -> bool:
        return any(value.ref.device not in ("cpu", "meta", "") for value in self.tensors)

    @property
    def original_time(self) -> tuple[float | None, Clock]:
        """Microseconds, and their clock: its kernels' if it ran on a GPU, else the host's."""
        timing = self.node.timing
        # Chakra files show every transfer as a device's work, gloo's too.
        on_gloo = self.collective and {value.ref.device for value in self.tensors} == {"cpu"}
        if timing and not on_gloo and (timing.device_us or self.uses_gpu):
            return timing.device_us, "device"  # None if its kernels are unknown: a launch's time is no guide.
        return timing.host_us if timing else None, "host"

    @property
    def reported_kind(self) -> str:
        return COMPUTE if self.kind == KERNEL else self.kind

    @property
    def only_aliases(self) -> bool:
        """Whether it returned views and touched no contents. `reshape` and `to` do so only sometimes."""
        return self.operator.view and all(
            value.buffer.producer is not self for value in leaves(self.results, Value)
        )

    @property
    def shapes(self) -> str:
        texts = [repr(value) for value in self.reads[:8]]
        if len(self.reads) > 3 and len(set(texts)) == 1 and len(set(map(repr, self.reads))) == 1:
            return f"{len(self.reads)} of {texts[0]}"
        return ", ".join(texts) + (f" and {len(self.reads) - 8} more" if len(self.reads) > 8 else "")

    def call(self) -> Call:
        return Call(self.operator.name, dict(zip(self.operator.names, self.args, strict=False)), self.results)

    def __repr__(self) -> str:
        return f"Op({self.id}, {self.name!r})"


@dataclass(frozen=True)
class Selection:
    """Which ops of a trace to replay."""

    step: int | str | None = None  # A step's number, or "all". By default a typical step.
    subgraph: str | None = None
    ops: str = "all"
    skip: tuple[str, ...] = ()
    trust_kernels: bool = False


class Missing(NamedTuple):
    """Work of the step that no op stands for. It counts as skipped."""

    node: int  # Its own, or else the one around it; 0 if there is none.
    name: str
    reason: str
    timing: Timing | None
    context: Context = Context()

    @property
    def original_time(self) -> tuple[float | None, Clock]:
        if self.timing and self.timing.device_us:
            return self.timing.device_us, "device"
        return self.timing.host_us if self.timing else None, "host"


@dataclass
class Graph:
    trace: Trace
    selection: Selection
    ops: list[Op]  # In issue order. Every edge points forward in it.
    steps: list[int]
    step: int | None
    spans: list[Node]  # The labels that bound the selection, if any do.
    final_waits: list[Op] = field(default_factory=list)  # Collectives still pending when the step ends.
    left_out: int = 0  # Ops within the spans that --ops or --skip removed.
    excluded: dict[int, str] = field(default_factory=dict)  # Nodes that are no work of the step, and why.
    outside: dict[str, int] = field(default_factory=dict)  # How many of the file's ops each cause leaves out.
    missing: list[Missing] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def to_networkx(self) -> networkx.DiGraph:
        """The DAG, with the trace's node ids as its nodes."""
        import networkx

        dag = networkx.DiGraph(name=self.trace.name)
        for op in self.ops:
            dag.add_node(op.id, name=op.name, shapes=op.shapes, phase=op.context.phase, kind=op.reported_kind)
            if op.node.timing:
                dag.nodes[op.id]["original_us"] = op.original_time[0]
            dag.add_edges_from(
                (earlier.id, op.id, {"hazard": hazard}) for earlier, hazard in op.after.items()
            )
        return dag


def leaves(tree: list[Any], kind: type) -> Iterator[Any]:
    """The items of one type in nested argument lists."""
    for item in tree:
        if type(item) is kind:
            yield item
        elif type(item) is list:
            yield from leaves(item, kind)


def extent(ref: TensorRef) -> int:
    """How many elements a storage needs to hold this view."""
    if not ref.numel:
        return 0
    if ref.strides is None:
        return ref.offset + ref.numel
    return ref.offset + 1 + sum(map(mul, ref.shape, ref.strides)) - sum(ref.strides)


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.numel * value.ref.itemsize for value in values)
