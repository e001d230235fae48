"""What a report says of memory: the peak, its parts, and the largest tensors in it."""

from dataclasses import astuple
from typing import get_args

from etreplay.core.recorded import MemoryKind
from etreplay.report.document import Table
from etreplay.report.replay.sections import place_of
from etreplay.report.units import percent, size
from etreplay.results.model import Memory, Original, Result


def describe_peak(memory: Memory, original: Original, several_ranks: bool) -> str:
    if memory.peak_bytes is None and memory.estimated_peak_bytes is None:
        return ""
    if memory.peak_bytes is None:
        text = f"{size(memory.estimated_peak_bytes)} estimated"
    else:
        text = size(memory.peak_bytes)
    text += " on the fullest rank" if several_ranks else ""
    if original.peak_bytes is not None:
        whose = "uncompiled original's" if "pt2" in (original.mode or "") else "original's"
        return f"{text}, against the {whose} {size(original.peak_bytes)}"
    text += f", with {size(memory.input_bytes)} of inputs" if memory.input_bytes else ""
    return text + ("; a lower bound, since the original's frees are unknown" if memory.lower_bound else "")


def describe_parts(memory: Memory) -> str:
    parts = zip(get_args(MemoryKind), astuple(memory.parts), strict=True) if memory.parts else ()
    return ", ".join(f"{kind} {size(nbytes)}" for kind, nbytes in parts if nbytes)


def largest_table(result: Result, limit: int) -> Table:
    memory, with_rank = result.memory, result.trace.world_size > 1
    peak_bytes = memory.peak_bytes or memory.estimated_peak_bytes
    rows = [
        [
            tensor.shape or "not used by any op",
            tensor.kind,
            f"{tensor.name}, {place_of(tensor.rank, tensor.node, with_rank)}"
            if tensor.name
            else "an earlier step, or set-up",
            tensor.module or "",
            size(tensor.bytes),
            percent(tensor.bytes / peak_bytes if peak_bytes else None),
        ]
        for tensor in memory.largest[:limit]
    ]
    return Table(
        "Largest tensors at the peak", ["Tensor", "Kind", "Made by", "Module", "Size", "Share"], rows, 4
    )
