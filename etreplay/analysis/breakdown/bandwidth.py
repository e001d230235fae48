"""Achieved rates: algorithm and bus bandwidth of collectives, and FLOP/s and bytes/s of ops.

Bandwidths are defined as in nccl-tests. Matrix, convolution, attention and recurrent ops have FLOP counts.
"""

from collections import defaultdict
from dataclasses import dataclass

from etreplay.results.model import CollectiveRow, OpRow, Result

# Each rank already holds one of the n chunks, so only the others cross a link.
_CHUNKED = frozenset({"all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"})


def fill_bandwidth(result: Result) -> None:
    """Set the four bandwidths of every collective, in GB/s. Those without data or a time get None."""
    for row in result.collectives:
        row.algbw_gbps, row.busbw_gbps = _bandwidths(row, row.replay_us)
        row.original_algbw_gbps, row.original_busbw_gbps = _bandwidths(row, row.original_us)


def _bandwidths(row: CollectiveRow, time_us: float | None) -> tuple[float | None, float | None]:
    if not time_us or not row.bytes or row.kind == "barrier":
        return None, None
    bytes_per_gbps = time_us * 1e3
    return row.bytes / bytes_per_gbps, _bus_bytes(row) / bytes_per_gbps


def _bus_bytes(row: CollectiveRow) -> float:
    ranks = max(len(row.group), 1)
    if row.kind == "all_to_all" and row.sent_bytes is not None:
        return row.sent_bytes
    if row.kind == "all_reduce":
        return row.bytes * 2 * (ranks - 1) / ranks
    return row.bytes * (ranks - 1) / ranks if row.kind in _CHUNKED else row.bytes


@dataclass(frozen=True)
class Throughput:
    name: str
    shapes: str
    calls: int
    flops: int  # Of all the calls.
    flops_per_s: float | None
    bytes_per_s: float | None
    original_flops_per_s: float | None
    original_bytes_per_s: float | None


def throughput(result: Result) -> list[Throughput]:
    """A row for each operator and shape that has a FLOP count, the most FLOPs first."""
    groups: dict[tuple[str, str], list[OpRow]] = defaultdict(list)
    for op in result.ops:
        if op.flops and (op.replay_us or op.original_us):
            groups[op.name, op.shapes].append(op)
    rows = [
        Throughput(
            name,
            shapes,
            calls=len(ops),
            flops=sum(op.flops or 0 for op in ops),
            flops_per_s=_rate([(op.flops, op.replay_us) for op in ops]),
            bytes_per_s=_rate([(op.bytes, op.replay_us) for op in ops]),
            original_flops_per_s=_rate([(op.flops, op.original_us) for op in ops]),
            original_bytes_per_s=_rate([(op.bytes, op.original_us) for op in ops]),
        )
        for (name, shapes), ops in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.flops)


def _rate(calls: list[tuple[int | None, float | None]]) -> float | None:
    known = [(amount, time_us) for amount, time_us in calls if amount and time_us]
    if not known:
        return None
    return sum(amount for amount, _ in known) / sum(time_us for _, time_us in known) * 1e6
