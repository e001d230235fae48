"""Whether the rank and the place of a planted delay are named, and no rank without one."""

import argparse
import sys
import tempfile
from itertools import cycle, product
from pathlib import Path

import etreplay
from benchmarks.timeline.jobs import record
from benchmarks.timeline.train import PLACES

KINDS = ("ddp", "fsdp", "tensor", "pipeline")
DELAY_MS = 120
# The loop reads its loss, or a GPU with work in hand would hide the delay, and no rank would be late.
_SETTINGS = "--reads-loss --set NULL_GPU_KERNEL_US=300;NULL_GPU_COLLECTIVE_US=1000"
_PHASES = {"loading": "data", "forward": "forward", "optimizer": "optimizer"}


def is_right(kind: str, place: str | None, rank: int, ranks: int, device: str, folder: Path) -> bool:
    late = f"--late {rank} {place} {DELAY_MS}" if place else ""
    words = f"{kind} --device {device} {_SETTINGS} {late}"
    found = etreplay.load(record(words, ranks, folder / f"{kind}-{place}-{rank}")).explain()
    work = found.late_work[0] if found.late_work else None
    right = found.late_rank is None
    if place and work:
        in_module = place != "forward" or (work.module or "").endswith("2.down")
        right = found.late_rank == rank and work.phase == _PHASES[place] and in_module
    right &= bool(place) == bool(work)
    planted = f"rank {rank} in {place}" if place else "no delay"
    print(f"{kind:9} {planted:20} {'right' if right else 'WRONG'} {work or ''}", flush=True)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--device", default="cpu", help="cuda takes `tests/null_gpu/run`")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the recordings; those it has are not made again"
    )
    args = parser.parse_args()
    cases = zip(product(args.kinds, (*PLACES, None)), cycle([*range(args.ranks), 0]), strict=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        right = [is_right(*case, rank, args.ranks, args.device, folder) for case, rank in cases]
    print(f"{sum(right)} of {len(right)} right")
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
