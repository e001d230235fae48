"""What a program needs of a GPU's memory in its first steps, after which the allocator's cache is settled."""

from collections import defaultdict
from math import inf

from etreplay.graph.model import Graph
from etreplay.recorded import Allocation, DeviceMemory
from etreplay.resizing.cuda_allocator import Block, CachingAllocator
from etreplay.trace.model import Trace

_STEPS = 4


def reserved_bytes(trace: Trace, graph: Graph, capacity_bytes: int) -> int:
    """Above the capacity if the program would run out of memory. 0 unless the recorder saw it on a GPU."""
    if not (trace.recording and graph.memory and graph.memory.device != "cpu"):
        return 0
    memory = trace.recording.memory[graph.memory.device]
    allocator, live = CachingAllocator(capacity_bytes - memory.unknown_bytes), dict[Allocation, Block]()
    for step in range(_STEPS):
        for _, is_free, each in sorted(_events(graph, memory, is_first=not step), key=lambda e: e[:2]):
            # A block that outlives the step and has no other end goes when the next step replaces it.
            old = live.pop(each, None)
            if not is_free:
                live[each] = allocator.allocate(each.nbytes)
            if old:
                allocator.free(old)
    return allocator.needed_bytes + memory.unknown_bytes


def _events(graph: Graph, memory: DeviceMemory, is_first: bool) -> list[tuple[float, bool, Allocation]]:
    """Each block's places in the step, and whether it is freed there."""
    update = next((op.id for op in graph.ops if op.context.phase == "optimizer"), -inf)
    events: list[tuple[float, bool, Allocation]] = []
    ends = defaultdict(list)  # Where the step frees what the one before it left, such as gradients. By size.
    for each in reversed(memory.allocations):
        if each.made_at is None and each.freed_at is not None:
            ends[each.nbytes].append(each.freed_at)
    for each in memory.allocations:
        if each.is_permanent and is_first:
            events.append((update if each.kind == "optimizer state" else -inf, False, each))
        elif each.made_at is not None:
            events.append((each.made_at, False, each))
            if each.freed_at is not None or ends[each.nbytes]:
                events.append((each.freed_at or ends[each.nbytes].pop(), True, each))
    return [event for event in events if event[2].nbytes]
