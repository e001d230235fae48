"""Whether pt2 mode computes the right values and keeps all the work: `python -m benchmarks.pt2 [PART]`.

values    every zoo workload with --verify: no op skipped, no mismatch
work      an unread product takes as long as in eager mode; a chain of pointwise ops gets faster
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import torch

import etreplay
from benchmarks.prepared import prepared
from benchmarks.zoo import WORKLOADS, record_plain
from benchmarks.zoo.workload import Step

TARGET = 0.15
WARM_UP_ROUNDS = 3

Timer = Callable[[], float]


def timer(step: Step, clock: Timer, before: Step = lambda: None) -> Timer:
    def seconds() -> float:
        before()
        start = clock()
        step()
        return clock() - start

    return seconds


@contextmanager
def replays(step: Step, args: argparse.Namespace) -> Iterator[list[Timer]]:
    """Timers for the eager and the pt2 replay of one recording."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with etreplay.record(folder, warmup=2, iters=1, profiled=1) as recorder:
            while not recorder.done:
                step()
                recorder.step()
        timers = []
        for mode in ("eager", "pt2"):
            runner = stack.enter_context(prepared(folder, mode=mode, threads=args.threads))
            timers.append(timer(runner.step, args.clock, runner.inputs.restore))
        yield timers


def alternate(timers: list[Timer], rounds: int) -> list[float]:
    """Median milliseconds of each."""
    samples = [[each() for each in timers] for _ in range(WARM_UP_ROUNDS + rounds)]
    return [median(column) * 1e3 for column in zip(*samples[WARM_UP_ROUNDS:], strict=True)]


def report(line: str, met: bool) -> bool:
    print(f"{line}  {'ok' if met else 'MISSED'}", flush=True)
    return met


def values(args: argparse.Namespace) -> Iterator[bool]:
    for name in args.models or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            record_plain(WORKLOADS[name].build(), folder)
            result = etreplay.replay(folder, mode="pt2", verify=True, iters=1, warmup=0, threads=args.threads)
        plan, coverage = result.plan, result.coverage
        assert result.verification is not None
        mismatches = len(result.verification.mismatches)
        yield report(
            f"{name:16}{coverage.replayed:4} of {coverage.ops:3} ops, "
            f"{plan['compiled_share']:4.0%} compiled in {plan['regions']} region(s); "
            f"{plan['values_compared']:3} tensors compared, {mismatches} off",
            plan["values_compared"] > 0 and not mismatches and not coverage.skipped,
        )


def work(args: argparse.Namespace) -> Iterator[bool]:
    square, row = torch.randn(1024, 1024), torch.randn(1 << 22)
    with replays(lambda: square @ square, args) as timers:
        eager, compiled = alternate(timers, args.rounds)
    line = f"unread mm: {eager:.1f} ms eager, {compiled:.1f} ms pt2"
    yield report(line, abs(compiled / eager - 1) <= TARGET)
    with replays(lambda: ((row * row + row).relu().neg() * row - row).abs(), args) as timers:
        eager, compiled = alternate(timers, args.rounds)
    yield report(f"pointwise chain: {eager:.1f} ms eager, {compiled:.1f} ms pt2", compiled < eager)


PARTS = {"values": values, "work": work}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="count CPU time, for one thread on a busy machine",
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(PARTS)}")
    torch.set_num_threads(args.threads)
    verdicts = [met for part in args.parts or PARTS for met in PARTS[part](args)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
