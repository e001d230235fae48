"""Recordings of `train.py`, each made by a process of its own."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DEVICE = "cuda" if "NULL_GPU" in os.environ else "cpu"
_SCRIPT = Path(__file__).with_name("train.py")
_LAUNCHER = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NULL_GPU_KERNEL_US": "100",
    "NULL_GPU_KERNEL_RULES": "gemm=50+5",
    "NULL_GPU_COLLECTIVE_US": "8000",
}


def record(folder: Path, words: str, copy: int = 0) -> Path:
    """A word is one of the script's changes, a variable as NAME=VALUE, or `job` for two ranks."""
    folder /= f"{'-'.join(words.split()) or 'plain'}-{copy}"
    if not any(folder.glob("*.recording.json")):
        variables = dict(word.split("=", 1) for word in words.split() if "=" in word)
        script = [sys.executable, *_LAUNCHER * ("job" in words.split()), _SCRIPT, DEVICE, *words.split()]
        command = [sys.executable, "-m", "etreplay", "record", "--stop", "-o", folder, "--", *script]
        done = subprocess.run(command, env=os.environ | _DEFAULTS | variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"Recording {words!r} failed:\n{done.stderr[-3000:]}")
    return folder


@contextmanager
def kept(parser: argparse.ArgumentParser) -> Iterator[tuple[argparse.Namespace, Path]]:
    parser.add_argument(
        "--keep", type=Path, help="a folder for the recordings; those it has are not made again"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        yield args, args.keep or Path(scratch)
