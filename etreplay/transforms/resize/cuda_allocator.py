"""A model of torch's caching allocator for CUDA, and what a program's first steps need of it.

It has the default settings and one stream.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from math import inf

from etreplay.core.recorded import Allocation, DeviceMemory, rounded_up
from etreplay.graph.allocations import BLOCK_BYTES
from etreplay.graph.model import Graph
from etreplay.trace.model import Trace

# Blocks up to this size have segments of their own. A larger block keeps a rest that is no larger than this.
SMALL_BYTES = 1 << 20
_SEGMENT_BYTES, _SHARED_SEGMENT_BYTES, _LARGEST_SHARING_BYTES = 2 << 20, 20 << 20, 10 << 20
_STEPS = 4


@dataclass(eq=False)
class Block:
    nbytes: int
    address: tuple[int, int]  # The segment's number, and the offset in it.
    pool: list["Block"]  # The free blocks of its kind, the smallest first.
    is_free: bool = True
    before: "Block | None" = None
    after: "Block | None" = None

    def __lt__(self, other: "Block") -> bool:
        return (self.nbytes, self.address) < (other.nbytes, other.address)


class CachingAllocator:
    def __init__(self, capacity_bytes: int) -> None:
        self.needed_bytes = 0  # Above the capacity, torch would have raised an error.
        self._capacity_bytes, self._reserved_bytes = capacity_bytes, 0
        self._small: list[Block] = []
        self._large: list[Block] = []
        self._segments = count()

    def allocate(self, nbytes: int) -> Block:
        nbytes = rounded_up(nbytes, BLOCK_BYTES)
        pool = self._small if nbytes <= SMALL_BYTES else self._large
        position = bisect_left(pool, nbytes, key=lambda block: block.nbytes)
        block = pool.pop(position) if position < len(pool) else self._new_segment(nbytes, pool)
        block.is_free = False
        if block.nbytes - nbytes > (0 if pool is self._small else SMALL_BYTES):
            segment, offset = block.address
            rest = Block(block.nbytes - nbytes, (segment, offset + nbytes), pool)
            _link(rest, block.after)
            _link(block, rest)
            block.nbytes = nbytes
            insort(pool, rest)
        return block

    def free(self, block: Block) -> None:
        block.is_free = True
        if (after := block.after) and after.is_free:
            del block.pool[bisect_left(block.pool, after)]
            block.nbytes += after.nbytes
            _link(block, after.after)
        if (before := block.before) and before.is_free:
            del block.pool[bisect_left(block.pool, before)]
            before.nbytes += block.nbytes
            _link(before, block.after)
            block = before
        insort(block.pool, block)

    def _new_segment(self, nbytes: int, pool: list[Block]) -> Block:
        is_shared = SMALL_BYTES < nbytes < _LARGEST_SHARING_BYTES
        nbytes = _SHARED_SEGMENT_BYTES if is_shared else rounded_up(nbytes, _SEGMENT_BYTES)
        if self._reserved_bytes + nbytes > self._capacity_bytes:
            for each in (self._small, self._large):
                self._reserved_bytes -= sum(
                    block.nbytes for block in each if not (block.before or block.after)
                )
                each[:] = [block for block in each if block.before or block.after]
        self._reserved_bytes += nbytes
        self.needed_bytes = max(self.needed_bytes, self._reserved_bytes)
        return Block(nbytes, (next(self._segments), 0), pool)


def _link(block: Block, after: Block | None) -> None:
    block.after = after
    if after:
        after.before = block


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
