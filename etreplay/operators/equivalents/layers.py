"""The small fused kernels of LLM servers: norms, rotary embedding, gated activations and cache writes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from etreplay.operators.domains import Between
from etreplay.operators.equivalents.table import equivalent

_NORM = "Tensor weight, float eps"
_SUMS = "(Tensor! out, Tensor input, Tensor addend, Tensor! total, Tensor weight, float eps) -> ()"


@equivalent(
    "torch's rms_norm",
    {
        "_C::rms_norm sgl_kernel::rmsnorm aiter::rmsnorm": f"(Tensor! out, Tensor input, {_NORM}) -> ()",
        "aiter::rms_norm aiter::rmsnorm2d_fwd_ck": "(Tensor input, Tensor weight, float eps) -> Tensor",
        "aiter::add_rmsnorm aiter::rmsnorm2d_fwd_with_add_ck": _SUMS,
    },
)
def rms_norm(
    input: Tensor,
    weight: Tensor,
    eps: float,
    out: Tensor | None = None,
    addend: Tensor | None = None,
    total: Tensor | None = None,
) -> Tensor:
    summed = input if addend is None else torch.add(input, addend, out=total)
    result = functional.rms_norm(summed, weight.shape, weight, eps)
    return result if out is None else out.copy_(result)


@equivalent(
    "torch's add and rms_norm",
    {
        "_C::fused_add_rms_norm sgl_kernel::fused_add_rmsnorm": (
            "(Tensor! input, Tensor! residual, Tensor weight, float eps) -> ()"
        )
    },
)
def rms_norm_in_place(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    rms_norm(input, weight, eps, input, residual, residual)


@equivalent(
    "a rotation in torch",
    {
        "_C::rotary_embedding sgl_kernel::rotary_embedding": (
            "(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cache, "
            "bool by_halves) -> ()"
        )
    },
    needs=lambda call: {"positions": Between(0, call["cache"].shape[0] - 1)},
)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    head_size: int,
    cache: Tensor,
    by_halves: bool,
    key: Tensor | None = None,
) -> None:
    """A row of the cache has cosines and then sines. Elements pair up by halves, or as neighbours."""
    cos, sin = cache[positions].to(query.dtype).unsqueeze(-2).chunk(2, -1)
    for tensor in (query,) if key is None else (query, key):
        turned = tensor.view(*positions.shape, -1, head_size)[..., : cache.shape[-1]]
        first, second = turned.chunk(2, -1) if by_halves else (turned[..., ::2], turned[..., 1::2])
        first_sin = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        second.mul_(cos).add_(first_sin)


def _gated(activation: Callable[[Tensor], Tensor], name: str) -> None:
    ops = " ".join(f"{library}::{name}_and_mul" for library in ("_C", "sgl_kernel", "aiter"))

    @equivalent(f"torch's {name} and mul", {ops: "(Tensor! out, Tensor input) -> ()"})
    def gated(out: Tensor, input: Tensor) -> None:
        gate, values = input.chunk(2, -1)
        torch.mul(activation(gate), values, out=out)


_gated(functional.silu, "silu")
_gated(functional.gelu, "gelu")
_gated(partial(functional.gelu, approximate="tanh"), "gelu_tanh")

_CACHES = "(Tensor key, Tensor value, Tensor! keys, Tensor! values, Tensor slots"


@equivalent(
    "torch's index_put_",
    {
        "_C_cache_ops::reshape_and_cache_flash": f"{_CACHES}, Any _rest) -> ()",
        "sglang::store_cache": f"{_CACHES}) -> ()",
    },
    needs=lambda call: {
        "slots": Between(0, call["keys"].numel * call["key"].shape[0] // call["key"].numel - 1)
    },
)
def write_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """A cache has a row for each slot, or blocks of such rows."""
    index = (slots,) if keys.dim() == key.dim() else (slots // keys.shape[1], slots % keys.shape[1])
    for cache, new in (keys, key), (values, value):
        cache.index_put_(index, new[: len(slots)].to(cache.dtype))
