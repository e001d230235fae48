"""Achieved rates: algorithm and bus bandwidth of collectives, and FLOP/s and bytes/s of ops.

Bandwidths are defined as in nccl-tests. Matrix, convolution, attention and recurrent ops have FLOP counts.
"""

from collections import defaultdict
from dataclasses import dataclass

from etreplay.core.collectives import bus_bytes
from etreplay.results.model import CollectiveRow, OpRow, Result


def fill_bandwidth(result: Result) -> None:
    """Set the four bandwidths of every collective, in GB/s. Those without data or a time get None."""
    for row in result.collectives:
        row.algbw_gbps, row.busbw_gbps = _bandwidths(row, row.replay_us)
        row.original_algbw_gbps, row.original_busbw_gbps = _bandwidths(row, row.original_us)


def _bandwidths(row: CollectiveRow, time_us: float | None) -> tuple[float | None, float | None]:
    if not time_us or not row.bytes or row.kind == "barrier":
        return None, None
    bytes_per_gbps = time_us * 1e3
    on_bus = bus_bytes(row.kind, row.bytes, max(len(row.group), 1), row.sent_bytes)
    return row.bytes / bytes_per_gbps, on_bus / bytes_per_gbps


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
