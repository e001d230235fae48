"""One rank's trace, whatever file format it came from."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from etreplay.core.errors import require
from etreplay.core.gpu_state import GpuState
from etreplay.core.notice import Notice
from etreplay.core.recorded import (
    NO_SITE,
    CallSite,
    DeviceMemory,
    Group,
    Kernel,
    Library,
    TensorRef,
    Timing,
    layout_text,
)
from etreplay.core.text import excerpt
from etreplay.core.variation import Variation
from etreplay.core.yardstick import Settled
from etreplay.trace.events import Events, ProfiledStep

SCOPE_BACKWARD = 1
SCOPE_USER = 7
STEP_LABEL = "ProfilerStep#"
PARAM_COMMS = "record_param_comms"  # The node in which NCCL describes a collective.
EVALUATE_LABEL = "autograd::engine::evaluate_function"  # Around each backward function.
OPTIMIZER_LABEL = "Optimizer.step#"
LOADING_LABEL = "enumerate(DataLoader)"
# DDP copies the reduced gradients back when backward ends, outside the engine's own labels.
BACKWARD_LABELS = (EVALUATE_LABEL, "torch.distributed.ddp.reducer::")
INDUCTOR_LABEL = "## Call CompiledFxGraph"
GRAPH_LABEL = "CUDA graph "  # The recorder puts it around a launch, with the number of the capture.
NOT_COPIED = "not-copied.py"  # The `kernel_file` of a launch whose source the recorder could not write.
GROUP_TABLE = "## process_group:init ##"
COMPILED_LABELS = ("Torch-Compiled Region", "CompiledFunction")
ACCUMULATES_GRADIENT = "torch::autograd::AccumulateGrad"
PYTHON_LAYERS = ("PythonSubclass", "PythonDispatchMode")  # The labels around a `__torch_dispatch__`.
PROFILE_SCHEMA = "kineto"  # The `schema` of a trace that was read from a Kineto profile alone.
MARKER_PREFIX = "[pytorch|profiler|"  # The observer's own nodes, for the process and for each thread.

_GPU_TENSOR = re.compile(rb'"(?:cuda|xpu|hpu|mtia|mps|npu)(?::\d+)?"\]')  # A tensor ends with its device.

# A TensorRef, Packed, Opaque, None (an undefined tensor too), a number, a str, or a list of these.
Argument = Any


# Turns the bytes that a reader kept for a node into arguments. See arguments.py.
Decoder = Callable[["Node", bytes], list[Argument]]

# Completes a node's decoded inputs, in place, with values from another file. See input_patches.py.
InputPatch = Callable[[list[Argument]], None]


class Node:
    """An operator call or a label. Arguments are decoded when first asked for, which can raise InputError."""

    __slots__ = (
        "_attrs",
        "_inputs",
        "_outputs",
        "_patches",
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
        "site",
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
        self.site: CallSite = NO_SITE
        self._attrs = dict(attrs) if attrs else None
        self._inputs: list[Argument] | None = None
        self._outputs: list[Argument] | None = None
        self._patches: tuple[InputPatch, ...] = ()

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.name!r})"

    def __copy__(self) -> "Node":
        """The general way is slow for slots, and a trace is copied node by node."""
        ids = self.parent_id, self.record_id, self.sequence, self.scope, self.thread
        new = Node(self.id, self.name, *ids, self.schema, self._attrs, self.raw_inputs, self.raw_outputs)
        new.decoder, new.end_order, new.timing, new.site = (
            self.decoder,
            self.end_order,
            self.timing,
            self.site,
        )
        new.parent, new.children = self.parent, self.children
        new._inputs, new._outputs, new._patches = self._inputs, self._outputs, self._patches
        return new

    @property
    def inputs(self) -> list[Argument]:
        inputs = self._inputs
        if inputs is None:
            inputs = self.decoder(self, self.raw_inputs) if self.decoder else []
            for patch in self._patches:
                patch(inputs)
            self._inputs = inputs
        return inputs

    @inputs.setter
    def inputs(self, inputs: list[Argument]) -> None:
        self._inputs = inputs

    @property
    def outputs(self) -> list[Argument]:
        outputs = self._outputs
        if outputs is None:
            outputs = self._outputs = self.decoder(self, self.raw_outputs) if self.decoder else []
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

    def patch_inputs(self, patch: InputPatch) -> None:
        if self._inputs is None:
            self._patches += (patch,)
        else:
            patch(self._inputs)


def walk(nodes: list[Node]) -> Iterator[Node]:
    """`nodes` and all their descendants, depth first."""
    pending = nodes[::-1]
    while pending:
        node = pending.pop()
        yield node
        pending += node.children[::-1]


def inner_ops(node: Node) -> list[Node]:
    """The ops that `node` called directly, labels between them aside."""
    found, pending = [], node.children[::-1]
    while pending:
        child = pending.pop()
        if child.schema:
            found.append(child)
        else:
            pending += child.children[::-1]
    return found


def is_marker(node: Node) -> bool:
    return node.name.startswith(MARKER_PREFIX)


def is_kernel(node: Node) -> bool:
    """Whether it is a launch of a Triton kernel, and no operator's call."""
    return node.attr("kernel_backend") == "triton" or node.name.startswith("triton_")


class Launch(NamedTuple):
    """One call that put work on the GPU in the profiled step."""

    node: Node | None  # The innermost node that encloses the call.
    at_us: float
    kernels: tuple[Kernel, ...]
    is_graph: bool = False


class Untraced(NamedTuple):
    """An operator call that the profile shows, and for which the trace has no node."""

    node: Node | None  # The innermost node that encloses the call.
    names: tuple[str, ...]  # Its own name, then those of the untraced calls inside it.
    timing: Timing  # Without the calls inside it that do have nodes.


class Block(NamedTuple):
    """Tensor memory, as a profile taken with `profile_memory` shows it."""

    made_us: float
    nbytes: int
    freed_us: float


@dataclass
class Baseline:
    """Where the nodes' timings come from."""

    source: str  # kineto or kineto+observer
    path: Path | None = None
    device: str | None = None
    steps: int = 1  # How many steps each node's time is the median of.
    has_timeline: bool = True  # False if the file holds durations alone, so that no start_us means anything.
    launches: list[Launch] = field(default_factory=list)  # Except those made by `untraced` calls.
    untraced: list[Untraced] = field(default_factory=list)
    # For each step of the trace, the profiled steps that ran its ops. Empty if the observer slowed them.
    profiled_steps: list[list[ProfiledStep]] = field(default_factory=list)
    has_shapes: bool = False
    events: Events = field(default_factory=Events)
    blocks: list[Block] = field(default_factory=list)  # Only where the profile is the trace.
    accelerator: str | None = None  # The same. Its type, such as cuda or mps.


class Cycle(NamedTuple):
    """One in so many steps takes longer than the usual ones, which `step_ms` holds."""

    steps: int
    extra_ms: float  # What it adds to the mean.
    is_profiled: bool  # The profile was taken around such a step.


@dataclass
class Recording:
    """What etreplay's recorder saved beside the trace."""

    step_ms: list[float] = field(default_factory=list)  # Unprofiled.
    environment: dict[str, Any] = field(default_factory=dict)  # torch, device, threads, tf32, cudnn_benchmark
    page_faults: int | None = None  # In an unprofiled step.
    may_have_raised: bool = True  # The recorder saw orphaned nodes, as an op that raises leaves.
    memory: dict[str, DeviceMemory] = field(default_factory=dict)  # By device.
    timed_mode: str | None = None  # How `step_ms` ran, if the traced step ran without torch.compile.
    libraries: dict[str, Library] = field(default_factory=dict)  # By custom operator.
    waited: bool = False  # The recorder waited for the GPU around each step, which the program need not do.
    cycle: Cycle | None = None
    magnitudes: dict[int, float] = field(default_factory=dict)  # Of lone floats, by storage id.
    settled: Settled | None = None
    gpu_state: GpuState | None = None  # As the timed steps ended.
    # If it has a period, `step_ms` has whole rounds, each in the order of the traced steps.
    variation: Variation | None = None

    @property
    def samples_ms(self) -> list[float]:
        """Step times that are alike: for a cycle, the mean of each round."""
        period = (self.variation and self.variation.period) or 1
        return [fmean(self.step_ms[at : at + period]) for at in range(0, len(self.step_ms), period)]

    @property
    def typical_ms(self) -> float | None:
        """The median of steps that are alike, and the mean over those that differ."""
        period = (self.variation.period or len(self.step_ms)) if self.variation else 1
        places = [self.step_ms[at::period] for at in range(min(period, len(self.step_ms)))]
        return fmean(map(median, places)) if places else None


class ResizedFrom(NamedTuple):
    size: int
    sizes: tuple[int, ...]  # Of the recordings. The baseline is that of the largest.


@dataclass
class Knows:
    """What a trace's files tell. Later stages ask this, and not which kind of file they were."""

    # Which tensor is which. A profile does not say, and `open_trace` infers it if the profile has shapes.
    dataflow: Literal["recorded", "inferred", "unknown"] = "recorded"
    all_calls: bool = True  # False if a part of the files was lost, or the program failed during the step.
    inner_calls: bool = True  # Every call that an op made is listed.
    kernels: bool = True  # False for a profile of a GPU run that shows none.
    own_run: bool = True  # Its times, scalars and inner calls are of this very step. False once resized.
    names: bool = True  # False for a shared copy.

    @property
    def true_dataflow(self) -> bool:
        return self.dataflow == "recorded"


@dataclass
class Trace:
    """One rank's recorded calls, as a tree, with the original's timings. Only `trace/` changes it."""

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
    # Arguments are decoded on first use, for speed. One that needs a repair adds its warning then.
    warnings: list[Notice] = field(default_factory=list)
    resource: Callable[[str], bytes | None] = lambda name: None  # A file of the resources folder, by name.
    knows: Knows = field(default_factory=Knows)
    resized: ResizedFrom | None = None
    job_steps: Sequence[int] = ()  # Those that every rank takes by default, or they might not meet.

    @cached_property
    def digest(self) -> str:
        """A hash of the recorded work, whatever the file is called and however it is packed."""
        digest = hashlib.sha256()
        for node in self.nodes:
            text = f"{node.name}|{node.schema}|{node.attr('comm_size')}|".encode(errors="replace")
            digest.update(text + (node.raw_inputs + node.raw_outputs).translate(None, b" "))
        return digest.hexdigest()[:16]

    @property
    def accelerator(self) -> str | None:
        """The type of device that a profile shows to have been used."""
        return self.baseline.accelerator if self.baseline else None

    @cached_property
    def has_open_graphs(self) -> bool:
        """Whether it has ops that ran in CUDA graphs. Their attribute `graph` numbers the launch."""
        return any(node.attr("graph") for node in self.nodes)

    @property
    def share_like_traced(self) -> float:
        """Of the steps profiled around a loop's slow one, those that ran the trace's ops.

        It is below 1 if that step does other work, as a prefill does, and below half if it was traced.
        """
        cycle, baseline = self.recording and self.recording.cycle, self.baseline
        if not (cycle and cycle.is_profiled and baseline and baseline.events.steps):
            return 1.0
        return min(baseline.steps / len(baseline.events.steps), 1.0)

    @property
    def timed_mode(self) -> str | None:
        """The mode that the original was timed in, if its ops were traced in another."""
        recorded = self.recording.timed_mode if self.recording else None
        return recorded or ("cuda-graph" if self.has_open_graphs else None)

    @property
    def has_fake_ranks(self) -> bool:
        """It was recorded alone, under torch's fake process group."""
        return bool(self.groups) and all("fake" in group.backend for group in self.groups)

    def copy(self) -> "Trace":
        """A copy with nodes of its own, which the caller may change."""
        copies = {node: copy(node) for node in self.nodes}
        for node in copies.values():
            node.parent, node.children = (
                node.parent and copies[node.parent],
                [copies[c] for c in node.children],
            )
        baseline = self.baseline and replace(
            self.baseline,
            launches=[each._replace(node=each.node and copies[each.node]) for each in self.baseline.launches],
            untraced=[each._replace(node=each.node and copies[each.node]) for each in self.baseline.untraced],
        )
        roots = [copies[root] for root in self.roots]
        return replace(
            self, nodes=list(copies.values()), roots=roots, baseline=baseline, knows=copy(self.knows)
        )

    def __str__(self) -> str:
        lines = [f"trace {excerpt(self.name)}, rank {self.rank or 0} of {self.world_size}"]
        pending = [(root, 1) for root in reversed(self.roots)]
        while pending:
            node, depth = pending.pop()
            call = ""
            if node.schema:
                call = f"({_arguments_text(node.inputs)}) -> {_arguments_text(node.outputs)}"
            lines.append(f"{'  ' * depth}{node.id} {excerpt(node.name)}{call}")
            pending += [(child, depth + 1) for child in reversed(node.children)]
        return "\n".join(lines)

    def check(self) -> None:
        """Raises InvariantError unless the nodes form one forest."""
        reached = list(self.roots)
        for node in reached:
            require(all(child.parent is node for child in node.children), node, "a child has another parent")
            reached += node.children
            require(len(reached) <= len(self.nodes), node, "the tree has more nodes than the list")
        require(set(reached) == set(self.nodes), self.name, "the tree and the list hold other nodes")
        require(all(root.parent is None for root in self.roots), self.name, "a root has a parent")
        require(len({node.id for node in self.nodes}) == len(self.nodes), self.name, "two nodes share an id")


def lists_inner_calls(schema: str) -> bool:
    """Only the observer lists every call, and its schemas are version numbers."""
    return schema[:1].isdigit()


def uses_gpu(trace: Trace) -> bool:
    has_launches = trace.baseline is not None and bool(trace.baseline.launches)
    return has_launches or any(_GPU_TENSOR.search(node.raw_inputs) for node in trace.nodes)


def has_root(trace: Trace) -> bool:
    """The observer writes the node for the process last, so a file that was cut off lacks it."""
    return any(root.name.endswith("|process]") for root in trace.roots)


def _arguments_text(arguments: list[Argument]) -> str:
    """A tensor is shown with the id of its storage."""
    texts = []
    for item in arguments:
        if type(item) is TensorRef:
            texts.append(f"{excerpt(layout_text(item))}@{item.storage}")
        else:
            texts.append(f"[{_arguments_text(item)}]" if type(item) is list else repr(item))
    return ", ".join(texts)
