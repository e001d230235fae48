"""The public profiles on a GPU, or on the null GPU: `python -m benchmarks.profiles.public`.

ETREPLAY_CORPUS names the folder that has `profiles-with-shapes`.
"""

import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import etreplay
from benchmarks.held.profiles import shares
from etreplay.trace.kineto.threads import read_profile

WHOLE = ("h100-bert-small", "h100-qwen1.5-0.5b", "mi300-vit", "mi300-resnet-ddp-checkpointed")
PARTLY = ("b200-llm-serving", "mi300-compiled", "mi300-sglang-decode")
OPS_TARGET, KERNELS_TARGET, PEAK_TARGET_BYTES = 0.99, 0.95, 4e9
_MATRIX_PRODUCT = re.compile("gemm|nvjet|cublas", re.IGNORECASE)


def family(kernel: str) -> str:
    """Its function's name, without template arguments. Each library has its own for a matrix product."""
    if _MATRIX_PRODUCT.search(kernel):
        return "matrix product"
    plain = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", plain)[0].rpartition("::")[2].strip()


def kernel_families(path: Path, replayed: Path) -> tuple[Counter[str], Counter[str]]:
    """Those of the original's step, and those of the replay's profile."""
    original = [kernel for op in etreplay.load(path).graph()._graph.ops for kernel in op.kernels]
    replay = [kernel for launch in read_profile(replayed).launches for kernel in launch.kernels]
    return tuple(
        Counter(family(kernel.name) for kernel in kernels if not kernel.name.startswith("Mem"))
        for kernels in (original, replay)
    )


def main() -> int:
    missed = False
    print(f"{'':<32}{'ops':>16}{'by GPU time':>13}{'peak GB':>9}{'kernels':>16}")
    for name in (*WHOLE, *PARTLY):
        path = Path(os.environ["ETREPLAY_CORPUS"], "profiles-with-shapes", f"{name}.json.gz")
        with tempfile.TemporaryDirectory() as folder:
            replayed = Path(folder, "replay.json")
            result = etreplay.replay(path, device="cuda", rank=etreplay.load(path).ranks[0], profile=replayed)
            original, replay = kernel_families(path, replayed)
        coverage, by_time = result.coverage, shares(result.to_dict())[0]
        launched, is_nvidia = (original & replay).total(), name.startswith("h100")
        print(
            f"{name:<32}{f'{coverage.replayed:,} of {coverage.ops:,}':>16}{by_time:>13.1%}"
            f"{result.memory.peak_bytes / 1e9:>9.2f}"
            + (
                f"{f'{launched:,} of {original.total():,}':>16}  {dict(original - replay)}"
                if is_nvidia
                else ""
            ),
            flush=True,
        )
        if name in WHOLE:
            missed |= (
                coverage.replayed < OPS_TARGET * coverage.ops or result.memory.peak_bytes > PEAK_TARGET_BYTES
            )
            missed |= is_nvidia and launched < KERNELS_TARGET * original.total()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
