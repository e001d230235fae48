"""Flash, memory-efficient and cuDNN attention on a CPU, and the CPU's flash attention on CUDA."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from etreplay.operators.rules import substitute
from etreplay.operators.substitutes import attention_kernels as kernels
from etreplay.operators.substitutes.attention_kernels import Attention, Sequences, Window, masked
from etreplay.operators.substitutes.tensors import laid_out_like, ordered

ON_CPU = "the CPU's flash attention (plain attention for dropout or a bias gradient)"
ON_CUDA = "memory-efficient attention (plain attention for float64)"
TOKENS_FIRST = (0, 2, 1, 3)
EFFICIENT_FROM_END = 2  # Of custom_mask_type, where 0 is no mask and 1 is causal from the start.


def _laid_out(grads: Any, *references: Tensor) -> tuple[Tensor, ...]:
    """The first gradients, one for each reference and in its memory order."""
    return tuple(laid_out_like(grad, reference) for grad, reference in zip(grads, references, strict=False))


def _efficient_lse(lse: Tensor, wanted: bool) -> Tensor:
    """The log-sum-exp as the memory-efficient kernel returns it: padded to a multiple of 32, or empty."""
    if not wanted:
        return lse.new_empty((*lse.shape[:2], 0))
    return pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf).contiguous()


def _efficient_bias_grad(grad: Tensor | None) -> Tensor | None:
    """The same gradient with its rows aligned to 16 elements, as the memory-efficient kernel stores it."""
    return None if grad is None else pad(grad, (0, -grad.shape[-1] % 16))[..., : grad.shape[-1]]


def _unpadded(lse: Tensor, query: Tensor) -> Tensor:
    """The log-sum-exp as (batch, heads, queries). Some kernels pad it or add a last dimension of 1."""
    return lse.flatten(2)[..., : query.shape[2]]


@substitute("aten::_scaled_dot_product_flash_attention.default", on="cpu", by=ON_CPU)
def sdpa_flash(
    query: Tensor, key: Tensor, value: Tensor, p: float, causal: bool, *_: Any, scale: Any = None, **__: Any
) -> tuple:
    call = Attention(query, key, value, None, p, False, scale)
    out, lse = kernels.forward(masked(call, Window(after=0 if causal else None)))
    lengths = query.shape[2], key.shape[2]
    return laid_out_like(out, query), lse.contiguous(), None, None, *lengths, None, None, None


@substitute("aten::_scaled_dot_product_flash_attention_backward", on="cpu", by=ON_CPU)
def sdpa_flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None, **_: Any
) -> tuple:
    out, lse, _offsets_q, _offsets_k, _max_q, _max_k, p, causal = rest[:8]
    call = masked(Attention(query, key, value, None, p, False, scale), Window(after=0 if causal else None))
    return _laid_out(kernels.backward(call, grad, out, _unpadded(lse, query)), query, key, value)


@substitute("aten::_scaled_dot_product_efficient_attention", on="cpu", by=ON_CPU)
def sdpa_efficient(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None, **_: Any
) -> tuple:
    bias, with_lse, p, causal = rest[:4]
    out, lse = kernels.forward(Attention(query, key, value, bias, p, causal, scale))
    return ordered(out, TOKENS_FIRST), _efficient_lse(lse, with_lse), None, None


@substitute("aten::_scaled_dot_product_efficient_attention_backward", on="cpu", by=ON_CPU)
def sdpa_efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None, **_: Any
) -> tuple:
    bias, out, lse, _seed, _offset, p, wanted, causal = rest[:8]
    call = Attention(query, key, value, bias, p, causal, scale)
    grads = kernels.backward(call, grad, out, _unpadded(lse, query), bias is not None and wanted[3])
    return *(ordered(grad, TOKENS_FIRST) for grad in grads[:3]), _efficient_bias_grad(grads[3])


@substitute("aten::_scaled_dot_product_cudnn_attention", on="cpu", by=ON_CPU)
def sdpa_cudnn(query: Tensor, key: Tensor, value: Tensor, bias: Any, *rest: Any, **options: Any) -> tuple:
    return cudnn(query, key, value, bias, None, None, query.shape[2], key.shape[2], *rest, **options)


@substitute("aten::_scaled_dot_product_flash_attention_for_cpu", on="cuda", by=ON_CUDA)
def sdpa_cpu(
    query: Tensor, key: Tensor, value: Tensor, p: float, causal: bool, *_: Any, **options: Any
) -> tuple:
    call = Attention(query, key, value, options.get("attn_mask"), p, causal, options.get("scale"))
    out, lse = kernels.forward(call)
    return laid_out_like(out, query), ordered(lse, (0, 2, 1))


@substitute("aten::_scaled_dot_product_flash_attention_for_cpu_backward", on="cuda", by=ON_CUDA)
def sdpa_cpu_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple:
    out, lse, p, causal = rest[:4]
    call = Attention(query, key, value, options.get("attn_mask"), p, causal, options.get("scale"))
    return tuple(ordered(grad, TOKENS_FIRST) for grad in kernels.backward(call, grad, out, lse)[:3])


class _Batch(NamedTuple):
    """Converts the queries, or keys and values, between tokens-first (maybe packed) and heads-first."""

    sequences: Sequences | None

    @classmethod
    def of(cls, tensor: Tensor, offsets: Tensor | None, longest: int | None) -> "_Batch":
        return cls(None if offsets is None else Sequences.of(tensor.flatten(0, -3), offsets, longest))

    @property
    def lengths(self) -> Tensor | None:
        return None if self.sequences is None else self.sequences.lengths

    def to_heads_first(self, tensor: Tensor) -> Tensor:
        if self.sequences is None:
            return tensor.transpose(1, 2)
        return self.sequences.padded(tensor.flatten(0, -3))

    def to_tokens_first(self, tensor: Tensor, reference: Tensor) -> Tensor:
        if self.sequences is None:
            return tensor.transpose(1, 2)
        return self.sequences.packed(tensor).unflatten(0, reference.shape[:-2])


class _TokensFirst:
    """A call of the lower-level kernels, which take (batch, length, heads, width) or packed sequences."""

    def __init__(self, call: Attention, sequence_info: Any, window: Window, key_lengths: Any = None) -> None:
        offsets_q, offsets_k, max_q, max_k = sequence_info
        self.recorded = call
        self.queries = _Batch.of(call.query, offsets_q, max_q)
        self.keys = _Batch.of(call.key, offsets_k, max_k)
        key, value = self.keys.to_heads_first(call.key), self.keys.to_heads_first(call.value)
        call = call._replace(query=self.queries.to_heads_first(call.query), key=key, value=value)
        key_lengths = self.keys.lengths if key_lengths is None else key_lengths
        self.call = masked(call, window, self.queries.lengths, key_lengths)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output in the recorded layout, and the log-sum-exp as (batch, heads, queries)."""
        out, lse = kernels.forward(self.call)
        return self.queries.to_tokens_first(out, self.recorded.query), lse

    def backward(self, grad: Tensor, out: Tensor, lse: Tensor, bias_grad: bool = False) -> tuple:
        grad = self.queries.to_heads_first(grad)
        out = self.queries.to_heads_first(out)
        lse = _unpadded(lse, self.call.query)
        if self.queries.sequences is not None:
            lse = lse.nan_to_num(posinf=0.0, neginf=0.0)
        grads = kernels.backward(self.call, grad, out, lse, bias_grad)
        query, key, value = self.recorded[:3]
        tokens_first = (
            self.queries.to_tokens_first(grads[0], query),
            self.keys.to_tokens_first(grads[1], key),
            self.keys.to_tokens_first(grads[2], value),
        )
        return *_laid_out(tokens_first, query, key, value), grads[3]

    def flash_lse(self, lse: Tensor) -> Tensor:
        """The log-sum-exp in flash attention's layout, which is (heads, tokens) for packed sequences."""
        sequences = self.queries.sequences
        return (lse if sequences is None else sequences.packed(lse).t()).contiguous()

    def from_flash_lse(self, lse: Tensor) -> Tensor:
        sequences = self.queries.sequences
        return sequences.padded(lse.t()) if sequences is not None and lse.dim() == 2 else lse


def _flash_window(causal: bool, options: dict[str, Any]) -> Window:
    limits = options.get("window_size_left"), options.get("window_size_right")
    before, after = (None if limit is None or limit < 0 else limit for limit in limits)
    return Window(before, 0 if causal else after, True, options.get("alibi_slopes"))


@substitute("aten::_flash_attention_forward.default", on="cpu", by=ON_CPU)
def flash(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> tuple:
    offsets_q, offsets_k, max_q, max_k, p, causal = rest[:6]
    pages = options.get("block_table")
    if pages is not None:
        pages = pages.long().clamp(0, key.shape[0] - 1)
        key, value, offsets_k = key[pages].flatten(1, 2), value[pages].flatten(1, 2), None
    call = Attention(query, key, value, None, p, False, options.get("scale"))
    sequence_info = offsets_q, offsets_k, max_q, max_k
    converted = _TokensFirst(call, sequence_info, _flash_window(causal, options), options.get("seqused_k"))
    out, lse = converted.forward()
    return laid_out_like(out, query), converted.flash_lse(lse), None, None, None


@substitute("aten::_flash_attention_forward_no_dropout_inplace", on="cpu", by=ON_CPU)
def flash_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, lse = flash(*arguments, **options)[:2]
    out.copy_(result)
    return lse


@substitute("aten::_flash_attention_backward", on="cpu", by=ON_CPU)
def flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple:
    out, lse, *sequence_info, p, causal = rest[:8]
    call = Attention(query, key, value, None, p, False, options.get("scale"))
    converted = _TokensFirst(call, sequence_info, _flash_window(causal, options))
    return converted.backward(grad, out, converted.from_flash_lse(lse))[:3]


def _efficient_window(mask_type: int, options: dict[str, Any]) -> Window:
    size = options.get("window_size")
    return Window(size - 1 if size else None, 0 if mask_type else None, mask_type == EFFICIENT_FROM_END)


@substitute("aten::_efficient_attention_forward", on="cpu", by=ON_CPU)
def efficient(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> tuple:
    bias, *sequence_info, p, mask_type, with_lse = rest[:8]
    call = Attention(query, key, value, bias, p, False, options.get("scale"))
    converted = _TokensFirst(
        call, sequence_info, _efficient_window(mask_type, options), options.get("seqlen_k")
    )
    out, lse = converted.forward()
    return out.contiguous(), _efficient_lse(lse, with_lse), None, None, *converted.call.scores_shape[2:]


@substitute("aten::_efficient_attention_backward", on="cpu", by=ON_CPU)
def efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple:
    bias, out, *sequence_info, lse, p, _seed, _offset, mask_type, bias_grad = rest[:12]
    call = Attention(query, key, value, bias, p, False, options.get("scale"))
    converted = _TokensFirst(call, sequence_info, _efficient_window(mask_type, options))
    *grads, grad_bias = converted.backward(grad, out, lse, bias is not None and bias_grad)
    if options.get("shared_storage_dqdkdv"):
        grads = list(torch.stack(grads, -3).unbind(-3))
    else:
        grads = [grad.contiguous() for grad in grads]
    grad_bias = None if grad_bias is None else grad_bias.sum_to_size(bias.shape)
    return *grads, _efficient_bias_grad(grad_bias)


@substitute("aten::_cudnn_attention_forward", on="cpu", by=ON_CPU)
def cudnn(query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None, **_: Any) -> tuple:
    bias, *sequence_info, with_lse, p, causal = rest[:8]
    if query.dim() == 4:
        out, lse = kernels.forward(Attention(query, key, value, bias, p, causal, scale))
        lse = lse.contiguous().unsqueeze(-1)
    else:
        window = Window(after=0 if causal else None, from_end=False)
        converted = _TokensFirst(Attention(query, key, value, bias, p, False, scale), sequence_info, window)
        out, lse = converted.forward()
        lse = converted.flash_lse(lse)
    return laid_out_like(out, query), lse if with_lse else None, *sequence_info, None, None, None


@substitute(
    "aten::_scaled_dot_product_cudnn_attention_backward",
    "aten::_cudnn_attention_backward",
    on="cpu",
    by=ON_CPU,
)
def cudnn_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None, **_: Any
) -> tuple:
    out, lse, _seed, _offset, bias, *sequence_info, p, causal = rest[:11]
    if query.dim() == 4:
        call = Attention(query, key, value, bias, p, causal, scale)
        return _laid_out(kernels.backward(call, grad, out, _unpadded(lse, query)), query, key, value)
    window = Window(after=0 if causal else None, from_end=False)
    converted = _TokensFirst(Attention(query, key, value, bias, p, False, scale), sequence_info, window)
    return converted.backward(grad, out, converted.from_flash_lse(lse))[:3]
