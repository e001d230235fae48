"""Predictions against the unrecorded script's own clock. Run it under `tests/null_gpu/run`."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import etreplay
from benchmarks.timeline.jobs import own_clock_ms, record

MEAN_ERROR, WORST_ERROR = 0.03, 0.05


class Job(NamedTuple):
    words: str
    ranks: int
    kernel_us: float
    collective_us: float
    loading_ms: float
    what_ifs: list[dict[str, float]]

    def settings(self, factors: dict[str, float]) -> str:
        kernel_us = self.kernel_us / factors.get("gpu", 1)
        variables = {
            "NULL_GPU_KERNEL_US": kernel_us,
            "NULL_GPU_KERNEL_RULES": f"gemm={kernel_us / factors.get('*gemm*', 1)}",
            "NULL_GPU_COLLECTIVE_US": self.collective_us / factors.get("network", 1),
            "LOADING_MS": self.loading_ms / factors.get("loading", 1),
        }
        return "--set " + ";".join(f"{name}={value}" for name, value in variables.items())


JOBS = {
    "runs ahead": Job("single", 1, 1000, 0, 40, [{"gpu": 1.25}, {"gpu": 4}, {"loading": 0.4}, {"*gemm*": 3}]),
    "loader-bound": Job("single", 1, 500, 0, 90, [{"loading": 2}, {"loading": 8}, {"gpu": 0.25}]),
    "reads its loss": Job("single --reads-loss", 1, 1000, 0, 30, [{"gpu": 2}, {"loading": 3, "gpu": 0.5}]),
    "DDP": Job("ddp", 2, 1000, 6000, 20, [{"gpu": 2}, {"network": 0.25}, {"network": 4}, {"loading": 0.125}]),
    "FSDP": Job("fsdp", 2, 1000, 3000, 0, [{"gpu": 2}, {"network": 0.2}, {"network": 3}]),
    "tensor parallel": Job("tensor", 2, 1000, 5000, 0, [{"gpu": 2}, {"network": 0.5}]),
    "pipeline": Job("pipeline", 2, 500, 2000, 0, [{"gpu": 2}, {"gpu": 0.5}, {"network": 0.125}]),
}


def errors_of(name: str, job: Job, folder: Path) -> list[float]:
    trace = etreplay.load(record(f"{job.words} {job.settings({})}", job.ranks, folder / name))
    runs = " ".join(map(job.settings, ({}, *job.what_ifs)))
    before_ms, *real_ms = own_clock_ms(f"{job.words} --steps 10 {runs}", job.ranks)
    errors = []
    for factors, after_ms in zip(job.what_ifs, real_ms, strict=True):
        predicted_ms = trace.what_if(factors).predicted_ms or float("inf")
        errors.append(predicted_ms / after_ms - 1)
        asked = " ".join(f"{part}={factor}" for part, factor in factors.items())
        print(f"{name:16} {asked:20} {before_ms:7.1f} {after_ms:7.1f} {predicted_ms:9.1f} {errors[-1]:+7.1%}")
    return errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument(
        "--keep", type=Path, help="a folder for the recordings; those it has are not made again"
    )
    args = parser.parse_args()
    print(f"{'':37} {'ms':>7} {'becomes':>7} {'predicted':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        errors = [
            abs(e) for name in args.jobs for e in errors_of(name, JOBS[name], args.keep or Path(scratch))
        ]
    print(f"{len(errors)} pairs: {fmean(errors):.1%} on average, {max(errors):.1%} at worst")
    return int(fmean(errors) > MEAN_ERROR or max(errors) > WORST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
