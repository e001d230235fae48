"""Attention on (batch, heads, length, width) tensors, by the fastest kernel that takes the arguments.

Sliding windows and packed sequences are first turned into padded batches and biases.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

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
    """Pad the last dimension with zeros, which change no result, and make it dense, as fused kernels need."""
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
    """Tensors and bias for CUDA's kernel, which has no grouped heads and needs every row aligned."""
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


def _query_chunks(call: Attention, key: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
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
    for _, _, probabilities, lse in _query_chunks(call, key):
        outs.append(dropout(probabilities, call.dropout) @ value)
        lses.append(lse)
    return torch.cat(outs, 2).to(call.query.dtype), torch.cat(lses, 2)


def plain_backward(call: Attention, grad: Tensor, bias_grad: bool) -> Gradients:
    """With dropout this draws a mask of its own: the forward's random state is not kept."""
    key, value = _wide_key_and_value(call)
    grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
    grad_queries, grad_biases = [], []
    for start, query, probabilities, _ in _query_chunks(call, key):
        grad_chunk = grad.narrow(2, start, query.shape[2]).to(key.dtype)
        kept = dropout(probabilities, call.dropout)
        grad_value += kept.transpose(2, 3) @ grad_chunk
        weighted = kept * (grad_chunk @ value.transpose(2, 3))
        grad_scores = weighted - probabilities * weighted.sum(-1, keepdim=True)
        grad_queries.append(grad_scores @ key * call.factor)
        grad_key += grad_scores.transpose(2, 3) @ query * call.factor
        if bias_grad:
            grad_biases.append(grad_scores)
    grad_bias = None
    if bias_grad and call.bias is not None:
        grad_bias = torch.cat(grad_biases, 2).sum_to_size(call.bias.shape).to(call.bias.dtype)
    return _gradients(call, (torch.cat(grad_queries, 2), grad_key, grad_value), grad_bias)


class Sequences(NamedTuple):
    """Where sequences lie in a (tokens, heads, width) tensor.

    Shapes here never depend on the offsets and indices are clamped, so fake or made-up offsets are safe.
    """

    offsets: Tensor
    longest: int
    tokens: int

    @classmethod
    def of(cls, packed: Tensor, offsets: Tensor, longest: int | None) -> "Sequences":
        tokens = packed.shape[0]
        return cls(offsets.long(), min(longest, tokens) if longest and longest > 0 else tokens, tokens)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff().clamp(0, self.longest)

    def padded(self, packed: Tensor) -> Tensor:
        """To (sequences, heads, longest, width). Padding repeats other tokens, and must be masked."""
        index = self.offsets[:-1, None] + torch.arange(self.longest, device=packed.device)
        return packed[index.clamp(0, self.tokens - 1)].transpose(1, 2)

    def packed(self, padded: Tensor) -> Tensor:
        token = torch.arange(self.tokens, device=padded.device)
        sequence = (torch.searchsorted(self.offsets, token, right=True) - 1).clamp(0, padded.shape[0] - 1)
        position = (token - self.offsets[sequence]).clamp(0, self.longest - 1)
        return padded.transpose(1, 2)[sequence, position]


class Window(NamedTuple):
    """How many keys a query sees before and after its own position. None is no limit."""

    before: int | None = None
    after: int | None = None
    from_end: bool = True  # The last query lines up with the last key, not the first with the first.
    slopes: Tensor | None = None  # ALiBi's penalty per step of distance, for each head.


def masked(
    call: Attention, window: Window, query_lengths: Tensor | None = None, key_lengths: Tensor | None = None
) -> Attention:
    """The call with its window and sequence lengths folded into its bias, which any kernel takes."""
    queries, keys = call.scores_shape[2:]
    if query_lengths is None and key_lengths is None and window.before is None and window.slopes is None:
        if window.after is None:
            return call
        if window.after == 0 and (queries == keys or not window.from_end):
            return call._replace(causal=True)
    row = torch.arange(queries, device=call.query.device).view(1, 1, -1, 1)
    column = torch.arange(keys, device=call.query.device).view(1, 1, 1, -1)
    rows: Any = queries if query_lengths is None else query_lengths.view(-1, 1, 1, 1)
    columns: Any = keys if key_lengths is None else key_lengths.view(-1, 1, 1, 1)
    own = row + (columns - rows) if window.from_end else row
    hidden = (row >= rows) | (column >= columns)
    if window.before is not None:
        hidden = hidden | (column < own - window.before)
    if window.after is not None:
        hidden = hidden | (column > own + window.after)
    bias = call.query.new_zeros(()) if call.bias is None else call.bias
    if window.slopes is not None:
        bias = bias - window.slopes[..., None, None] * (column - own).abs()
    return call._replace(bias=torch.where(hidden, -torch.inf, bias))
