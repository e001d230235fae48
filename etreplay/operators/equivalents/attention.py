"""flash-attn 2 and 3 and their ports, on batches, packed sequences and pages, by torch's flash attention."""

from typing import Any

import torch
from torch import Tensor

from etreplay.operators.domains import Between
from etreplay.operators.equivalents.table import CONTEXT_LENGTHS, equivalent
from etreplay.operators.rules import Call
from etreplay.operators.substitutes.attention import flash, flash_backward

aten = torch.ops.aten

_MOST_SLACK = 1.5  # The most keys that the sequences could have, over the fewest.
_BY = "torch's flash attention, with any packed sequences of one length"
_QKV = "Tensor query, Tensor key, Tensor value"
_OFFSETS = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"
_LONGEST = "int? max_seqlen_q, int? max_seqlen_k"
_MASK = "float? scale, bool causal, int before, int after"
_GRADIENTS = f"Tensor grad, {_QKV}, Tensor out, Tensor lse, Tensor!? dq, Tensor!? dk, Tensor!? dv"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_VERSION_2 = f"float dropout, {_MASK}, float softcap, Tensor? slopes"


def _pages(call: Call) -> dict[str, Any]:
    return {"block_table": Between(0, call["key"].shape[0] - 1)}


def _has_unknown_contexts(call: Call) -> bool:
    """A sequence has at least as many keys as queries, and at most `max_seqlen_k`."""
    if call.get("block_table") is None and call.get("seqused_k") is None:
        return False
    offsets, longest, query = call.get("cu_seqlens_q"), call.get("max_seqlen_k"), call["query"]
    if offsets is None or not longest:
        return True
    return offsets.numel > 2 and (offsets.numel - 1) * longest > _MOST_SLACK * query.shape[0]


@equivalent(
    _BY,
    {
        "flash_attn::_flash_attn_forward": f"({_QKV}, {_VERSION_2}, bool return_softmax) -> {_FOUR}",
        "flash_attn::_flash_attn_varlen_forward": (
            f"({_QKV}, {_OFFSETS}, {_LONGEST}, {_VERSION_2}, bool return_softmax=False, "
            f"Tensor? block_table=None, Tensor? leftpad=None, Tensor? seqused_k=None) -> {_FOUR}"
        ),
        "flash_attn_3::fwd sgl_kernel::fwd _vllm_fa3_C::fwd": (
            f"({_QKV}, Tensor? new_key, Tensor? new_value, Tensor? query_for_value, Tensor!? out, "
            f"{_OFFSETS}, Tensor? cu_seqlens_new, Tensor? seqused_q, Tensor? seqused_k, {_LONGEST}, "
            "Tensor? block_table, Tensor? batch_index, Tensor? leftpad, Tensor? cos, Tensor? sin, "
            "Any _rotary_lengths, Any _q_scale, Any _k_scale, Any _v_scale, "
            f"{_MASK}, int chunk, float softcap, Any _rest) -> {_FOUR}"
        ),
        "aiter::mha_batch_prefill": (
            f"({_QKV}, Tensor cu_seqlens_q, Any _key_offsets, Tensor block_table, {_LONGEST}, float dropout, "
            f"float scale, float softcap, Any _zero, bool causal, int before, int after) -> {_FOUR}"
        ),
    },
    needs=_pages,
    objection=lambda call: CONTEXT_LENGTHS if _has_unknown_contexts(call) else None,
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    before: int,
    after: int,
    scale: float | None = None,
    dropout: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple:
    """With pages, every sequence has the most keys, whatever `seqused_k` holds."""
    if block_table is not None and cu_seqlens_q is not None:
        count = len(cu_seqlens_q) - 1
        key, value = (_from_pages(each, block_table, count, max_seqlen_k) for each in (key, value))
        cu_seqlens_k = torch.arange(count + 1, dtype=torch.int32, device=key.device) * max_seqlen_k
    kernel = aten._flash_attention_forward if query.is_cuda else flash
    sequences = _sequences(query, key, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    result, lse = kernel(
        query, key, value, *sequences, dropout, causal, False, **_options(scale, before, after)
    )[:2]
    return result if out is None else out.copy_(result), lse, None, None


@equivalent(
    _BY,
    {
        "flash_attn::_flash_attn_backward": f"({_GRADIENTS}, {_VERSION_2}, Any _rest) -> ()",
        "flash_attn::_flash_attn_varlen_backward": (
            f"({_GRADIENTS}, {_OFFSETS}, {_LONGEST}, {_VERSION_2}, Any _rest) -> ()"
        ),
        "flash_attn_3::bwd": (
            f"({_GRADIENTS}, {_OFFSETS}, Tensor? seqused_q, Tensor? seqused_k, {_LONGEST}, {_MASK}, "
            "float softcap) -> (Tensor, Tensor, Tensor)"
        ),
    },
)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    before: int,
    after: int,
    scale: float | None = None,
    dropout: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
) -> tuple:
    """It returns the gradients for which it was given no place."""
    kernel = aten._flash_attention_backward if query.is_cuda else flash_backward
    sequences = _sequences(query, key, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    state = query.new_empty(2, dtype=torch.uint64)  # Any seed gives the same work.
    tensors = grad, query, key, value, out, lse
    gradients = kernel(
        *tensors, *sequences, dropout, causal, state, state[0], **_options(scale, before, after)
    )
    for place, gradient in zip((dq, dk, dv), gradients, strict=True):
        if place is not None:
            place.copy_(gradient)
    return tuple(gradients) if dq is None else (None, None, None)


def _sequences(query: Tensor, key: Tensor, *given: Any) -> tuple:
    return (None, None, query.shape[1], key.shape[1]) if given[0] is None else given


def _options(scale: float | None, before: int, after: int) -> dict[str, Any]:
    is_limited = before >= 0 or after > 0
    return {"scale": scale} | ({"window_size_left": before, "window_size_right": after} if is_limited else {})


def _from_pages(cache: Tensor, table: Tensor, count: int, length: int) -> Tensor:
    """A flat table lists one slot for each key, sequence after sequence."""
    if table.dim() == 1:
        return cache.flatten(0, -3)[table[: count * length]]
    return cache[table[:, : -(-length // cache.shape[1])]].flatten(1, 2)[:, :length].flatten(0, 1)
