"""Checking that a replay puts on the GPU what the original did: the same kernels, grids and streams."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from etreplay.graph.collectives import POINT_TO_POINT
from etreplay.graph.model import Graph, Op
from etreplay.graph.streams import compute_stream
from etreplay.operators import traits
from etreplay.operators.dtypes import is_integral
from etreplay.program.model import CALL, Program
from etreplay.program.streams import replayed_streams
from etreplay.results.model import Mismatch
from etreplay.runtime.profiling import Profile
from etreplay.trace.model import Kernel, Node
from etreplay.trace.text import excerpt

_MOST_LISTED = 3


def why_not_comparable(program: Program) -> str | None:
    """Libraries choose their kernels for the GPU, and every release has other ones."""
    trace, placement = program.graph.trace, program.placement
    if not placement.as_recorded or not (trace.baseline and trace.baseline.device):
        return "there is no Kineto profile of the original on a GPU"
    if trace.baseline.device != torch.cuda.get_device_name(placement.target):
        return f"the original ran on another GPU, {excerpt(trace.baseline.device)}"
    version = trace.recording.environment.get("torch") if trace.recording else None
    if version not in (None, torch.__version__):
        return f"the original ran on another torch, {excerpt(version)}"
    return None


def check_kernels(program: Program, profile: Profile) -> list[Mismatch]:
    """Names, grids and the sizes of copies, op by op."""
    recorded = _recorded(program.graph)
    return [
        _mismatch(program, op.node, "kernels", *_surpluses(recorded[op], replayed))
        for op, replayed in _comparable(program, profile).items()
        if _counted(recorded[op]) != _counted(replayed)
    ]


def check_streams(program: Program, profile: Profile) -> list[Mismatch]:
    """Every process has its own ids for streams, so ops must share one exactly where the original's did."""
    if not replayed_streams(program):
        return []
    became: dict[int, int | None] = {}
    was: dict[int | None, int] = {}
    mismatches = []
    for op, kernels in _comparable(program, profile).items():
        stream, here = compute_stream(op), {kernel.stream for kernel in kernels}
        if stream is not None and len(here) == 1:  # More are a library's own.
            [replayed] = here
            if (became.setdefault(stream, replayed), was.setdefault(replayed, stream)) != (replayed, stream):
                other = f"that of stream {was[replayed]}" if was[replayed] != stream else "a new one"
                mismatches.append(_mismatch(program, op.node, "stream", f"stream {stream}", other))
    return mismatches


def check_nothing_is_left(program: Program) -> list[Mismatch]:
    """Kernels that the original launched in the step, and that no op accounts for."""
    rank = program.graph.trace.rank or 0
    return [
        Mismatch(rank, each.node, each.name, "kernels", *_surpluses(list(each.timing.kernels), []))
        for each in program.graph.missing
        if each.timing and each.timing.kernels
    ]


def _recorded(graph: Graph) -> dict[Op, list[Kernel]]:
    """An op that is replayed by itself takes its kernels from the op around it, which started earlier."""
    ops = sorted(graph.ops, key=lambda op: op.id)
    owners = {kernel.key: (op, kernel) for op in ops for kernel in op.kernels if kernel.stream is not None}
    recorded: dict[Op, list[Kernel]] = defaultdict(list)
    for op, kernel in owners.values():
        recorded[op].append(kernel)
    return recorded


def _comparable(program: Program, profile: Profile) -> dict[Op, list[Kernel]]:
    """The replay's kernels for each op that has no excuse to differ."""
    inexact = {each.op for each in program.instructions if each.role == CALL and not each.exact}
    return {
        op: runs[-1]
        for op, runs in profile.kernels().items()
        if runs and op not in program.substituted and not _may_differ(op, op in inexact)
    }


def _may_differ(op: Op, has_made_up_data: bool) -> bool:
    timing = op.node.timing
    if timing is None or timing.device_us is None or timing.other_shapes:
        return True
    if op.collective:
        return op.collective.kind in POINT_TO_POINT  # A batch of these is one kernel.
    if torch.backends.cudnn.benchmark and "conv" in op.name:
        return True  # cuDNN takes whichever kernel wins its race.
    # An op that reads a value back, and then launches more, may choose its work by that value.
    reads_back = any("DtoH" in kernel.name for kernel in op.kernels[:-1])
    # So may one that takes sizes in a tensor on the host, as packed sequences do.
    takes_sizes = op.name not in traits.TRANSFERS and any(
        value.ref.device == "cpu" and value.shape and is_integral(value.dtype) for value in op.reads
    )
    return has_made_up_data and (reads_back or takes_sizes or op.operator.dynamic_shape)


def _counted(kernels: Iterable[Kernel]) -> Counter[tuple[str, tuple[int, ...], int | None]]:
    return Counter((kernel.name, kernel.grid, kernel.nbytes) for kernel in kernels)


def _surpluses(recorded: list[Kernel], replayed: list[Kernel]) -> tuple[str, str]:
    """What each side launched and the other did not."""
    before, after = _counted(recorded), _counted(replayed)
    return _listed(before - after), _listed(after - before)


def _listed(counts: Counter[tuple[str, tuple[int, ...], int | None]]) -> str:
    texts = []
    for (name, grid, nbytes), count in counts.most_common(_MOST_LISTED):
        size = f"grid {list(grid[:3])}, block {list(grid[3:])}" if grid else f"{nbytes} bytes"
        texts.append(f"{count}x {excerpt(name)} ({size})")
    more = f" and {len(counts) - _MOST_LISTED} more" if len(counts) > _MOST_LISTED else ""
    return "; ".join(texts) + more or "nothing in its place"


def _mismatch(program: Program, node: Node, what: str, recorded: str, replayed: str) -> Mismatch:
    return Mismatch(program.graph.trace.rank or 0, node.id, node.name, what, recorded, replayed)
