"""The DAG of one step: ops, the values that flow between them, and the storage behind those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from etreplay.core.collectives import Collective
from etreplay.core.errors import require
from etreplay.core.notice import Notice
from etreplay.core.recorded import (
    NO_SITE,
    Allocation,
    CallSite,
    Group,
    Kernel,
    Packed,
    TensorRef,
    Timing,
    describe_op,
    layout_text,
    leaves,
    shapes_text,
)
from etreplay.core.text import printable, steps_text
from etreplay.graph.triton.source import KernelSource
from etreplay.operators import traits
from etreplay.operators.resolve import Operator
from etreplay.operators.rules import Call
from etreplay.results.model import Clock
from etreplay.trace.model import Node, walk

if TYPE_CHECKING:
    import networkx

COMPUTE, COLLECTIVE, WAIT, KERNEL = "compute", "collective", "wait", "kernel"


@dataclass(eq=False, slots=True)
class Buffer:
    """One life of a storage: from its allocation to the next tensor that gets its address."""

    dtype: str
    producer: Op | None  # None: it comes from outside the selected ops.
    pinned: bool = False  # It is page-locked host memory.
    is_saved_state: bool = False  # A kernel left it for its backward, in a form of its own.
    allocation: Allocation | None = None  # The original's memory behind it, if the recorder saw that.
    blank_elements: int = 0  # If compiled code allocated it, with no op, just before its producer wrote it.
    magnitude: float | None = None  # Of a lone float that is older than the step, if the recorder saw that.


@dataclass(eq=False, slots=True)
class Value:
    """One tensor object: a view of a buffer."""

    ref: TensorRef
    buffer: Buffer
    producer: Op | None  # None for an input, and for a view that no recorded op made.
    reshaped: bool = False  # A later op changes this object's sizes or storage in place.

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
        return layout_text(self.ref)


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


class MaybeNumber(NamedTuple):
    """An operand that has the address of a live tensor, but may be a Python number that reused it."""

    value: Value
    is_zero_divisor: bool  # As a tensor it would be, since an `item` showed it to be 0.


@dataclass(eq=False, slots=True)
class Op:
    """One call that a replay makes."""

    node: Node  # The recorded call, with the calls that it made.
    operator: Operator
    context: Context
    kind: str = COMPUTE
    # In the recorded order, with a Value or Number for each tensor. A collective's are [inputs, outputs].
    args: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    reads: list[Value] = field(default_factory=list)  # Every tensor among the arguments.
    writes: Sequence[Value] = ()  # Those of them that it changes.
    after: dict[Op, str] = field(default_factory=dict)  # The ops that it must follow, each with the reason.
    waits: Sequence[Op] = ()  # Collectives that must finish before it starts.
    collective: Collective | None = None
    triton: KernelSource | None = None
    saved: dict[Value, TensorRef] | None = None  # Its arguments whose range or contents were recorded.
    maybe_number: MaybeNumber | None = None
    stream: int | None = None  # The CUDA stream that it ran on in the original, if that is known.
    held_by: Sequence[Op] = ()  # Its stream was seen to wait for one of these, on another.
    id: int = field(init=False)
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.name = self.node.id, self.node.name

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """What it ran in the original, as far as a profile shows."""
        return self.node.timing.kernels if self.node.timing else ()

    @property
    def inner_calls(self) -> Iterator[Node]:
        """The calls that this op made in the original, at every depth."""
        return walk(self.node.children)

    @property
    def tensors(self) -> list[Value]:
        """The tensors among its arguments and its results."""
        return self.reads + leaves(self.results, Value)

    @property
    def uses_gpu(self) -> bool:
        return any(value.ref.device not in ("cpu", "meta", "") for value in self.tensors)

    @property
    def timing(self) -> Timing | None:
        """What this very call took in the original."""
        timing = self.node.timing
        return None if timing is None or timing.other_size else timing

    @property
    def original_time(self) -> tuple[float | None, Clock]:
        """Microseconds, and their clock: its kernels' if it ran on a GPU, else the host's."""
        timing = self.timing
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
        return self.operator.view and not any(map(self.allocates, leaves(self.results, Value)))

    @property
    def compute_stream(self) -> int | None:
        """The stream that was current when it was called. Most collectives run on their backend's instead."""
        on_callers = self.collective.on_callers_stream if self.collective else self.kind != WAIT
        return self.stream if on_callers else None

    def allocates(self, value: Value) -> bool:
        """Whether the value's memory comes from this call."""
        producer = value.buffer.producer
        return producer is not None and producer.node is self.node

    def with_number(self) -> Op:
        """A copy in which the operand that may be a Python number is one."""
        assert self.maybe_number is not None
        operand = self.maybe_number.value
        args = [Number(operand.dtype, None) if each is operand else each for each in self.args]
        reads = [value for value in self.reads if value is not operand]
        return replace(self, args=args, reads=reads, maybe_number=None)

    @property
    def shapes(self) -> str:
        texts = list(map(repr, self.reads))
        if traits.QUANTISED in self.name:
            texts += [f"{each.dtype}{list(each.shape)}" for each in leaves(self.args, Packed)]
        return shapes_text(texts)

    def call(self) -> Call:
        return Call(self.operator.name, dict(zip(self.operator.names, self.args, strict=False)), self.results)

    def describe(self) -> str:
        return describe_op(self.id, self.name, self.node.site.module_path, self.node.site.source)

    def __repr__(self) -> str:
        return f"Op({self.id}, {self.name!r})"


class Missing(NamedTuple):
    """Work of the step that no op stands for. It counts as skipped."""

    node: int  # Its own, or else the one around it; 0 if there is none.
    name: str
    reason: str
    timing: Timing | None
    context: Context = Context()
    site: CallSite = NO_SITE

    @property
    def original_time(self) -> tuple[float | None, Clock]:
        if self.timing and self.timing.device_us:
            return self.timing.device_us, "device"
        return self.timing.host_us if self.timing else None, "host"


class StepMemory(NamedTuple):
    """The original's tensor memory on the device that it computed on."""

    device: str
    peak_bytes: int
    allocations: list[Allocation]  # All but those that lived within one op.


@dataclass(frozen=True)
class Graph:
    """The ops of one rank's step, or of several steps in a row. Each has its edges, in `after`."""

    name: str
    path: Path
    rank: int
    world_size: int
    groups: list[Group]
    device: str | None  # The GPU that the original was profiled on.
    has_timeline: bool  # The ops' timings have true start times.
    steps: list[int]  # All that the trace has.
    chosen: dict[int, float]  # The node id at which each of its steps begins. Empty for the whole trace.
    subgraph: str | None
    op_kinds: str  # all, compute or comms, as --ops chose.
    spans: list[Node]  # The labels that bound the selection, if any do.
    ops: list[Op]  # In issue order. Every edge points forward in it.
    final_waits: list[Op]  # Collectives still pending when the step ends.
    left_out: int  # Ops within the spans that --ops or --skip removed.
    missing: list[Missing] = field(default_factory=list)
    outside: dict[str, int] = field(default_factory=dict)  # How many of the file's ops each cause leaves out.
    warnings: list[Notice] = field(default_factory=list)
    memory: StepMemory | None = None
    inferred_dataflow: bool = False
    has_hidden_work: bool = False  # The original did work that left no op.
    # If a module is the selection: each run of its outermost nodes that no other work interrupts.
    stretches: Sequence[Sequence[Node]] = ()
    early_streams: frozenset[int] = frozenset()  # They do not wait for the other streams' previous step.

    @property
    def step(self) -> int | None:
        """The number of its first step."""
        return next(iter(self.chosen), None)

    @property
    def step_count(self) -> int:
        return len(self.chosen) or 1

    def step_of(self, node: int) -> int | None:
        """The number of the step that holds this node, if the graph has several."""
        if len(self.chosen) < 2:
            return None
        return next((number for number, start in reversed(self.chosen.items()) if start <= node), self.step)

    @cached_property
    def devices(self) -> list[str]:
        """The recorded devices, in order of first use."""
        values = (value for op in self.ops for value in op.tensors)
        return [device for device in dict.fromkeys(value.ref.device for value in values) if device]

    @property
    def streams(self) -> list[int]:
        """The streams that ops were called on, the busiest first. Empty if no profile tells."""
        counts = Counter(op.compute_stream for op in self.ops)
        return [stream for stream, _ in counts.most_common() if stream is not None]

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def listed(items: Iterable[Any]) -> str:
            return ", ".join(map(text, items))

        def text(item: Any) -> str:
            if type(item) is Value:  # It shows its layout where it first appears.
                return names.get(item) or f"{names.setdefault(item, f'%{len(names) + 1}')}: {item!r}"
            return f"[{listed(item)}]" if type(item) is list else repr(item)

        lines = [f"graph {self.name}, rank {self.rank}, {steps_text(list(self.chosen)) or 'all steps'}"]
        for op in self.ops:
            line = f"  {op.id} {op.name}({listed(op.args)})"
            if op.results:
                line += f" -> {listed(op.results)}"
            if op.after:
                line += f"  # after {', '.join(f'{earlier.id} ({why})' for earlier, why in op.after.items())}"
            lines.append(line)
        lines += [f"  missing: {each.name}, because {each.reason}" for each in self.missing]
        return "\n".join(map(printable, lines))

    def check(self) -> None:
        """Raises InvariantError unless the ops' order agrees with their edges and their values."""
        earlier: set[Op] = set()
        for op in self.ops:
            require(earlier.issuperset([*op.after, *op.waits]), op, "an edge does not point forward")
            require(set(op.writes) <= set(op.reads), op, "it writes a tensor that is not its argument")
            require((op.kind == COLLECTIVE) == bool(op.collective), op, "its kind and collective disagree")
            producers = {value.producer for value in op.reads if value.producer and op.kind != WAIT}
            require(producers <= op.after.keys(), op, "it lacks a producer's edge")
            earlier.add(op)
        require(earlier.issuperset(self.final_waits), self.name, "it waits for an op that it does not have")
        require(len({op.id for op in self.ops}) == len(self.ops), self.name, "two ops share an id")

    def to_networkx(self) -> networkx.DiGraph:
        """The DAG, with the trace's node ids as its nodes."""
        import networkx

        dag = networkx.DiGraph(name=self.name)
        for op in self.ops:
            dag.add_node(op.id, name=op.name, shapes=op.shapes, phase=op.context.phase, kind=op.reported_kind)
            site = {"module": op.node.site.module_path, "source": op.node.site.source}
            dag.nodes[op.id].update({key: text for key, text in site.items() if text})
            if op.timing:
                dag.nodes[op.id]["original_us"] = op.original_time[0]
            dag.add_edges_from(
                (earlier.id, op.id, {"hazard": hazard}) for earlier, hazard in op.after.items()
            )
        return dag


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.numel * value.ref.itemsize for value in values)
