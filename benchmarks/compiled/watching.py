"""What it costs a script that the recorder waits for captures: `python -m benchmarks.compiled.watching`."""

import sys
import timeit
from contextlib import nullcontext

import torch

from etreplay.recorder.observe.preparation import watching_preparation

OPS, ROUNDS, MOST_SLOWDOWN = 1000, 15, 1.02


def main() -> int:
    values = torch.ones(8, device="cuda")

    def ops() -> None:
        for _ in range(OPS):
            values.sin()

    def capture() -> None:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            ops()

    found = {}
    for work in (ops, capture):
        seconds: dict[object, list[float]] = {nullcontext: [], watching_preparation: []}
        for context in [*seconds] * ROUNDS:
            with context():
                seconds[context].append(timeit.timeit(work, torch.cuda.synchronize, number=1))
        plain, watched = found[work] = [min(each) * 1e3 for each in seconds.values()]
        print(f"{work.__name__}, {OPS:,} calls: {plain:.2f} ms, and {watched:.2f} ms watched")
    return found[ops][1] > MOST_SLOWDOWN * found[ops][0]


if __name__ == "__main__":
    sys.exit(main())
