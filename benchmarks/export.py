"""Whether the exported script of each workload takes as long as etreplay's own replay.

    python -m benchmarks.export [--device cuda] [--steps N] [--rounds N] [WORKLOAD ...]

Each script runs in a process that cannot import etreplay. It takes turns with the replay, a step at a time,
so that both see the same machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.core.options import Options
from etreplay.export.job import Export
from etreplay.jobs.worker import ReplayWorker
from etreplay.trace.job import open_job

TOLERANCE = 0.05
WARMUP = 2

# The script as it is, but it waits for a line after each step, outside the timed region.
IN_TURNS = """
import sys
sys.modules["etreplay"] = None
del sys.argv[0]
script, ending = open(sys.argv[0]).read().rsplit('if __name__ == "__main__":', 1)
exec(compile(script, sys.argv[0], "exec"))

def in_turn(*arguments, time_once=time_once):
    input("ready\\n")
    return time_once(*arguments)

time_once = in_turn
exec("if True:" + ending)
"""


def side_by_side(trace: Path, script: Path, steps: int) -> tuple[list[float], list[float]]:
    """The step times of the replay and of the script."""
    times = script.with_suffix(".json")
    flags = ["--warmup", str(WARMUP), "--iters", str(steps), "--json", str(times)]
    command = [sys.executable, "-c", IN_TURNS, str(script), *flags]
    replayed = []
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
        ReplayWorker(trace, None, Options()) as worker,
    ):
        worker.prepare()
        for _ in range(WARMUP + steps):
            if process.stdout.readline() != "ready\n":
                raise SystemExit(f"{script.name} failed")
            replayed += worker.time(1)
            print(file=process.stdin, flush=True)
        process.communicate()
    return replayed[WARMUP:], json.loads(times.read_text())["samples_ms"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="full")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=1, help="pairs of fresh processes")
    args = parser.parse_args()
    missed = False
    print(f"{'workload':16}{'replay ms':>11}{'script ms':>11}{'ratio':>8}")
    for name in args.workloads:
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as scratch:
            trace = record_plain(workload.build(args.device, args.size), Path(scratch) / name, kineto=False)
            script = Path(scratch) / f"{name}.py"
            Export(open_job(trace), Options()).python(script)
            rounds = [side_by_side(trace, script, args.steps) for _ in range(args.rounds)]
        replayed, scripted = ([ms for times in side for ms in times] for side in zip(*rounds, strict=True))
        ratio = median(own / theirs for own, theirs in zip(scripted, replayed, strict=True))
        missed |= workload.compute_bound and abs(ratio - 1) > TOLERANCE
        note = "" if workload.compute_bound else "  not compute-bound"
        print(f"{name:16}{median(replayed):11.2f}{median(scripted):11.2f}{ratio:8.3f}{note}", flush=True)
    print(f"Target: within {TOLERANCE:.0%} of 1 where compute-bound. {'MISSED' if missed else 'Met'}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
