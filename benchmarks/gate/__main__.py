"""How often the gates are wrong with their default settings, counted over real runs."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.gate import ab, compare
from benchmarks.gate.steps import write_steps

GATES = {"ab": ab.count, "compare": compare.count}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=GATES, help="count for one gate (default: both)")
    parser.add_argument("--slower", type=int, default=20, help="runs of the slower step; the others scale")
    parser.add_argument("--turns", type=int, default=150, help="pairs of steps that size the slowdown")
    parser.add_argument("--keep", type=Path, help="a folder for each run's file; those it has are skipped")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        write_steps(folder, args.turns)
        met = [count(folder, args.slower) for gate, count in GATES.items() if args.part in (None, gate)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
