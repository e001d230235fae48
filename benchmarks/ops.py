"""Whether count times cost, summed over `etreplay ops`, comes to the replayed step.

    python -m benchmarks.ops [--device cuda] [--rounds N] [WORKLOAD ...]

The step and its calls are timed in alternation, each in a fresh process as a user would run them.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.zoo import WORKLOADS, record_plain

TOLERANCE = 0.15


def result_of(folder: Path, *arguments: object) -> dict:
    path = folder / "result.json"
    command = [sys.executable, "-m", "etreplay", *map(str, arguments), "--json", str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(path.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2", "resnet"], metavar="WORKLOAD")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="full")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    timing = ("--iters", 7, "--warmup", 2)
    missed = False
    print(
        f"{'workload':16}{'step ms':>10}{'calls ms':>10}{'ratio':>8}{'from Kineto':>13}{'its ops timed':>15}"
    )
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            trace = record_plain(WORKLOADS[name].build(args.device, args.size), folder / name).parent
            (folder / "alone").mkdir()
            profile = shutil.copy(trace / "trace.kineto.json", folder / "alone")
            steps, sums = [], []
            for _ in range(args.rounds):
                steps.append(result_of(folder, "run", trace, "--strict", *timing)["step"]["median_ms"])
                rows = result_of(folder, "ops", trace, "--strict", *timing)["ops"]
                sums.append(sum(row["count"] * row["call_us"] for row in rows) / 1e3)
            alone = result_of(folder, "ops", profile, *timing)
        ratio = median(calls / step for calls, step in zip(sums, steps, strict=True))
        timed = f"{alone['coverage']['replayed']}/{alone['coverage']['ops']}"
        missed |= abs(ratio - 1) > TOLERANCE
        print(
            f"{name:16}{median(steps):10.1f}{median(sums):10.1f}{ratio:8.3f}"
            f"{alone['step']['median_ms'] / median(steps):13.3f}{timed:>15}",
            flush=True,
        )
    print(f"Target: a ratio within {TOLERANCE:.0%} of 1. {'MISSED' if missed else 'Met'}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
