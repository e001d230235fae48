"""Distributed replay: DDP against the real step, and how the cross-rank check grows with the job.

python -m benchmarks.distributed [ddp] [scale]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from benchmarks.generated_job import write_grid_job
from benchmarks.zoo.distributed import WORKLOADS
from benchmarks.zoo.plain import record_plain
from etreplay.jobs.launch import LOOPBACK_INTERFACE
from etreplay.jobs.whole_job import check_ranks
from etreplay.jobs.worker import ReplayWorker
from etreplay.options import Options
from etreplay.trace.job import open_job

RANKS = 2
MOST_ERROR = 0.10
TIMING_SECONDS = 40
STEPS_IN_A_TURN = 3
SMALL, LARGE = 256, 1024
MOST_CHECK_SECONDS = 60
MOST_GROWTH = 1.5  # Of the time for each rank, from the small job to the large.


def ddp() -> bool:
    """The real job and the replay both stay alive, and take turns."""
    pipes = [torch.multiprocessing.Pipe() for _ in range(RANKS)]

    def time_real(count: int) -> list[float]:
        for ours, _ in pipes:
            ours.send(count)
        return [max(step) for step in zip(*(ours.recv() for ours, _ in pipes), strict=True)]

    with tempfile.TemporaryDirectory() as scratch:
        theirs = [end for _, end in pipes]
        real_job = start_processes(_real_rank, (Path(scratch), theirs), RANKS, join=False, daemon=True)
        for end in theirs:
            end.close()
        time_real(STEPS_IN_A_TURN)
        with ReplayWorker(Path(scratch, "trace"), None, Options(threads=1)) as replay:
            replay.prepare()
            replay.warm_up(STEPS_IN_A_TURN)
            real, replayed, deadline = [], [], time.monotonic() + TIMING_SECONDS
            while time.monotonic() < deadline:
                real += time_real(STEPS_IN_A_TURN)
                replayed += replay.time(STEPS_IN_A_TURN)
        time_real(0)
        real_job.join()
    error = median(replayed) / median(real) - 1
    print(
        f"DDP on {RANKS} ranks: real {median(real):.1f} ms, replay {median(replayed):.1f} ms, {error:+.1%} "
        f"({len(real)} steps each; target: within {MOST_ERROR:.0%})"
    )
    return abs(error) <= MOST_ERROR


def _real_rank(rank: int, scratch: Path, pipes: list) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    step = WORKLOADS["ddp"].build("cpu", "full")
    record_plain(step, scratch / "trace", name=f"rank{rank}")
    count = None
    while count != 0:
        count, samples_ms = pipes[rank].recv(), []
        for _ in range(count):
            dist.barrier()
            start = time.perf_counter()
            step()
            samples_ms.append((time.perf_counter() - start) * 1e3)
        pipes[rank].send(samples_ms)
    dist.destroy_process_group()


def scale() -> bool:
    """The check's time includes finding and reading every rank's file."""
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in (8, SMALL, LARGE):  # The first pays for what is imported late.
            folder = Path(scratch, str(ranks))
            write_grid_job(folder, ranks)
            start = time.process_time()
            check_ranks(open_job(folder), Options(dry_run=True))
            seconds[ranks] = time.process_time() - start
        growth = (seconds[LARGE] / LARGE) / (seconds[SMALL] / SMALL)
        print(
            f"Cross-rank check: {SMALL} ranks {seconds[SMALL]:.2f} s, {LARGE:,} ranks {seconds[LARGE]:.2f} s "
            f"of CPU, {growth:.2f} times as long for each rank "
            f"(targets: {MOST_CHECK_SECONDS} s, {MOST_GROWTH})"
        )
        for arguments in (["inspect", str(folder)], ["run", str(folder), "--dry-run"]):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "etreplay", *arguments], check=True, capture_output=True)
            command = " ".join(arguments[::2])
            print(f"etreplay {command} on {LARGE:,} ranks: {time.perf_counter() - start:.1f} s")
    return seconds[LARGE] <= MOST_CHECK_SECONDS and growth <= MOST_GROWTH


def main() -> int:
    parts = {"ddp": ddp, "scale": scale}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="ddp or scale (default: both)")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    met = [parts[name]() for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
