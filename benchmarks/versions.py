"""Whether what one torch records replays on the others: `python -m benchmarks.versions [PYTHON ...]`.

Each interpreter, which needs etreplay's development dependencies, records the zoo. Then each replays every
recording with `--verify`. This interpreter always takes part.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import etreplay
from benchmarks.zoo import WORKLOADS


def record_all(root: Path) -> int:
    for name, workload in WORKLOADS.items():
        step = workload.build("cpu", "small")
        (root / torch.__version__).mkdir(exist_ok=True)
        with etreplay.record(root / torch.__version__ / name, warmup=1, iters=1, profiled=1) as recorder:
            while not recorder.done:
                step()
                recorder.step()
    return 0


def replay_all(root: Path) -> int:
    """Another release may rightly build an op from other kernels, so that is shown but does not fail."""
    failed = False
    for version in sorted(root.iterdir()):
        whole, notes = 0, []
        for folder in sorted(version.iterdir()):
            result = etreplay.replay(folder, iters=1, warmup=0, verify=True)
            found = [("skipped", skip.name) for skip in result.coverage.skipped]
            found += [(wrong.what, wrong.name) for wrong in result.verification.mismatches]
            whole += all(what == "leaf_ops" for what, _ in found)
            notes += [f"  {folder.name}: {what}: {name}" for what, name in dict.fromkeys(found)]
        print(f"{version.name} on {torch.__version__}: {whole} of {len(WORKLOADS)} whole", *notes, sep="\n")
        failed |= whole < len(WORKLOADS)
    return int(failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", metavar="PYTHON")
    for stage in ("record", "replay"):
        parser.add_argument(f"--{stage}", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record or args.replay:
        torch.set_num_threads(1)
        return record_all(args.record) if args.record else replay_all(args.replay)
    with tempfile.TemporaryDirectory() as root:
        statuses = [
            subprocess.run([python, "-m", "benchmarks.versions", stage, root]).returncode
            for stage in ("--record", "--replay")
            for python in (sys.executable, *args.pythons)
        ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
