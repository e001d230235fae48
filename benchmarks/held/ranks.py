"""One rank against its job's own clock. Run it under `tests/null_gpu/run`, with four devices.

A rank is replayed alone from the job's recording, and from one made under the fake process group.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import etreplay
from benchmarks.timeline.jobs import own_clock_ms, record

ALONE_ERROR, FAKE_ERROR = 0.03, 0.05
KERNEL_US, LATENCY_US, US_PER_MILLION = 500, 1500, 8000
# The null GPU's collectives go by their count of elements, which for these two is that of one rank.
TESTS = {"all_reduce": False, "all_gather": True, "reduce_scatter": True, "sendrecv": False}
LENGTHS = {
    "NULL_GPU_KERNEL_US": str(KERNEL_US),
    "NULL_GPU_KERNEL_RULES": f"nccl={LATENCY_US}+{US_PER_MILLION}",
}


def nccl_tests_output(ranks: int) -> str:
    """What nccl-tests would print for the null GPU, under these settings."""
    lines = []
    for name, is_chunked in TESTS.items():
        lines += [f"# Collective test starting: {name}_perf", *(f"#  Rank {at} Pid 1" for at in range(ranks))]
        lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong")
        for size in (4**power for power in range(3, 14)):
            count = size // 4 // (ranks if is_chunked else 1)
            lines.append(f"{size} {count} float sum -1 {LATENCY_US + US_PER_MILLION * count / 1e6} 0.0 0.0 0")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["ddp", "fsdp", "tensor", "pipeline"])
    parser.add_argument(
        "--keep", type=Path, help="a folder for the recordings; those it has are not made again"
    )
    args, missed = parser.parse_args(), False
    os.environ.update(LENGTHS)
    with tempfile.TemporaryDirectory() as scratch:
        for kind, ranks in ((kind, ranks) for kind in args.kinds for ranks in (2, 4)):
            folder, words = (args.keep or Path(scratch)) / f"{kind}-{ranks}", kind
            [real_ms], job = own_clock_ms(words, ranks), record(words, ranks, folder)
            alone = [etreplay.replay(job, rank=rank, iters=5) for rank in (0, ranks - 1)]
            errors = [each.whole_step.median_ms / real_ms - 1 for each in alone]
            line = f"{kind:9} {ranks} ranks {real_ms:7.1f} ms; alone {errors[0]:+.1%} and {errors[1]:+.1%}"
            missed |= max(map(abs, errors)) > ALONE_ERROR
            if kind != "pipeline":  # One stage cannot show how long it waits for the others.
                (network := Path(scratch, "network.txt")).write_text(nccl_tests_output(ranks))
                recording = record(f"{words} --fake {ranks}", 1, folder.with_name(f"{folder.name}-fake"))
                fake = etreplay.replay(recording, network=network, iters=5)
                error, memory = fake.whole_step.median_ms / real_ms - 1, alone[0].original.peak_bytes
                line += f"; fake {error:+.1%}, its memory {fake.memory.peak_bytes / memory - 1:+.1%}"
                missed |= abs(error) > FAKE_ERROR
            print(line, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
