"""Hand-written Triton kernels, of the kinds that libraries bring."""

import torch
import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-7)


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(-x) + EPSILON)


@triton.autotune([triton.Config({"BLOCK": size}, num_warps=2) for size in (256, 512)], key=["count"])
@triton.jit
def gated(source, gradient, target, count, slope, BLOCK: tl.constexpr):
    """SiLU, or its backward if there is a gradient."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < count) * slope
    y = x * _sigmoid(x)
    if gradient is not None:
        y = tl.load(gradient + at, at < count) * (y + _sigmoid(x) * (1 - y))
    tl.store(target + at, y, at < count)


@triton.jit
def take_rows(table, rows, target, width, BLOCK: tl.constexpr):
    table += tl.load(rows + tl.program_id(0)) * width
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        row = tl.load(table + columns, mask=columns < width)
        tl.store(target + tl.program_id(0) * width + columns, row, mask=columns < width)


def _gated(x, gradient):
    y = torch.empty_like(x)
    gated[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, gradient, y, x.numel(), 1.0)
    return y


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return _gated(x, None)

    @staticmethod
    def backward(ctx, gradient):
        return _gated(*ctx.saved_tensors, gradient.contiguous())


def rows_of(table, rows):
    taken = table.new_empty(len(rows), table.shape[1])
    take_rows[(len(rows),)](table, rows, taken, table.shape[1], BLOCK=128)
    return taken
