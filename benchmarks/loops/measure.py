"""One loop as a user would measure it: unrecorded, then recorded, then replayed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.loops import train
from benchmarks.own_clock import printed_ms

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node")


class Times(NamedTuple):
    own_ms: float
    original_ms: float
    replay_ms: float
    warnings: set[str]

    @property
    def errors(self) -> tuple[float, float]:
        return self.original_ms / self.own_ms - 1, self.replay_ms / self.own_ms - 1


def measure(arguments: str, ranks: int, kernel_us: int, folder: Path) -> Times:
    def python(*words: object) -> str:
        environment = os.environ | {"NULL_GPU_KERNEL_US": str(kernel_us), "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [sys.executable, *map(str, words)], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    script = [*((*TORCHRUN, ranks) if ranks > 1 else ()), train.__file__, *arguments.split()]
    own_ms = printed_ms(python(*script))
    python("-m", "etreplay", "record", "-o", folder / "trace", "--", sys.executable, *script)
    python("-m", "etreplay", folder / "trace", "--strict", "--json", folder / "result.json")
    result = json.loads((folder / "result.json").read_text())
    codes = {warning["code"] for warning in result["warnings"]}
    return Times(own_ms, result["original"]["step_ms"], result["whole_step"]["median_ms"], codes)
