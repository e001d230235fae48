"""Loops whose steps differ, against their own clocks: `python -m benchmarks.comparing.differing`.

The real loop and the replay are separate processes, and take turns of eight steps.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import fmean, median

import torch

_ROUND, _TURNS, _SETS = 8, 30, 11
_COMMAND = (sys.executable, "-m", "benchmarks.comparing.differing")


def every_fourth(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    x = torch.randn(256, 256)
    for number in itertools.count():
        _ = [x @ x for _ in range(50 if number % 4 == 3 else 0)] or x + x.t()
        del _
        yield model(x).sum()


def varying_length(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    for length in itertools.cycle([32, 48, 64, 96, 128, 192, 256, 384]):
        yield model(torch.ones(8, length, 256)).sum()


def serve(name: str) -> None:
    """A turn for each line of input."""
    model = torch.nn.Linear(256, 256)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), globals()[name](model)
    for _ in sys.stdin:
        start_s = time.perf_counter()
        for _ in range(_ROUND):
            next(losses).backward()
            optimizer.step()
            optimizer.zero_grad()
        print((time.perf_counter() - start_s) * 1e3 / _ROUND, flush=True)


def in_turns(name: str, replay_ms: Callable[[], float]) -> tuple[float, float]:
    with subprocess.Popen(
        [*_COMMAND, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as real:
        turns = []
        for _ in range(_TURNS + 1):
            print(file=real.stdin, flush=True)
            turns.append((float(real.stdout.readline()), replay_ms()))
    real_ms, replayed_ms = zip(*turns[1:], strict=True)
    return fmean(real_ms), fmean(replayed_ms) / fmean(real_ms) - 1


def one_set(name: str) -> tuple[float, float]:
    from etreplay.core.options import Options
    from etreplay.jobs.replay import replay_here
    from etreplay.trace.job import open_job

    def run_steps(timer) -> None:
        timer.warm_up(2)
        count = timer.graph.step_count
        timer.time(1)
        found.extend(in_turns(name, lambda: fmean(timer.time_whole(_ROUND // count)) / count))

    found: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        record = [sys.executable, "-m", "etreplay", "record", "-o", folder, "--", *_COMMAND, name]
        subprocess.run(record, input="\n" * 12, text=True, capture_output=True, check=True)
        replay_here(open_job(folder), Options(), run_steps)
    return found[0], found[1]


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Cores differ in their speed.
    missed = False
    for name in ("every_fourth", "varying_length"):
        real_ms, errors = zip(*(one_set(name) for _ in range(_SETS)), strict=True)
        missed |= abs(median(errors)) > 0.05
        spread = f"{min(errors):+.1%} to {max(errors):+.1%}"
        print(f"{name:15} {median(real_ms):.2f} ms, error {median(errors):+.1%} ({spread})", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(serve(sys.argv[1]) if sys.argv[1:] else main())
