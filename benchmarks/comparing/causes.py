"""Whether a planted change is ranked first: `python -m benchmarks.comparing.causes`, and on the null GPU."""

import argparse
import sys
from typing import NamedTuple

import etreplay
from benchmarks.comparing.recordings import DEVICE, kept, record


class Planted(NamedTuple):
    change: str
    part: str  # The right answer, with the next.
    text: str  # In the cause's name, module or scope.
    base: str = ""


_ON_BOTH = [
    Planted("wider", "work", "first.mlp"),
    Planted("deeper", "work", "extra"),
    Planted("cast", "work", "mlp.1"),
    Planted("math", "", "attention"),
    Planted("checkpoint", "work", "mlp"),
]
PLANTED = {
    "cpu": [
        *_ON_BOTH,
        Planted("sort", "work", "aten::sort"),
        Planted("table", "work", "optimizer"),
        Planted("loader", "loading", "loading"),
        Planted("python", "host", "head"),
        Planted("late", "waiting", "rank 1: host work", "job"),
        Planted("blocking", "overlap", "allreduce", "job message"),
    ],
    "cuda": [
        *_ON_BOTH,
        Planted("loader", "loading", "loading", "reads"),
        Planted("python", "host", "head", "reads"),
        Planted("sync", "overlap", "aten::item", "prepares"),
        Planted("late", "waiting", "rank 1: host work", "job reads blocking"),
        Planted("blocking", "overlap", "allreduce", "job"),
        Planted("NULL_GPU_COLLECTIVE_US=16000", "transfer", "allreduce", "job blocking"),
        Planted("NULL_GPU_KERNEL_RULES=gemm=50+5,layer_norm=2000", "kernels", "layer_norm"),
    ],
}


def main() -> int:
    right, worst_error = 0, 0.0
    with kept(argparse.ArgumentParser(description=__doc__)) as (_, folder):
        for each in PLANTED[DEVICE]:
            found = etreplay.compare(record(folder, each.base), record(folder, f"{each.base} {each.change}"))
            first, change_us = found.causes[0], (found.new.step_ms - found.base.step_ms) * 1e3
            named = " ".join([first.name, first.module, first.phase])
            right += (is_right := each.part in ("", first.part) and each.text in named)
            error = sum(part.critical_us for part in found.parts.values()) / change_us - 1
            worst_error = max(worst_error, abs(error))
            print(
                f"{each.change[-16:]:16} {'right' if is_right else 'WRONG'} {found.verdict:12} "
                f"{found.change:+7.1%}  {first.part}: {first.name} {first.module}, "
                f"{first.critical_us / 1e3:+.2f} of {change_us / 1e3:+.2f} ms",
                flush=True,
            )
    print(f"{right} of {len(PLANTED[DEVICE])} ranked first; the parts add up within {worst_error:.2%}")
    return int(right < 0.95 * len(PLANTED[DEVICE]) - 0.5 or worst_error > 0.02)


if __name__ == "__main__":
    sys.exit(main())
