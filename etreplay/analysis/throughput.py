"""Achieved FLOP/s and bytes/s of the ops whose work can be counted: matrix, convolution and attention."""

from collections import defaultdict
from dataclasses import dataclass

from etreplay.results.model import OpRow, Result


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
    """A row for each operator and shape, the most arithmetic first."""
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
