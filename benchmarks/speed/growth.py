"""How each command's cost grows with ten times the input: `python -m benchmarks.speed.growth ops|ranks`.

Time is CPU time. Nothing is subtracted, so a short command's ratio is mostly that of its start.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

from benchmarks.speed.cost import BLOCKS, ETREPLAY, cost_of, megabytes_in
from benchmarks.timeline.made_up import profiles

_MOST_GROWTH = 12
_OPS_IN_A_BLOCK = 22
Commands = Iterator[tuple[str, str]]  # Each with the file or folder that it writes.


def on_ops(count: int) -> Commands:
    yield f"record -o step -- {sys.executable} {BLOCKS} {count // _OPS_IN_A_BLOCK}", "step"
    yield "run step --json result.json", "result.json"
    yield "inspect step --html page.html", "page.html"
    yield "compare step step --json gate.json", "gate.json"
    yield "report result.json -o report.html", "report.html"
    yield "share step -o copy", "copy"
    yield "ops step --json ops.json", "ops.json"
    yield "export step --to python -o step.py", "step.py"


def _write_jobs(ranks: int) -> None:
    from benchmarks.generated_job import write_grid_job

    write_grid_job(Path("traces"), ranks)
    Path("profiles").mkdir()
    profiles(Path("profiles"), [*[("kernel", 50)] * 10, ("all_reduce", 800)] * 10, ranks=ranks, steps=3)


def on_ranks(count: int) -> Commands:
    # A process that this one starts would count this one's memory as its own peak.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(_write_jobs, count).result()
    yield "run traces --dry-run --json result.json", "result.json"
    yield "inspect traces --json found.json", "found.json"
    yield "inspect profiles --html page.html", "page.html"
    yield "compare profiles profiles --json gate.json", "gate.json"
    yield "report result.json -o report.html", "report.html"
    yield "share traces -o copy", "copy"
    yield "export traces --to chakra -o chakra/job.et", "chakra"


def costs(kind: str, count: int) -> Iterator[tuple[str, tuple[float, float, float]]]:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("chakra").mkdir()
        for command, output in {"ops": on_ops, "ranks": on_ranks}[kind](count):
            cost = cost_of(*ETREPLAY, *command.split())
            yield " ".join(command.split()[:2]), (cost.cpu_s, cost.megabytes, megabytes_in(Path(output)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("ops", "ranks"))
    parser.add_argument("--least", type=int, help="the smaller size (default: 30,000 ops, or 64 ranks)")
    args, missed = parser.parse_args(), False
    least = args.least or {"ops": 30_000, "ranks": 64}[args.kind]
    small = dict(costs(args.kind, least))
    print(f"{'':20}{'seconds':>24}{'MB of memory':>24}{'MB written':>24}")
    for name, large in costs(args.kind, 10 * least):
        pairs = list(zip(small[name], large, strict=True))
        cells = "".join(
            f"{f'{before:.4g} to {after:.4g}':>18}{after / before:5.1f}x" for before, after in pairs
        )
        is_met = all(after <= _MOST_GROWTH * before for before, after in pairs)
        print(f"{name:20}{cells}{'  MISSED' * (not is_met)}", flush=True)
        missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
