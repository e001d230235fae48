"""Running and recording `train.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

_SCRIPT = Path(__file__).with_name("train.py")


def command(words: str, ranks: int) -> list[str]:
    launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    return [sys.executable, *(launcher.split() if ranks > 1 else ()), str(_SCRIPT), *words.split()]


def record(words: str, ranks: int, folder: Path) -> Path:
    """Unless the folder has the recording from an earlier run."""
    if not any(folder.glob("*.recording.json")):
        _run([sys.executable, "-m", "etreplay", "record", "-o", str(folder), "--", *command(words, ranks)])
    return folder


def own_clock_ms(words: str, ranks: int) -> list[float]:
    return json.loads(_run(command(words, ranks)).splitlines()[-1])


def _run(words: list[str]) -> str:
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout
