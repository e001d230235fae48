"""Tables of the original's kernels."""

import re
from collections.abc import Sequence

from etreplay.report import units
from etreplay.report.document import Table, clipped, part_note
from etreplay.results.model import KernelRow

_NAME_WIDTH = 70
_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


def kernel_table(title: str, kernels: Sequence[KernelRow], limit: int, total_us: float) -> Table:
    """The kernels of the rank where they took longest. Shares are of `total_us`."""
    by_rank = {kernel.rank: 0.0 for kernel in kernels}
    for kernel in kernels:
        by_rank[kernel.rank] += kernel.original_us
    rank = max(by_rank, key=by_rank.__getitem__, default=0)
    own = [kernel for kernel in kernels if kernel.rank == rank]
    time = units.durations(kernel.original_us for kernel in own)
    rows = [
        [
            clipped(_BOILERPLATE.sub("", kernel.name), _NAME_WIDTH),
            kernel.launched_by or "no operator",
            f"{kernel.count:,}",
            time(kernel.original_us),
            units.percent(min(kernel.original_us / total_us, 1.0) if total_us else None),
            units.rate(kernel.flops_per_s, "FLOP"),
        ]
        for kernel in own[:limit]
    ]
    note = part_note(limit, len(own)) + (f" Rank {rank}." if len(by_rank) > 1 else "")
    return Table(
        title, ["Kernel", "Launched by", "Calls", "Original", "Share", "Achieved"], rows, 2, note.strip()
    )
