"""The time and the memory that a command takes, with all the processes that it starts."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

ETREPLAY = sys.executable, "-m", "etreplay"
BLOCKS = Path(__file__).with_name("blocks.py")
_SAMPLING_S = 0.05


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(*(ours - theirs for ours, theirs in zip(self, other, strict=True)))


def cost_of(*command: object, statuses: tuple[int, ...] = (0,)) -> Cost:
    """torch gets one thread, since a second would spin between tiny ops, and that counts as CPU time."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as output:
        started, together = time.perf_counter(), 0
        process = psutil.Popen(
            list(map(str, command)), env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                if children := process.children(recursive=True):  # Forks share pages, which count once.
                    together = max(
                        together, sum(each.memory_full_info().pss for each in (process, *children))
                    )
            time.sleep(_SAMPLING_S)
        wall_s, (_, status, usage) = time.perf_counter() - started, ended
        if os.waitstatus_to_exitcode(status) not in statuses:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read().decode()[-2000:]}")
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, max(together, usage.ru_maxrss * 1024) / 1e6)


def typical(costs: list[Cost]) -> Cost:
    return Cost(*map(median, zip(*costs, strict=True)))


def megabytes_in(path: Path) -> float:
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file()) / 1e6
