"""A model of torch's caching allocator for CUDA, with its default settings and one stream.

It cuts tensors from larger segments, and can give a segment back only when all of it is free. So a step can
run out of memory although its tensors would fit.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import count

from etreplay.graph.memory import BLOCK_BYTES
from etreplay.recorded import rounded_up

# Blocks up to this size have segments of their own. A larger block keeps a rest that is no larger than this.
SMALL_BYTES = 1 << 20
_SEGMENT_BYTES, _SHARED_SEGMENT_BYTES, _LARGEST_SHARING_BYTES = 2 << 20, 20 << 20, 10 << 20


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
