"""What etreplay itself costs: per op, at start-up, and over many steps.

python -m benchmarks.overhead         on the CPU
python -m benchmarks.overhead cuda    the host's time for each op, on a GPU or on the null GPU
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.observe import record
from benchmarks.prepared import prepared, time_step
from etreplay.core.collector import collector_paused
from etreplay.runtime.timing import time_once

OPS_PER_ROUND = 6
DEVICE = torch.device("cuda:0" if sys.argv[1:] == ["cuda"] else "cpu")
WEIGHT, BIAS, START = (torch.randn(8, 8, device=DEVICE) / scale for scale in (3, 1, 1))

# Runs the real command, and stops the clock as its first timed step begins.
_UNTIL_FIRST_STEP = """
import os, sys
from etreplay.cli.main import main
from etreplay.measure import loop
loop.Loop._periods_ms = lambda *_: os._exit(0)
main([sys.argv[1], "--warmup", "0"])
sys.exit(1)
"""


def by_hand(ops: int) -> None:
    x = START
    for _ in range(ops // OPS_PER_ROUND):
        x = torch.mm(x, WEIGHT)
        x = torch.add(x, BIAS)
        x = torch.relu(x)
        x = torch.mul(x, BIAS)
        x = torch.t(x)
        x = torch.tanh(x)


def trace_of(ops: int, folder: Path) -> Path:
    path = folder / f"{ops}" / "trace.json"
    path.parent.mkdir()
    record(lambda: by_hand(ops), path)
    return path


def per_op(folder: Path) -> bool:
    written, replayed = [], []
    with prepared(trace_of(3000, folder)) as runner, collector_paused():
        for _ in range(40):
            written += [time_once(lambda: by_hand(3000), [DEVICE]) for _ in range(3)]
            replayed += [time_step(runner) for _ in range(3)]
        process = psutil.Process()
        before = process.memory_info().rss
        for _ in range(1000):
            time_step(runner)
        growth = process.memory_info().rss - before
    hand, replay = statistics.median(written), statistics.median(replayed)
    print(f"3,000 tiny ops: {hand:.2f} ms by hand, {replay:.2f} ms replayed: {replay / hand:.2f} times")
    print(f"Resident memory over 1,000 more steps: {growth / 2**20:+.2f} MiB")
    return replay <= (1.1 if DEVICE.type == "cpu" else 1.05) * hand and growth < 2**20


def start_up(folder: Path) -> bool:
    commands = {"torch": ["import os, torch; os._exit(0)"]}
    commands |= {ops: [_UNTIL_FIRST_STEP, str(trace_of(ops, folder))] for ops in (10_002, 100_020)}
    seconds: dict = {key: [] for key in commands}
    for _ in range(3):
        for key, arguments in commands.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", *arguments], check=True, stderr=subprocess.DEVNULL)
            seconds[key].append(time.perf_counter() - start)
    base, small, large = map(statistics.median, seconds.values())
    print(
        f"To the first timed step, beyond {base:.2f} s for importing torch: "
        f"{small - base:.2f} s for 10,000 ops, {large - base:.2f} s for 100,000 "
        f"({(large - base) / (small - base):.1f} times)"
    )
    return small - base <= 2 and large - base <= 12 * (small - base)


def without_torch(folder: Path) -> bool:
    result = folder / "result.json"
    etreplay = [sys.executable, "-m", "etreplay"]
    subprocess.run(
        [*etreplay, "traces/gpt2", "--repeats", "3", "--iters", "2", "--json", result],
        capture_output=True,
        check=True,
    )
    seconds = {}
    for arguments in (["--help"], ["compare", str(result), str(result)]):
        call = partial(subprocess.run, [*etreplay, *arguments], capture_output=True, check=True)
        seconds[arguments[0]] = statistics.median(timeit.repeat(call, number=1, repeat=5))
    print("; ".join(f"`{command}` answers in {taken:.2f} s" for command, taken in seconds.items()))
    return max(seconds.values()) < 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        checks = (per_op, start_up, without_torch) if DEVICE.type == "cpu" else (per_op,)
        met = [check(Path(scratch)) for check in checks]
    sys.exit(not all(met))
