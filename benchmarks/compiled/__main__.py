"""Compiled, graphed and hand-written loops against their own clocks: `python -m benchmarks.compiled`.

Under `tests/null_gpu/run` it takes those for a GPU, first with long kernels and then with short ones.
Otherwise it takes those for a CPU. Where the host sets the pace, the real loop and the replay take turns.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.compiled import jobs
from benchmarks.compiled.measure import MEMORY, measure, record
from benchmarks.side_by_side import Case, Conditions, on_the_sides_cores, whole_step_error

DEVICE_BOUND, HOST_BOUND, ON_CPU = 0.03, 0.10, 0.05
LONG_KERNEL_US = 500


@dataclass(frozen=True)
class Job(Case):
    @property
    def ranks(self) -> int:
        return 2 if self.name in jobs.DISTRIBUTED else 1

    def build(self):
        step = jobs.JOBS[self.name]()
        for _ in range(3):
            step()
        return step


def python(*arguments: object, may_fail: bool = False) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    if done.returncode > may_fail:
        sys.exit(f"{' '.join(map(str, arguments))} exited with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument(
        "--sets", type=int, default=3, help="of processes that take turns, each recorded anew"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the recordings")
    args, on_gpu, missed = parser.parse_args(), "NULL_GPU" in os.environ, False
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in args.names or (jobs.ON_GPU if on_gpu else jobs.ON_CPU):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["NULL_GPU_KERNEL_US"] = str(LONG_KERNEL_US)
            row = measure(name, (args.keep or Path(scratch)) / name, python)
            os.environ["NULL_GPU_KERNEL_US"] = "1"
            case, errors = Job(name, "", "cuda" if on_gpu else "cpu", run=Conditions(1), mode=row.mode), []
            for _ in range(args.sets):
                folder = (args.keep or Path(scratch)) / f"{name}-host"
                with on_the_sides_cores(case):
                    record(name, folder / "trace", python, run_on=True)
                errors.append(whole_step_error(case, folder))
        line = f"{name:18}{row.mode:11}"
        if on_gpu:
            line += f"{row.kernels:5} kernels {row.own_ms:7.1f} ms {row.time_error:+6.1%}, "
            line += f"memory {row.memory_error:+6.1%};"
            missed |= abs(row.time_error) > DEVICE_BOUND or abs(row.memory_error) > MEMORY
        if errors:
            own_ms, error = map(median, zip(*errors, strict=True))
            each_set = ", ".join(f"{each:+.1%}" for _, each in errors)
            line += f" in turns {own_ms:7.2f} ms {error:+6.1%} ({each_set})"
            missed |= abs(error) > (HOST_BOUND if on_gpu else ON_CPU)
        print(line, *(f"\n    {each[:200]}" for each in row.differences[:8]), flush=True)
        missed |= bool(row.differences)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
