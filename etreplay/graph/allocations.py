"""Tying the allocations that the recorder saw to the graph's buffers, and saying what each buffer is for."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from math import inf

from etreplay.core.recorded import Allocation, MemoryKind, extent
from etreplay.graph.model import Buffer, Graph, Op, StepMemory, Value
from etreplay.trace.model import ACCUMULATES_GRADIENT, INDUCTOR_LABEL, Node, Trace

BLOCK_BYTES = 512  # CUDA's allocator rounds every size up to this.
_WEIGHTS = ("weight", "bias")  # Names of arguments.


@dataclass
class _Use:
    """How the step uses one buffer."""

    storage: int
    first: int  # Node ids.
    writer: Op | None  # The first op, if that is compiled code's and writes it.
    last: int = 0
    nbytes: int = 0
    elements: int = 0

    @property
    def spare_bytes(self) -> int:
        """How much larger its allocation may be."""
        return self.nbytes + BLOCK_BYTES


def renewals(trace: Trace) -> list[tuple[int, int]]:
    """Where the recorder knows an allocation's storage id: the node that it follows, and that id."""
    devices = trace.recording.memory.values() if trace.recording else ()
    return sorted(
        (a.made_at, a.storage) for each in devices for a in each.allocations if a.made_at and a.storage
    )


def is_what_was_timed(trace: Trace, graph: Graph) -> bool:
    """Whether the graph holds all that a recording's times and memory are of."""
    is_one_of_several = trace.recording and trace.recording.variation and graph.step_count < len(graph.steps)
    return graph.subgraph is None and not is_one_of_several


def link_allocations(trace: Trace, graph: Graph) -> StepMemory | None:
    """Sets each buffer's `allocation`, and the producer of those that Inductor allocated.

    None unless the recorder saw the very step that the graph holds.
    """
    recorded = trace.recording.memory if trace.recording else None
    if not recorded or graph.left_out or not graph.ops or not is_what_was_timed(trace, graph):
        return None
    device = next((each for each in graph.devices if each not in ("cpu", "meta")), "cpu")
    if (memory := recorded.get(device)) is None:
        return None
    starts, uses = sorted(op.id for op in graph.ops), _uses(graph, device)

    def op_at(place: int) -> int:
        return starts[position - 1] if (position := bisect_right(starts, place)) else 0

    made: dict[int, list[Allocation]] = defaultdict(list)  # By the op in or after which they were made.
    older = {each.storage: each for each in memory.allocations if each.storage and each.made_at is None}
    for each in sorted(memory.allocations, key=_by_size):
        if each.made_at is not None:
            made[op_at(each.made_at)].append(each)
    for buffer, use in sorted(uses.items(), key=lambda item: -item[1].last):
        if buffer.producer:
            buffer.allocation = _take(made[buffer.producer.id], use)
        elif (found := older.get(use.storage)) and _end(found) >= use.first:
            buffer.allocation = found
        elif use.writer:
            buffer.allocation = _take(made[op_at(use.first - 1)], use, most_spare=use.spare_bytes)

    def outlives_its_op(each: Allocation) -> bool:
        return each.made_at is None or each.freed_at is None or op_at(each.made_at) != op_at(each.freed_at)

    # What is left was allocated by no op, as by Inductor or a storage's `resize_`, or only C++ holds it.
    unnamed = [each for each in memory.allocations if each.made_at is None and not each.storage]
    left = sorted(
        filter(outlives_its_op, [*unnamed, *(each for own in made.values() for each in own)]), key=_by_size
    )
    unseen = []
    for buffer, use in uses.items():
        if not (buffer.producer or buffer.allocation):
            buffer.allocation = _take(left, use, made_by=use.first, most_spare=use.spare_bytes)
            if buffer.allocation is None:
                unseen.append(Allocation(use.nbytes, None, None))
                buffer.allocation = unseen[-1]
        if use.writer and not buffer.producer and buffer.allocation and buffer.allocation.made_at is not None:
            buffer.producer, buffer.blank_elements = use.writer, use.elements

    linked = {buffer.allocation for buffer in uses}
    allocations = [each for each in memory.allocations if each in linked or outlives_its_op(each)] + unseen
    unseen_bytes = sum(each.nbytes for each in unseen)
    if device == "cpu":  # torch keeps no total there, so the recorder's peak lacks what it could not see.
        return StepMemory(device, memory.peak_bytes + unseen_bytes, allocations)
    if memory.unknown_bytes > unseen_bytes:
        allocations.append(Allocation(memory.unknown_bytes - unseen_bytes, None, None))
    return StepMemory(device, memory.peak_bytes, allocations)


def _uses(graph: Graph, device: str) -> dict[Buffer, _Use]:
    uses: dict[Buffer, _Use] = {}
    for op in graph.ops:
        for value in op.tensors:
            if (ref := value.ref).device == device and ref.numel and ref.storage:
                if (use := uses.get(value.buffer)) is None:
                    writer = op if value in op.writes and _is_compiled(op.node) else None
                    use = uses[value.buffer] = _Use(ref.storage, op.id, writer)
                use.elements = max(use.elements, extent(ref))
                use.last, use.nbytes = op.id, max(use.nbytes, extent(ref) * ref.itemsize)
    return uses


def _is_compiled(node: Node) -> bool:
    return bool(node.attr("graph") or (node.parent and node.parent.name.startswith(INDUCTOR_LABEL)))


def _end(allocation: Allocation) -> float:
    return inf if allocation.freed_at is None else allocation.freed_at


def _by_size(allocation: Allocation) -> tuple[int, float]:
    return allocation.nbytes, -_end(allocation)


def _take(
    candidates: list[Allocation], use: _Use, made_by: float = inf, most_spare: float = inf
) -> Allocation | None:
    """Remove the smallest that holds the buffer for as long as it is used. Equal ones may as well swap."""
    for position in range(bisect_left(candidates, (use.nbytes, -inf), key=_by_size), len(candidates)):
        each = candidates[position]
        if each.nbytes > use.nbytes + most_spare:
            break
        if (each.made_at or 0) <= made_by and _end(each) >= use.last:
            return candidates.pop(position)
    return None


def kinds_of_buffers(graph: Graph) -> dict[Buffer, MemoryKind]:
    """What each buffer holds: as the recorder found it, or else by the phases that use it."""
    read: dict[Buffer, set[str]] = defaultdict(set)
    written: dict[Buffer, set[str]] = defaultdict(set)
    for op in graph.ops:
        is_accumulated = op.node.parent is not None and op.node.parent.name == ACCUMULATES_GRADIENT
        for value in op.reads:
            read[value.buffer].add("optimizer" if is_accumulated else op.context.phase)
        for value in op.writes:
            written[value.buffer].add(op.context.phase)
    weights = {buffer for op in graph.ops for buffer in _weights(op)}

    def kind(buffer: Buffer) -> MemoryKind:
        recorded = buffer.allocation.kind if buffer.allocation else None
        if recorded and recorded != "other":
            return recorded
        if buffer.producer:
            phase = buffer.producer.context.phase
            if phase == "backward" and "optimizer" in read[buffer]:
                return "gradients"
            return "activations" if phase in ("forward", "backward") else "other"
        if "backward" in written[buffer]:
            return "gradients" if "optimizer" in read[buffer] else "other"
        if "optimizer" in written[buffer]:
            return "optimizer state" if read[buffer] == {"optimizer"} else "parameters"
        return "parameters" if buffer in weights else "other"

    return {buffer: kind(buffer) for buffer in {value.buffer for op in graph.ops for value in op.tensors}}


def _weights(op: Op) -> list[Buffer]:
    named = zip(op.operator.names, op.args, strict=False)
    return [value.buffer for name, value in named if name in _WEIGHTS and type(value) is Value]
