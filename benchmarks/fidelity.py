"""The replay against the real, unprofiled step: `python -m benchmarks.fidelity [NAME ...]`.

Each workload is recorded with PyTorch's own observer. The model and its replay then live in processes of
their own, as they do for users, and take turns, so that a change in the machine's speed meets both alike.
A third process runs the model with its heap kept, as the replay's is, which shows what page faults explain.
Each row is the median of several such sets of processes.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch

from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.host import page_faults
from etreplay.options import Options
from etreplay.pipeline.replay import replay
from etreplay.runtime.machine import heap_kept
from etreplay.runtime.timing import time_once
from etreplay.torch_private.profiler import peak_cpu_allocation
from etreplay.trace.job import open_job

MEAN_ERROR, WORST_ERROR, MEMORY_RATIO = 0.05, 0.10, 1.1
STEPS_PER_TURN = 2
CPU = [torch.device("cpu")]


class Row(NamedTuple):
    real_ms: float
    page_faults: float  # In a real step.
    error: float
    error_with_heap_kept: float
    memory: float
    wrong_ops: int  # Skipped or mismatched.


def _take_turns(time_step: Callable[[], float], pipe: Connection) -> None:
    pipe.send(None)
    while pipe.recv():
        before = page_faults()
        step_ms = mean(time_step() for _ in range(STEPS_PER_TURN))
        pipe.send((step_ms, (page_faults() - before) / STEPS_PER_TURN))


def _real(name: str, folder: Path, pipe: Connection) -> None:
    def from_nothing() -> None:
        fresh = WORKLOADS[name].build("cpu", "full")
        fresh()
        fresh()  # The optimizer's state now exists from the start, as in the recorded step.

    step = WORKLOADS[name].build("cpu", "full")
    record_plain(step, folder, kineto=False)
    _take_turns(lambda: time_once(step, CPU), pipe)
    pipe.send(peak_cpu_allocation(from_nothing))


def _real_with_heap_kept(name: str, folder: Path, pipe: Connection) -> None:
    with heap_kept():
        step = WORKLOADS[name].build("cpu", "full")
        _take_turns(lambda: time_once(step, CPU), pipe)
    pipe.send(None)


def _replay(name: str, folder: Path, pipe: Connection) -> None:
    def run_steps(timer):
        _take_turns(lambda: timer.time(1)[0], pipe)

    result = replay(open_job(folder), None, Options(verify=True), run_steps=run_steps)
    pipe.send((result.memory.peak_bytes, len(result.coverage.skipped) + len(result.verification.mismatches)))


def measure(name: str, turns: int) -> Row:
    context = multiprocessing.get_context("fork")
    pipes, children = [], []
    with tempfile.TemporaryDirectory() as folder:
        for side in (_real, _replay, _real_with_heap_kept):
            ours, theirs = context.Pipe()
            children.append(context.Process(target=side, args=(name, Path(folder), theirs), daemon=True))
            children[-1].start()
            theirs.close()
            ours.recv()
            pipes.append(ours)
        taken: dict[Connection, list[tuple[float, float]]] = {pipe: [] for pipe in pipes}
        for turn in range(turns + 1):
            for pipe in pipes if turn % 2 else reversed(pipes):
                pipe.send(True)
                taken[pipe].append(pipe.recv())
        for pipe in pipes:
            pipe.send(False)
        real_peak, (replay_peak, wrong_ops), _ = (pipe.recv() for pipe in pipes)
    for child in children:
        child.join()
    real, replayed, kept = (taken[pipe][1:] for pipe in pipes)  # The first turn warms up.
    errors = (
        median(ours[0] / theirs[0] - 1 for ours, theirs in zip(replayed, side, strict=True))
        for side in (real, kept)
    )
    return Row(*map(median, zip(*real, strict=True)), *errors, replay_peak / real_peak, wrong_ops)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--sets", type=int, default=3, help="of processes: page faults differ by process")
    args = parser.parse_args()
    # Once here, and not in every process that is forked.
    from transformers import GPT2LMHeadModel  # noqa: F401

    counted, wrong_ops = [], 0
    print(f"{'workload':<16}{'real ms':>9}{'page faults':>13}{'error':>8}{'heap kept':>11}{'memory':>8}")
    for name in args.names:
        rows = [measure(name, args.turns) for _ in range(args.sets)]
        row = Row(*map(median, zip(*rows, strict=True)))
        wrong_ops += sum(each.wrong_ops for each in rows)
        counted += [row] * WORKLOADS[name].compute_bound
        print(
            f"{name:<16}{row.real_ms:>9.1f}{row.page_faults:>13,.0f}{row.error:>+8.1%}"
            f"{row.error_with_heap_kept:>+11.1%}{row.memory:>8.2f}",
            "" if WORKLOADS[name].compute_bound else " (host-bound: not counted)",
            flush=True,
        )
    errors = [abs(row.error) for row in counted] or [0]
    kept = [abs(row.error_with_heap_kept) for row in counted] or [0]
    most = max((row.memory for row in counted), default=0)
    print(f"Mean error {mean(errors):.1%}, worst {max(errors):.1%}")
    print(f"With the real step's heap kept too: {mean(kept):.1%} and {max(kept):.1%}")
    print(f"Peak memory at most {most:.2f} times the real step's; {wrong_ops} ops skipped or mismatched")
    return int(mean(errors) > MEAN_ERROR or max(errors) > WORST_ERROR or most > MEMORY_RATIO or wrong_ops > 0)


if __name__ == "__main__":
    sys.exit(main())
