"""Scaled matrix products in 8 bits, the quantising before them, and mixtures of experts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from etreplay.operators.domains import Between
from etreplay.operators.equivalents.table import Shape, equivalent

aten = torch.ops.aten

_FACTORS = "Tensor left, Tensor right, Tensor left_scale, Tensor right_scale"


@equivalent(
    "torch's scaled matrix product",
    {
        "_C::cutlass_scaled_mm": f"(Tensor! out, {_FACTORS}, Tensor? bias) -> ()",
        "sgl_kernel::fp8_scaled_mm sgl_kernel::int8_scaled_mm": (
            f"({_FACTORS}, ScalarType dtype, Tensor? bias) -> Tensor"
        ),
    },
)
def scaled_product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each side has one scale, or one for each row or column of the result."""
    dtype, scales = (
        dtype if out is None else out.dtype,
        [left_scale.reshape(-1, 1), right_scale.reshape(1, -1)],
    )
    if left.dtype == torch.int8:
        result = aten._int_mm(left, right) * (scales[0] * scales[1])
        result = (result if bias is None else result + bias).to(dtype)
        return result if out is None else out.copy_(result)
    if scales[0].numel() > 1 or scales[1].numel() > 1:
        scales = [
            scales[0].expand(len(left), 1).contiguous(),
            scales[1].expand(1, right.shape[1]).contiguous(),
        ]
    into = {} if out is None else {"out": out}
    return aten._scaled_mm(left, right, *scales, bias, None, dtype, **into)


@equivalent(
    "a division and a cast",
    {"_C::static_scaled_fp8_quant": "(Tensor! out, Tensor input, Tensor scale) -> ()"},
)
def quantise(out: Tensor, input: Tensor, scale: Tensor) -> None:
    largest = torch.finfo(out.dtype).max
    out.copy_((input / scale).clamp_(-largest, largest))


@equivalent(
    "a maximum, a division and a cast",
    {
        "_C::dynamic_scaled_fp8_quant": "(Tensor! out, Tensor input, Tensor! scale) -> ()",
        "_C::dynamic_per_token_scaled_fp8_quant": (
            "(Tensor! out, Tensor input, Tensor! scale, Tensor? limit) -> ()"
        ),
        "sgl_kernel::sgl_per_token_quant_fp8": "(Tensor input, Tensor! out, Tensor! scale) -> ()",
    },
)
def quantise_to_fit(out: Tensor, input: Tensor, scale: Tensor) -> None:
    rows = input.reshape(scale.numel(), -1)
    largest = torch.linalg.vector_norm(rows, torch.inf, 1, keepdim=True, dtype=torch.float32)
    scale.copy_(largest.clamp_min_(1e-10).div_(torch.finfo(out.dtype).max).view_as(scale))
    quantise(out.view_as(rows), rows, largest)


_EXPERTS = "(Tensor{} hidden, Tensor gate_up, Tensor down, Tensor shares, Tensor experts) -> {}"


@equivalent(
    "torch's grouped matrix products",
    {"vllm::outplace_fused_experts sglang::outplace_fused_experts": _EXPERTS.format("", "Tensor")},
    needs=lambda call: {"experts": Between(0, call["gate_up"].shape[0] - 1)},
)
def expert_products(hidden: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, experts: Tensor) -> Tensor:
    """Each token goes through the gated MLPs of its experts. Weights are (experts, outputs, inputs)."""
    ranked, order = experts.flatten().sort()
    numbers = torch.arange(len(gate_up), dtype=ranked.dtype, device=ranked.device)
    ends = torch.searchsorted(ranked, numbers, right=True, out_int32=True)
    gate, up = aten._grouped_mm(hidden[order // experts.shape[1]], gate_up.mT, ends).chunk(2, -1)
    grouped = aten._grouped_mm(functional.silu(gate).mul_(up), down.mT, ends)
    by_token = torch.empty_like(grouped).index_copy_(0, order, grouped).unflatten(0, experts.shape)
    return (shares.to(hidden.dtype).unsqueeze(1) @ by_token).squeeze(1)


@equivalent(
    "torch's grouped matrix products",
    {"vllm::inplace_fused_experts sglang::inplace_fused_experts": _EXPERTS.format("!", "()")},
    needs=lambda call: {"experts": Between(0, call["gate_up"].shape[0] - 1)},
)
def expert_products_in_place(
    hidden: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, experts: Tensor
) -> None:
    hidden.copy_(expert_products(hidden, gate_up, down, shares, experts))


def _sizes_of_experts(
    given: Mapping[str, Shape], shown: Sequence[tuple[str | None, Shape]]
) -> dict[str, int | Shape]:
    """The layer keeps its weights to itself, but matmul_ogs views them, two 4-bit values to a byte."""
    (tokens, width), count = given["hidden"], given["logits"][1]
    packed = [shape for dtype, shape in shown if dtype == "uint8" and len(shape) == 3 and shape[0] == count]
    inner = next((shape[2] // 2 for shape in packed if 2 * shape[1] == width), None)
    rows = next((shape[-2] for _, shape in shown if len(shape) > 1 and shape[-1] == inner), 0)
    if not (inner and rows) or rows % tokens:
        return {}
    return {"gate_up": (count, 2 * inner, width), "down": (count, width, inner), "top": rows // tokens}


@equivalent(
    "torch's grouped matrix products, on weights of 16 bits and with made-up routing",
    {"vllm::moe_forward": "(Tensor hidden, Tensor logits, Tensor gate_up, Tensor down, int top) -> Tensor"},
    complete=_sizes_of_experts,
)
def mixture_of_experts(hidden: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, top: int) -> Tensor:
    scores, experts = logits.topk(top)
    return expert_products(hidden, gate_up, down, scores.softmax(-1), experts)
