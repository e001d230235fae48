"""Matrix products in precisions that only CUDA offers."""

from typing import Any

import torch
from torch import Tensor

from etreplay.operators.rules import Call, substitute

aten = torch.ops.aten

SCALE_BLOCK = 128


def _in_output_dtype(name: str) -> None:
    kernel = getattr(torch, name)

    @substitute(f"aten::{name}.dtype", f"aten::{name}.dtype_out", on="cpu", by=f"aten::{name} after a cast")
    def product(*arguments: Any, **options: Any) -> Tensor:
        *tensors, dtype = arguments
        return kernel(*(aten._to_copy(tensor, dtype=dtype) for tensor in tensors), **options)


for _name in "mm", "bmm", "addmm", "baddbmm":
    _in_output_dtype(_name)


def _has_block_scales(call: Call) -> bool:
    """The CPU takes one scale per tensor or per row, and nothing finer."""
    scale = call["scale_a"]
    return scale is not None and scale.dtype == "float32" and len(scale.shape) == 2 and scale.shape[1] > 1


def _scaled(matrix: Tensor, scales: Tensor) -> Tensor:
    for dim, size in enumerate(matrix.shape):
        if scales.shape[dim] != size:
            scales = scales.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, size)
    return matrix.float() * scales


@substitute("aten::_scaled_mm", on="cpu", by="aten::mm in float32", when=_has_block_scales)
def block_scaled(left: Tensor, right: Tensor, *rest: Any, **_: Any) -> Tensor:
    left_scales, right_scales, bias, _result_scale, dtype = rest[:5]
    result = _scaled(left, left_scales) @ _scaled(right, right_scales)
    return aten._to_copy(
        result if bias is None else result + bias, dtype=left.dtype if dtype is None else dtype
    )


def _groups_of(size: int, offsets: Tensor) -> Tensor:
    positions = torch.arange(size, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, positions, right=True).clamp_max(offsets.shape[0] - 1)


@substitute(
    "aten::_scaled_grouped_mm",
    on="cpu",
    by="aten::_grouped_mm in bfloat16",
    when=lambda call: call["scale_a"].dtype == "float32",
)
def scaled_grouped(
    left: Tensor, right: Tensor, rows: Tensor, columns: Tensor, *rest: Any, **_: Any
) -> Tensor:
    """Each group has a scale for every row and every column of its result."""
    offsets = rest[0]
    result = aten._grouped_mm(left.bfloat16(), right.bfloat16(), offsets)
    if result.dim() == 3:
        scales = rows.reshape(result.shape[0], -1, 1) * columns.reshape(result.shape[0], 1, -1)
    elif left.dim() == 2:
        scales = rows[:, None] * columns[_groups_of(result.shape[0], offsets)]
    else:
        scales = rows[_groups_of(result.shape[1], offsets)].t() * columns
    return result.mul_(scales)


@substitute("aten::_convert_weight_to_int4pack", on="cpu", by="aten::_convert_weight_to_int4pack_for_cpu")
def pack_int4(pairs: Tensor, tiles: int, *_: Any, **__: Any) -> Tensor:
    """The CPU's packing, in the shape and dtype of CUDA's. Only the product below reads it."""
    values = (
        pairs if pairs.dtype == torch.int32 else torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).int()
    )
    packed = aten._convert_weight_to_int4pack_for_cpu(values, tiles)
    return packed.view(torch.int32).view(values.shape[0] // 8, -1, 32, tiles // 2)


@substitute("aten::_weight_int4pack_mm", on="cpu", by="aten::_weight_int4pack_mm_for_cpu")
def int4_product(
    input: Tensor, packed: Tensor, group_size: int, scales: Tensor, *_: Any, **__: Any
) -> Tensor:
    weight = packed.reshape(packed.shape[0] * 8, -1).view(torch.uint8)
    return aten._weight_int4pack_mm_for_cpu(input, weight, group_size, scales)
