"""A custom operator that needs structured integer inputs, and the rules that let etreplay replay it.

python examples/custom_op.py ragged
etreplay ragged --import examples/custom_op.py --strict --verify
"""

import sys

import torch

import etreplay
from etreplay import rules


@torch.library.custom_op("example::ragged_sum", mutates_args=())
def ragged_sum(values: torch.Tensor, offsets: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Row `order[i]` of the result is the sum of `values[offsets[i]:offsets[i + 1]]`."""
    bounds, rows = offsets.tolist(), order.tolist()
    if bounds != sorted(bounds) or bounds[0] != 0 or bounds[-1] != len(values):
        raise ValueError("offsets must rise from 0 to the number of values")
    if sorted(rows) != list(range(len(bounds) - 1)):
        raise ValueError("order must be a permutation of the rows")
    # NumPy stands for a kernel in C++ or CUDA: the trace sees nothing of what happens in here.
    source = values.detach().cpu().numpy()
    result = torch.empty(len(rows), values.shape[1], dtype=values.dtype)
    for row, start, end in zip(rows, bounds, bounds[1:], strict=False):
        result.numpy()[row] = source[start:end].sum(axis=0)
    return result.to(values.device)


@ragged_sum.register_fake
def ragged_sum_shape(values, offsets, order):
    return values.new_empty(len(order), values.shape[1])


@rules.inputs("example::ragged_sum")
def ragged_sum_inputs(call):
    rows = call["order"].numel
    return {
        "offsets": rules.Offsets(total=call["values"].shape[0], closed=True),
        "order": rules.Made(lambda generator: torch.randperm(rows, generator=generator)),
    }


@rules.substitute("example::ragged_sum", on="cuda", by="aten::segment_reduce")
def ragged_sum_on_gpu(values, offsets, order):
    sums = torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)
    return torch.empty_like(sums).index_copy_(0, order, sums)


def record(folder):
    values, weight = torch.randn(1000, 64), torch.randn(64, 64)
    offsets, order = torch.tensor([0, 10, 400, 410, 1000]), torch.tensor([2, 0, 3, 1])
    with etreplay.record(folder) as recorder:
        while not recorder.done:
            ragged_sum(values @ weight, offsets, order).relu()
            recorder.step()


if __name__ == "__main__":
    record(sys.argv[1] if len(sys.argv) > 1 else "ragged")
