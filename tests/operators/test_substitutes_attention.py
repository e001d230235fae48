from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from etreplay.operators.substitutes import attention_kernels
from tests.operators.substituting import close, differentiate, prepared, run

STATE = torch.zeros((), dtype=torch.int64)
FLASH, EFFICIENT, CUDNN = (
    f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")
)


@pytest.fixture(autouse=True)
def seeded_and_in_pieces(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(attention_kernels, "SCORES_PER_PIECE", 150)


def formula(query, key, value, bias=0.0, visible=None, scale=None):
    key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + bias
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ value


def band(queries, keys, before=99, after=0, from_end=True):
    shift = keys - queries if from_end else 0
    return torch.ones(queries, keys, dtype=torch.bool).tril(shift + after).triu(shift - before)


def inputs(keys=7, key_heads=4, value_width=8, tokens_first=True, dtype=torch.float32):
    shapes = (2, 5, 4, 8), (2, keys, key_heads, 8), (2, keys, key_heads, value_width)
    made = [torch.randn(shape, dtype=dtype).transpose(1, 2) for shape in shapes]
    return made if tokens_first else [tensor.contiguous() for tensor in made]


@pytest.mark.parametrize("tokens_first", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("keys", "key_heads"), [(5, 4), (7, 2)])
def test_flash(keys, key_heads, causal, tokens_first):
    qkv = inputs(keys, key_heads, tokens_first=tokens_first)
    visible = band(5, keys) if causal else None
    expected, [grad], grads = differentiate(lambda *t: formula(*t, visible=visible, scale=0.2), qkv)
    out, lse, *rest = run(FLASH, *qkv, 0.0, causal, scale=0.2, like_real=[0, 1])
    close(out, expected)
    assert rest[2:4] == [5, keys]
    saved = out, lse, None, None, 5, keys, 0.0, causal, STATE, STATE
    close(run(f"{FLASH}_backward", grad, *qkv, *saved, scale=0.2, like_real=[0, 1, 2]), grads)


@pytest.mark.parametrize("bias_grad", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("value_width", [4, 8, 16])
def test_efficient(value_width, causal, bias_grad):
    given = [*inputs(value_width=value_width, tokens_first=False), torch.randn(2, 1, 5, 7).expand(2, 4, 5, 7)]
    visible = band(5, 7, from_end=False) if causal else None
    expected, [grad], grads = differentiate(lambda *t: formula(*t, visible=visible), given)
    run(EFFICIENT, *given, False, like_real=[0, 1])
    out, lse, _, _ = run(EFFICIENT, *given, True, 0.0, causal, like_real=[0, 1])
    close(out, expected)
    saved = out, lse, STATE, STATE, 0.0, [True, True, True, bias_grad], causal
    actual = run(f"{EFFICIENT}_backward", grad, *given, *saved, like_real=range(3 + bias_grad))
    close(actual, grads[: 3 + bias_grad])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("tokens_first", [True, False])
def test_cudnn(tokens_first, dtype, tolerance):
    qkv, bias = inputs(7, 2, 16, tokens_first, dtype), torch.randn(1, 1, 5, 7, dtype=dtype)
    visible = band(5, 7, from_end=False)
    expected, [grad], grads = differentiate(lambda *t: formula(*t, bias, visible), qkv)
    out, lse, *_ = run(CUDNN, *qkv, bias, True, 0.0, True, like_real=[0, 1])
    close(out, expected, tolerance)
    saved = out, lse, STATE, STATE, bias, None, None, 5, 7, 0.0, True
    close(run(f"{CUDNN}_backward", grad, *qkv, *saved, like_real=[0, 1, 2]), grads, tolerance)


def test_dropout_and_its_gradient_under_one_seed():
    qkv = inputs(key_heads=2)

    def dropped(*tensors):
        torch.manual_seed(1)
        return attention_kernels.plain_forward(attention_kernels.Attention(*tensors, dropout=0.5))[0]

    expected, [grad], grads = differentiate(dropped, qkv)
    torch.manual_seed(1)
    out, lse, *_ = run(FLASH, *qkv, 0.5, like_real=[0, 1])
    close(out, expected)
    torch.manual_seed(1)
    close(run(f"{FLASH}_backward", grad, *qkv, out, lse, None, None, 5, 7, 0.5, False, STATE, STATE), grads)


def test_dropout_is_random_and_keeps_the_mean():
    qkv = inputs()
    outs = run(FLASH, *(t.repeat(200, 1, 1, 1) for t in qkv), 0.2)[0].unflatten(0, (200, 2))
    assert outs.std(0).min() > 0
    close(outs.mean(0), formula(*qkv), 0.2)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_queries_that_see_no_key_stay_finite(dropout):
    qkv = inputs(keys=3)
    out, lse, *_ = run(FLASH, *qkv, dropout, True)
    grads = run(f"{FLASH}_backward", out + 1, *qkv, out, lse, None, None, 5, 3, dropout, True, STATE, STATE)
    assert not out[:, :, :2].any()
    assert all(tensor.isfinite().all() for tensor in (out, lse, *grads))


def swap(tensors):
    return [tensor.transpose(-3, -2) for tensor in tensors]


def test_flash_with_a_window():
    qkv, window = swap(inputs(key_heads=2)), {"window_size_left": 2, "window_size_right": 1}
    expected, [grad], grads = differentiate(lambda *t: swap([formula(*swap(t), 0, band(5, 7, 2, 1))]), qkv)
    extents = None, None, 5, 7, 0.0, False
    out, lse, *_ = run("_flash_attention_forward", *qkv, *extents, False, like_real=[0, 1], **window)
    close(out, expected)
    saved = out, lse, *extents, STATE, STATE
    close(run("_flash_attention_backward", grad, *qkv, *saved, like_real=[0, 1, 2], **window), grads)


def test_flash_with_alibi():
    qkv, slopes = inputs(), torch.rand(4)
    bias = -slopes[:, None, None] * (torch.arange(5)[:, None] + 2 - torch.arange(7)).abs()
    out = run(
        "_flash_attention_forward", *swap(qkv), None, None, 5, 7, 0.0, False, False, alibi_slopes=slopes
    )
    close(swap(out[:1]), formula(*qkv, bias))


@pytest.mark.parametrize("shared", [False, True])
def test_efficient_with_tokens_first(shared):
    qkv, bias = [t.contiguous() for t in swap(inputs(keys=5))], torch.randn(2, 4, 5, 5)
    visible = band(5, 5, before=2)
    expected, [grad], grads = differentiate(
        lambda *t: swap([formula(*swap(t[:3]), t[3], visible)]), [*qkv, bias]
    )
    settings = None, None, None, None, 0.0, 1, True
    out, lse, *_ = run("_efficient_attention_forward", *qkv, bias, *settings, window_size=3, like_real=[0, 1])
    close(out, expected)
    saved = bias, out, None, None, 5, 5, lse, 0.0, STATE, STATE, 1, True
    options = {"shared_storage_dqdkdv": shared}
    run("_efficient_attention_backward", grad, *qkv, *saved, like_real=range(4), **options)
    options["window_size"] = 3  # The meta function does not take it.
    close(run("_efficient_attention_backward", grad, *qkv, *saved, **options), grads)


QUERY_OFFSETS, KEY_OFFSETS = [0, 2, 7, 8], [0, 4, 10, 13]


def one_by_one(query, key, value, from_end):
    outs = []
    for (a, b), (c, d) in zip(pairwise(QUERY_OFFSETS), pairwise(KEY_OFFSETS), strict=True):
        outs += swap(
            [formula(*swap([query[a:b], key[c:d], value[c:d]]), 0, band(b - a, d - c, 99, 0, from_end))]
        )
    return torch.cat(outs)


def packed(kind, qkv, grad, offsets):
    extents = *(torch.tensor(values, dtype=torch.int32) for values in offsets), 5, 6
    if kind == "flash":
        out, lse, *_ = run("_flash_attention_forward", *qkv, *extents, 0.0, True, False, like_real=[0, 1])
        return out, *run("_flash_attention_backward", grad, *qkv, out, lse, *extents, 0.0, True, STATE, STATE)
    if kind == "cudnn":
        out, lse, *_ = run("_cudnn_attention_forward", *qkv, None, *extents, True, 0.0, True)
        saved = out, lse, STATE, STATE, None, *extents, 0.0, True
        return out, *run("_cudnn_attention_backward", grad, *qkv, *saved)
    qkv = [tensor[None] for tensor in qkv]
    out, lse, *_ = run("_efficient_attention_forward", *qkv, None, *extents, 0.0, 2, True, like_real=[0, 1])
    saved = None, out, *extents, lse, 0.0, STATE, STATE, 2, False
    return [t[0] for t in (out, *run("_efficient_attention_backward", grad[None], *qkv, *saved)[:3])]


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_packed_sequences(kind):
    qkv = torch.randn(8, 4, 8), torch.randn(13, 4, 8), torch.randn(13, 4, 8)
    expected, [grad], grads = differentiate(lambda *t: one_by_one(*t, kind != "cudnn"), qkv)
    close(packed(kind, qkv, grad, (QUERY_OFFSETS, KEY_OFFSETS)), expected + grads)
    made_up = packed(kind, qkv, grad, ([5, -3, 90, 2], [7, 7, 1, 40]))
    assert all(tensor.isfinite().all() for tensor in made_up)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="paged keys are newer")
def test_flash_with_paged_keys():
    query, key, value = torch.randn(3, 4, 8), torch.randn(4, 2, 4, 8), torch.randn(4, 2, 4, 8)
    out, paging = (
        torch.empty_like(query),
        {"block_table": torch.tensor([[3, 1]]), "seqused_k": torch.tensor([3])},
    )
    settings = torch.tensor([0, 3]), None, 3, 4, 0.0, False, False
    run("_flash_attention_forward_no_dropout_inplace", out, query, key, value, *settings, **paging)
    close(swap([out]), formula(*swap([query, *(torch.cat([t[3], t[1, :1]]) for t in (key, value))])))


class EfficientKernel(TorchDispatchMode):
    """Stands in for CUDA's kernel, and is as strict about its arguments."""

    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op._schema.name.removeprefix("aten::")
        if not name.startswith(EFFICIENT):
            return op(*args, **(kwargs or {}))
        self.calls += 1
        wide = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.dim() == 4]
        assert all(t.shape[1] == 4 and t.stride(3) == 1 and t.stride(2) % 8 == 0 for t in wide)
        function, positional, keywords = prepared(name, "cpu", args, kwargs or {})
        result = function(*positional, **keywords)
        return tuple(STATE if output is None else output for output in result)


def test_cuda_path_adapts_arguments_to_the_efficient_kernel():
    qkv, bias = [t[..., :6] for t in inputs(key_heads=2)], torch.randn(5, 7)
    expected, [grad], grads = differentiate(lambda *t: formula(*t, bias), qkv)
    call = attention_kernels.Attention(*qkv, bias)
    with EfficientKernel() as kernel:
        out, lse = attention_kernels.efficient_forward(call)
        actual = attention_kernels.efficient_backward(call, grad, out, lse)
    assert kernel.calls == 2
    close([out, *actual], expected + grads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cpu_flash_elsewhere(dtype, device="cpu"):
    name = f"{FLASH}_for_cpu"
    *qkv, mask = (t.to(device) for t in (*inputs(key_heads=2, dtype=dtype), torch.randn(5, 7, dtype=dtype)))
    expected, [grad], grads = differentiate(lambda *t: formula(*t, mask), qkv)
    out, lse = run(name, *qkv, attn_mask=mask, on="cuda", like_real=[0, 1])
    saved = out, lse, 0.0, False
    actual = run(f"{name}_backward", grad, *qkv, *saved, attn_mask=mask, on="cuda", like_real=[0, 1, 2])
    close([out, *actual], expected + grads, 1e-3)
