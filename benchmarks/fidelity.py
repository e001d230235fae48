"""The replay against the real, unprofiled step: `python -m benchmarks.fidelity [NAME ...]`.

Each workload is recorded with PyTorch's own observer. The model and its replay then live in processes of
their own, as they do for users, and take turns, so that a change in the machine's speed meets both alike.
Each row is the median of several such pairs of processes.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.jobs.source import JobSource
from etreplay.options import Options
from etreplay.runtime.session import Session
from etreplay.runtime.timing import time_once
from etreplay.torch_private.profiler import peak_cpu_allocation

MEAN_ERROR, WORST_ERROR, MEMORY_RATIO = 0.05, 0.10, 1.1
STEPS_PER_TURN = 3
CPU = [torch.device("cpu")]


def _real(name: str, folder: Path, pipe: Connection) -> None:
    step = WORKLOADS[name].build("cpu", "full")
    record_plain(step, folder, kineto=False)
    pipe.send(None)
    while pipe.recv():
        pipe.send([time_once(step, CPU) for _ in range(STEPS_PER_TURN)])
    del step

    def from_nothing() -> None:
        fresh = WORKLOADS[name].build("cpu", "full")
        fresh()
        fresh()  # The optimizer's state now exists from the start, as in the recorded step.

    pipe.send(peak_cpu_allocation(from_nothing))


def _replay(name: str, folder: Path, pipe: Connection) -> None:
    with Session(JobSource(folder).read(0), Options(verify=True)).prepared() as session:
        pipe.send(None)
        while pipe.recv():
            pipe.send(session.time_steps(STEPS_PER_TURN))
        result = session.result(session.time_steps(1))
    pipe.send((result.memory.peak_bytes, len(result.coverage.skipped) + len(result.verification.mismatches)))


def measure(name: str, turns: int) -> tuple[float, float, float, int]:
    """The real and the replayed median, the ratio of their peak memory, and the count of faults."""
    context = multiprocessing.get_context("fork")
    pipes, children = [], []
    with tempfile.TemporaryDirectory() as folder:
        for side in (_real, _replay):
            ours, theirs = context.Pipe()
            children.append(context.Process(target=side, args=(name, Path(folder), theirs), daemon=True))
            children[-1].start()
            theirs.close()
            ours.recv()
            pipes.append(ours)
        samples: list[list[float]] = [[], []]
        for turn in range(turns + 1):
            for side in (0, 1) if turn % 2 else (1, 0):
                pipes[side].send(True)
                times = pipes[side].recv()
                samples[side] += times if turn else []  # The first turn warms up.
        for pipe in pipes:
            pipe.send(False)
        real_peak, (replay_peak, faults) = (pipe.recv() for pipe in pipes)
    for child in children:
        child.join()
    return *map(statistics.median, samples), replay_peak / real_peak, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=3, help="of processes: page faults differ by process")
    args = parser.parse_args()
    errors, memory, faults = [], [], 0
    print(f"{'workload':<16}{'real ms':>10}{'replay ms':>11}{'error':>8}{'memory':>8}{'faults':>8}")
    for name in args.names:
        pairs = [measure(name, args.turns) for _ in range(args.pairs)]
        real, replayed, ratio, found = sorted(pairs, key=lambda pair: pair[1] / pair[0])[len(pairs) // 2]
        error, faults = replayed / real - 1, faults + sum(pair[3] for pair in pairs)
        note = "" if WORKLOADS[name].compute_bound else "  (host-bound: not counted)"
        print(
            f"{name:<16}{real:>10.1f}{replayed:>11.1f}{error:>+8.1%}{ratio:>8.2f}{found:>8}{note}", flush=True
        )
        if WORKLOADS[name].compute_bound:
            errors.append(abs(error))
            memory.append(ratio)
    mean, worst, most = statistics.mean(errors or [0]), max(errors, default=0), max(memory, default=0)
    print(f"Mean error {mean:.1%}, worst {worst:.1%}; peak memory at most {most:.2f} times the real step's")
    return int(mean > MEAN_ERROR or worst > WORST_ERROR or most > MEMORY_RATIO or faults > 0)


if __name__ == "__main__":
    sys.exit(main())
