"""How often the gate takes the host's work for a regression, between separate recordings of one program.

Each recording is replayed once, since only its host work is judged here. A third of them are made beside a
load. `python -m benchmarks.gate.host` prints the counts, and the spread that the gate must allow for.
"""

import argparse
import sys
import tempfile
from itertools import permutations, product
from pathlib import Path

from benchmarks.gate.steps import LOADS, etreplay, neighbour
from etreplay.analysis.gate.host import host_change, host_failures
from etreplay.analysis.stats import Gate
from etreplay.core.progress import progress
from etreplay.results.file import load_result
from etreplay.results.model import Result

SCRIPT = """
import sys, time, torch
width, depth, loading, doubled = map(int, sys.argv[1:])
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(width, width)
for number in range(16):
    start = time.perf_counter()
    sum(range(loading))
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
    end = time.perf_counter()
    while doubled and time.perf_counter() < 2 * end - start:
        pass
"""
PROGRAMS = {"compute-bound": (512, 4, 0), "tiny ops": (8, 40, 0), "loader-bound": (128, 4, 600_000)}


def result_of(folder: Path, name: str, load: str, doubled: bool, number: int) -> Result:
    trace = folder / f"{name}-{doubled:d}-{number}"
    if not (saved := trace.with_suffix(".json")).exists():
        with neighbour(load):
            etreplay(
                "record",
                "-o",
                trace,
                "--",
                sys.executable,
                folder / "train.py",
                *PROGRAMS[name],
                int(doubled),
            )
            etreplay(trace, "--iters", 5, "--json", saved)
    return load_result(saved)


def is_flagged(pair: tuple[Result, Result]) -> bool:
    return bool(host_failures(*pair, host_change(*pair), 0.0, Gate()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recordings", type=int, default=12, help="of each program; a third as many doubled")
    parser.add_argument("--keep", type=Path, help="a folder for each run's file; those it has are skipped")
    args, loads, is_met = parser.parse_args(), [each for load in LOADS for each in ("", "", load)], True
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        (folder / "train.py").write_text(SCRIPT)
        for name in PROGRAMS:
            numbers = progress(range(args.recordings), name)
            same = [
                (load := loads[at % len(loads)], result_of(folder, name, load, False, at)) for at in numbers
            ]
            slower = [result_of(folder, name, "", True, at) for at in range(args.recordings // 3)]
            pairs = list(permutations((result for _, result in same), 2))
            quiet = [result for load, result in same if not load]
            alarms, chances = sum(map(is_flagged, pairs)), list(product(quiet, slower))
            caught, times = sum(map(is_flagged, chances)), [each.whole_step.host_ms for _, each in same]
            print(
                f"{name}: host work from {min(times):.2f} to {max(times):.2f} ms; {alarms} false alarms in "
                f"{len(pairs)}; a doubled step caught in {caught} of {len(chances)}"
            )
            is_met &= 100 * alarms < len(pairs) and 20 * caught >= 19 * len(chances)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
