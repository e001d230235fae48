"""The original's blocks of memory at the new size, each as long-lived as it was, and their page faults."""

import mmap
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from etreplay.core.recorded import Allocation, DeviceMemory, extent, rounded_up
from etreplay.graph.allocations import BLOCK_BYTES
from etreplay.graph.model import Graph, Value
from etreplay.trace.model import Recording
from etreplay.transforms.resize.alignment import Alignment
from etreplay.transforms.resize.cuda_allocator import SMALL_BYTES
from etreplay.transforms.resize.integers import Integers
from etreplay.transforms.resize.polynomials import Series, approximately, varies

Lifetime = tuple[int | None, int | None]  # The positions of the ops at which a block was made and freed.
_MAPPED_BYTES = 32 << 20  # From this size up, glibc never takes a block from its heap.


def resized_memory(aligned: Alignment, resized: Graph, integers: Integers) -> dict[str, DeviceMemory]:
    """The computing device's memory at the new size. Empty unless every recording has it."""
    devices = [graph.memory and graph.memory.device for graph in aligned.graphs]
    memories = [
        _without_leftovers(graph, trace.recording.memory[device])
        for trace, graph, device in zip(aligned.traces, aligned.graphs, devices, strict=True)
        if trace.recording and device
    ]
    if len(memories) < len(devices) or not (device := devices[-1]):
        return {}
    sizes = _without_tensors(aligned, memories, integers) | _with_tensors(aligned, resized, integers, device)
    step = 1 if device == "cpu" else BLOCK_BYTES
    allocations = tuple(
        each if sizes[each] == each.nbytes else replace(each, nbytes=rounded_up(sizes[each], step))
        for each in memories[-1].allocations
    )
    unknown_bytes = memories[-1].unknown_bytes  # Workspaces, and the allocator's rounding, which is chance.
    return {device: DeviceMemory(unknown_bytes + peak_bytes(allocations), unknown_bytes, allocations)}


def _without_leftovers(graph: Graph, memory: DeviceMemory) -> DeviceMemory:
    """A quick step may still free what the first ones left, such as DDP's old bucket. Later ones lack it."""
    kept = [each.nbytes for each in memory.allocations if each.made_at is not None and each.freed_at is None]
    freed = [each for each in memory.allocations if each.made_at is None and each.freed_at is not None]
    lost_bytes, replaced, linked = sum(each.nbytes for each in freed) - sum(kept), set(kept), _linked(graph)
    leftovers = {each for each in freed if each.nbytes <= lost_bytes and each.nbytes not in replaced} - linked
    return replace(memory, allocations=tuple(each for each in memory.allocations if each not in leftovers))


def _linked(graph: Graph) -> set[Allocation | None]:
    return {value.buffer.allocation for op in graph.ops for value in op.tensors}


def _bytes_reached(value: Value) -> int:
    """How far the value reaches from the start of its buffer."""
    return extent(value.ref) * value.ref.itemsize


def _with_tensors(
    aligned: Alignment, resized: Graph, integers: Integers, device: str
) -> dict[Allocation, int]:
    """A block that a tensor fills grows as that does. One that ops see only a part of is fitted."""
    needed: dict[Allocation, tuple[int, int]] = {}  # At the recorded size and at the new one.
    recorded: dict[Allocation, Series] = {}
    for ops in zip(resized.ops, *(graph.ops for graph in aligned.graphs), strict=True):
        if varies([len(op.tensors) for op in ops]):
            continue
        for new, *values in zip(*(op.tensors for op in ops), strict=True):
            blocks = [value.buffer.allocation for value in values]
            if block := blocks[-1]:
                before, after = needed.get(block, (0, 0))
                needed[block] = max(before, _bytes_reached(values[-1])), max(after, _bytes_reached(new))
                if all(blocks):
                    recorded.setdefault(block, tuple(each.nbytes for each in blocks if each))
    sizes = {}
    for block, (before, after) in needed.items():
        spare = 0 if device == "cpu" else SMALL_BYTES if before > SMALL_BYTES else BLOCK_BYTES
        if block.nbytes - before <= spare or block not in recorded:
            sizes[block] = block.nbytes if before == after else after
        else:
            sizes[block] = max(_grown(recorded[block], integers), after)
    return sizes


def _without_tensors(
    aligned: Alignment, memories: list[DeviceMemory], integers: Integers
) -> dict[Allocation, int]:
    """What kernels allocate for themselves, and what no op touches. Only their lifetimes tell them apart."""
    groups = list(map(_by_lifetime, aligned.graphs, memories))
    sizes: dict[Allocation, int] = {}
    for lifetime, blocks in groups[-1].items():
        recorded = [[each.nbytes for each in group.get(lifetime, ())] for group in groups]
        made, freed = lifetime
        if made is not None and not varies(list(map(len, recorded))):
            sizes.update(
                zip(blocks, (_grown(each, integers) for each in zip(*recorded, strict=True)), strict=True)
            )
            continue
        # Within one op they may follow each other, so that only the largest counts.
        total = max if made is not None and made == freed else sum
        series = tuple(total(each or recorded[-1]) for each in recorded)
        sizes.update({each: each.nbytes * _grown(series, integers) // (series[-1] or 1) for each in blocks})
    return sizes


def _by_lifetime(graph: Graph, memory: DeviceMemory) -> dict[Lifetime, list[Allocation]]:
    starts, linked = sorted(op.id for op in graph.ops), _linked(graph)
    groups = defaultdict(list)
    for each in memory.allocations:
        if each not in linked:
            made, freed = (
                at if at is None else bisect_right(starts, at) for at in (each.made_at, each.freed_at)
            )
            groups[made, freed].append(each)
    return groups


def _grown(series: Series, integers: Integers) -> int:
    if varies(series) and (exact := integers.known.multiples(series)):
        return round(max(exact))
    return approximately(integers.sizes, series, integers.size)


def peak_bytes(allocations: Iterable[Allocation]) -> int:
    changes: Counter[tuple[int, bool]] = Counter()  # At one place, blocks are made before any is freed.
    for each in allocations:
        changes[-1 if each.made_at is None else each.made_at, False] += each.nbytes
        if each.freed_at is not None:
            changes[each.freed_at, True] -= each.nbytes
    return max(accumulate(changes[place] for place in sorted(changes)), default=0)


def heap_faults(recordings: Sequence[Recording | None], resized: DeviceMemory | None) -> int | None:
    """The count is largely chance in any one process, so it takes all recordings' share of the heap."""
    faults = heap_bytes = 0
    for recording in recordings:
        if not (recording and recording.page_faults is not None and (memory := recording.memory.get("cpu"))):
            return None
        faults += max(recording.page_faults - _mapped_bytes(memory) // mmap.PAGESIZE, 0)
        heap_bytes += _heap_bytes(memory)
    return faults * _heap_bytes(resized) // heap_bytes if resized and heap_bytes else None


def _heap_bytes(memory: DeviceMemory) -> int:
    made = (each for each in memory.allocations if each.made_at is not None)
    return peak_bytes(each for each in made if each.nbytes < _MAPPED_BYTES)


def _mapped_bytes(memory: DeviceMemory) -> int:
    """Such blocks are fresh pages each time, in a replay too."""
    made = (each.nbytes for each in memory.allocations if each.made_at is not None)
    return sum(nbytes for nbytes in made if nbytes >= _MAPPED_BYTES)
