"""Attention on (batch, heads, length, width) tensors, by the fastest kernel that takes the arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from etreplay.operators.substitutes.tensors import wide_dtype

aten = torch.ops.aten

# The recorded kernels never held the whole score matrix, so the plain formula works in pieces this big.
SCORES_PER_PIECE = 1 << 24


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    dropout: float = 0.0
    causal: bool = False  # Aligned at the first query and the first key.
    scale: float | None = None

    @property
    def factor(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.key.shape[2])


Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


def forward(call: Attention) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    if not _fusable(call):
        return plain_forward(call)
    return efficient_forward(call) if call.query.is_cuda else _flash_forward(call)


def backward(call: Attention, grad: Tensor, out: Tensor, lse: Tensor, bias_grad: bool = False) -> Gradients:
    """The gradients of query, key, value and, if asked for, bias."""
    if bias_grad or not _fusable(call):
        return plain_backward(call, grad, bias_grad)
    return (efficient_backward if call.query.is_cuda else _flash_backward)(call, grad, out, lse)


def _fusable(call: Attention) -> bool:
    if call.dropout or 0 in call.scores_shape:
        return False
    return not (call.query.is_cuda and call.query.dtype == torch.float64)


def _widened(tensor: Tensor, width: int) -> Tensor:
    """Fused kernels want one width throughout and dense rows. Columns of zeros change no result."""
    if tensor.shape[-1] != width:
        tensor = pad(tensor, (0, width - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _per_query_head(tensor: Tensor, call: Attention) -> Tensor:
    group = call.query.shape[1] // tensor.shape[1]
    return tensor if group == 1 else tensor.repeat_interleave(group, dim=1)


def _gradient_of(tensor: Tensor, grad: Tensor) -> Tensor:
    """Undo _widened and _per_query_head."""
    if grad.shape[1] != tensor.shape[1]:
        grad = grad.unflatten(1, (tensor.shape[1], -1)).sum(2)
    return grad.narrow(-1, 0, tensor.shape[-1]).to(tensor.dtype)


def _gradients(call: Attention, grads: tuple[Tensor, ...], bias: Tensor | None = None) -> Gradients:
    query, key, value = (_gradient_of(call[index], grads[index]) for index in range(3))  # type: ignore
    return query, key, value, bias


def _flash_arguments(call: Attention, *more: Tensor) -> tuple[list[Tensor], Tensor | None]:
    width = max(call.query.shape[-1], call.value.shape[-1])
    bias = call.bias
    if bias is not None:
        bias = _widened(bias, bias.shape[-1]).expand(call.scores_shape)
    return [_widened(tensor, width) for tensor in (*call[:3], *more)], bias


def _flash_forward(call: Attention) -> tuple[Tensor, Tensor]:
    tensors, bias = _flash_arguments(call)
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        *tensors, 0.0, call.causal, attn_mask=bias, scale=call.factor
    )
    return out.narrow(-1, 0, call.value.shape[-1]), lse


def _flash_backward(call: Attention, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    (*tensors, grad), bias = _flash_arguments(call, out, grad)
    grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, *tensors, lse.to(wide_dtype(out)), 0.0, call.causal, attn_mask=bias, scale=call.factor
    )
    return _gradients(call, grads)


def _efficient_arguments(call: Attention, *more: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """CUDA's kernel has no grouped heads, and wants every row to start on an aligned address."""
    width = max(call.query.shape[-1], call.value.shape[-1])
    width += -width % 8
    tensors = [_widened(_per_query_head(tensor, call), width) for tensor in (*call[:3], *more)]
    tensors = [
        tensor.contiguous() if any(stride % 8 for stride in tensor.stride()[:-1]) else tensor
        for tensor in tensors
    ]
    bias = call.bias
    if bias is not None:
        keys = call.key.shape[2]
        bias = pad(bias.to(call.query.dtype).expand(*bias.shape[:-1], keys), (0, -keys % 16)).contiguous()
        bias = bias.narrow(-1, 0, keys).expand(call.scores_shape)
    return tensors, bias


def efficient_forward(call: Attention) -> tuple[Tensor, Tensor]:
    tensors, bias = _efficient_arguments(call)
    out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
        *tensors, bias, True, 0.0, call.causal, scale=call.factor
    )
    return out.narrow(-1, 0, call.value.shape[-1]), lse.narrow(-1, 0, out.shape[2])


def efficient_backward(call: Attention, grad: Tensor, out: Tensor, lse: Tensor) -> Gradients:
    (*tensors, out, grad), bias = _efficient_arguments(call, out, grad)
    lse = pad(lse, (0, 0 if torch.version.hip else -lse.shape[-1] % 32), value=torch.inf).contiguous()
    unused = torch.zeros((), dtype=torch.int64, device="cpu")  # The random state.
    wanted = [True, True, True, False]
    grads = aten._scaled_dot_product_efficient_attention_backward(
        grad, *tensors, bias, out, lse, unused, unused, 0.0, wanted, call.causal, scale=call.factor
    )
    return _gradients(call, grads)


def _pieces(call: Attention, key: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """For each run of queries: its start, the queries, their probabilities and log-sum-exp."""
    batch, heads, queries, keys = call.scores_shape
    step = max(1, SCORES_PER_PIECE // max(1, batch * heads * keys))
    for start in range(0, max(1, queries), step):
        rows = min(step, queries - start)
        query = call.query.narrow(2, start, rows).to(key.dtype)
        scores = (query * call.factor) @ key.transpose(2, 3)
        if call.bias is not None:
            scores = scores + call.bias.expand(call.scores_shape).narrow(2, start, rows)
        if call.causal:
            future = torch.ones(rows, keys, dtype=torch.bool, device=key.device).triu(start + 1)
            scores = scores.masked_fill(future, -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True).nan_to_num(neginf=0.0)  # A query may see no key at all.
        yield start, query, (scores - lse).exp(), lse.squeeze(-1)


def _wide_key_and_value(call: Attention) -> list[Tensor]:
    return [_per_query_head(tensor, call).to(wide_dtype(tensor)) for tensor in (call.key, call.value)]


def plain_forward(call: Attention) -> tuple[Tensor, Tensor]:
    key, value = _wide_key_and_value(call)
    outs, lses = [], []
    for _, _, probabilities, lse in _pieces(call, key):
        outs.append(dropout(probabilities, call.dropout) @ value)
        lses.append(lse)
    return torch.cat(outs, 2).to(call.query.dtype), torch.cat(lses, 2)


def plain_backward(call: Attention, grad: Tensor, bias_grad: bool) -> Gradients:
    """With dropout this draws a mask of its own: the forward's random state is not kept."""
    key, value = _wide_key_and_value(call)
    grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
    grad_queries, grad_biases = [], []
    for start, query, probabilities, _ in _pieces(call, key):
        incoming = grad.narrow(2, start, query.shape[2]).to(key.dtype)
        kept = dropout(probabilities, call.dropout)
        grad_value += kept.transpose(2, 3) @ incoming
        weighted = kept * (incoming @ value.transpose(2, 3))
        grad_scores = weighted - probabilities * weighted.sum(-1, keepdim=True)
        grad_queries.append(grad_scores @ key * call.factor)
        grad_key += grad_scores.transpose(2, 3) @ query * call.factor
        if bias_grad:
            grad_biases.append(grad_scores)
    grad_bias = None
    if bias_grad and call.bias is not None:
        grad_bias = torch.cat(grad_biases, 2).sum_to_size(call.bias.shape).to(call.bias.dtype)
    return _gradients(call, (torch.cat(grad_queries, 2), grad_key, grad_value), grad_bias)
