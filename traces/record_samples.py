"""Record the bundled samples afresh. Run it on a quiet machine, from the repository's root:

python -m traces.record_samples [gpt2] [resnet] [ddp]
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.zoo import WORKLOADS, distributed
from benchmarks.zoo.publish import publish
from etreplay.recorder.recorder import record

HERE = Path(__file__).resolve().parent
RANKS = {"gpt2": 1, "resnet": 1, "ddp": 2}


def record_here(name: str, folder: Path) -> None:
    """Record this process's share of a sample."""
    step = (WORKLOADS | distributed.WORKLOADS)[name].build(size="sample")
    with record(folder, warmup=10, iters=30) as recorder:
        while not recorder.done:
            step()
            recorder.step()


def record_sample(name: str) -> None:
    """Each in fresh processes, so that none inherits another's heap."""
    ranks = RANKS[name]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as scratch:
        worker = ["-m", "traces.record_samples", name, "--worker", scratch]
        subprocess.run([sys.executable, *launcher, *worker], check=True, cwd=HERE.parent)
        shutil.rmtree(HERE / name, ignore_errors=True)
        publish(Path(scratch), HERE / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(RANKS)} (default: all)")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(RANKS):
        parser.error(f"there is no sample named {unknown.pop()}")
    if args.worker is None:
        for name in args.names or RANKS:
            record_sample(name)
    elif RANKS[args.names[0]] == 1:
        torch.set_num_threads(2)
        record_here(args.names[0], args.worker)
    else:
        torch.set_num_threads(1)
        with distributed.process_group():
            record_here(args.names[0], args.worker)


if __name__ == "__main__":
    main()
