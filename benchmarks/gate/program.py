"""What the gates' benchmark records: `python program.py BATCH EXTRA_ROWS LOADING_MS`."""

import sys
import time
from collections.abc import Callable

import torch

WIDTH, LAYERS = 768, 12


def build(batch: int, extra_rows: int) -> Callable[[], None]:
    weights = [(torch.randn(WIDTH, WIDTH) / WIDTH**0.5, torch.randn(WIDTH)) for _ in range(LAYERS)]
    start, extra = torch.randn(batch, WIDTH), torch.randn(extra_rows, WIDTH)

    def compute() -> None:
        x = start
        for weight, bias in weights:
            x = x + torch.nn.functional.gelu(torch.addmm(bias, torch.layer_norm(x, [WIDTH]), weight))
        if extra_rows:
            torch.mm(extra, weights[0][0])

    return compute


def step(compute: Callable[[], None], loading_ms: float) -> None:
    time.sleep(loading_ms / 1e3)
    compute()


if __name__ == "__main__":
    compute = build(int(sys.argv[1]), int(sys.argv[2]))
    for _ in range(16):
        step(compute, float(sys.argv[3]))
