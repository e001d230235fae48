"""A call of each family of equivalents, with a plain reference that shares no code with it.

Each gives the op's name, its arguments, and a function from the results to actual and expected tensors.
"""

import math

import torch

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def normalised(x, weight):
    return x.float() / (x.float().square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


@case
def rms_norm():
    out, x, weight = randn(6, 32), randn(6, 32), randn(32)
    return "_C::rms_norm", [out, x, weight, 1e-6], lambda _: [(out, normalised(x, weight))]


@case
def rms_norm_of_a_sum():
    out, x, other, total, weight = *(randn(6, 32) for _ in range(4)), randn(32)
    expected = [(total, x + other), (out, normalised(x + other, weight))]
    return "aiter::add_rmsnorm", [out, x, other, total, weight, 1e-6], lambda _: expected


@case
def rms_norm_in_place():
    x, residual, weight = randn(6, 32), randn(6, 32), randn(32)
    expected = [(residual, x + residual), (x, normalised(x + residual, weight))]
    return "_C::fused_add_rms_norm", [x, residual, weight, 1e-6], lambda _: expected


def rotated(by_halves):
    positions, packed, cache = torch.tensor([3, 0, 7]), randn(3, 48), randn(8, 4)
    query, key, expected = packed[:, :32], packed[:, 32:], packed.float().view(3, 6, 8).clone()
    for token, position in enumerate(positions):
        for pair in range(2):
            at = [pair, pair + 2] if by_halves else [2 * pair, 2 * pair + 1]
            turn = torch.complex(cache[position, pair].float(), cache[position, pair + 2].float())
            turned = torch.view_as_complex(expected[token, :, at].contiguous()) * turn
            expected[token, :, at] = torch.view_as_real(turned)
    arguments = [positions, query, key, 8, cache, by_halves]
    return "_C::rotary_embedding", arguments, lambda _: [(packed, expected.view(3, 48))]


CASES["rotary_by_halves"], CASES["rotary_by_neighbours"] = lambda: rotated(True), lambda: rotated(False)


def gated(name, activation):
    out, x = randn(5, 8), randn(5, 16)
    return f"_C::{name}_and_mul", [out, x], lambda _: [(out, activation(x[:, :8].float()) * x[:, 8:])]


CASES["silu"] = lambda: gated("silu", lambda x: x / (1 + (-x).exp()))
CASES["gelu"] = lambda: gated("gelu", lambda x: x * (1 + (x / 2**0.5).erf()) / 2)
CASES["gelu_tanh"] = lambda: gated(
    "gelu_tanh", lambda x: x * (1 + (0.79788 * (x + 0.044715 * x**3)).tanh()) / 2
)


@case
def cache_in_blocks():
    key, value, keys, values, slots = (
        randn(3, 2, 8),
        randn(3, 2, 8),
        randn(4, 5, 2, 8),
        randn(4, 5, 2, 8),
        [19, 0, 7],
    )
    expected = keys.clone(), values.clone()
    for cache, new in zip(expected, (key, value), strict=True):
        cache.view(20, 2, 8)[slots] = new
    arguments = [key, value, keys, values, torch.tensor(slots), "auto"]
    return (
        "_C_cache_ops::reshape_and_cache_flash",
        arguments,
        lambda _: zip((keys, values), expected, strict=True),
    )


def attended(query, key, value, before=-1):
    """Causal, on one sequence of (tokens, heads, width), with the last query at the last key."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1).float() for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) / math.sqrt(query.shape[2])
    distance = torch.arange(len(query))[:, None] + len(key) - len(query) - torch.arange(len(key))
    hidden = (distance < 0) | ((distance > before) & (before >= 0))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -math.inf).softmax(-1), value)


@case
def attention_on_a_batch():
    query, key, value = randn(2, 8, 4, 16), randn(2, 8, 2, 16), randn(2, 8, 2, 16)
    expected = torch.stack([attended(*each) for each in zip(query, key, value, strict=True)])
    arguments = [query, key, value, 0.0, 0.25, True, -1, -1, 0.0, None, False]
    return "flash_attn::_flash_attn_forward", arguments, lambda results: [(results[0], expected)]


def packed():
    tensors, offsets = [randn(12, 2, 16).requires_grad_() for _ in range(3)], torch.tensor([0, 5, 12]).int()
    parts = zip(*(each.split([5, 7]) for each in tensors), strict=True)
    return tensors, offsets, torch.cat([attended(*each, before=3) for each in parts])


def version_3(tensors, offsets):
    given = [each.detach() for each in tensors]
    return [
        *given,
        *[None] * 4,
        offsets,
        offsets,
        *[None] * 3,
        7,
        7,
        *[None] * 9,
        None,
        True,
        3,
        0,
        0,
        0.0,
        True,
    ]


@case
def attention_on_packed_sequences():
    tensors, offsets, expected = packed()
    return "flash_attn_3::fwd", version_3(tensors, offsets), lambda results: [(results[0], expected)]


@case
def attention_backward():
    from etreplay.operators.equivalents.table import EQUIVALENTS

    (tensors, offsets, expected), grad = packed(), randn(12, 2, 16)
    out, lse, *_ = EQUIVALENTS["flash_attn_3::fwd"].substitute.function(*version_3(tensors, offsets))
    gradients = torch.autograd.grad(expected, tensors, grad.float())
    given = [grad, *(each.detach() for each in tensors), out, lse, None, None, None, offsets, offsets]
    arguments = [*given, None, None, 7, 7, None, True, 3, 0, 0.0]
    return "flash_attn_3::bwd", arguments, lambda results: zip(results, gradients, strict=True)


@case
def attention_on_pages():
    query, keys, values, pages = (
        randn(8, 2, 16),
        randn(9, 2, 2, 16),
        randn(9, 2, 2, 16),
        [[8, 1, 3], [0, 5, 2]],
    )
    own = [[cache[each].flatten(0, 1)[:5] for cache in (keys, values)] for each in pages]
    expected = torch.cat([attended(each, *cached) for each, cached in zip(query.chunk(2), own, strict=True)])
    offsets = [torch.tensor([0, count, 2 * count]).int() for count in (4, 5)]
    arguments = [query, keys, values, *offsets, 4, 5, 0.0, 0.25, True, -1, -1, 0.0, None, False]
    arguments += [torch.tensor(pages).int(), None, None]
    return "flash_attn::_flash_attn_varlen_forward", arguments, lambda results: [(results[0], expected)]


def scaled(dtype, rows):
    left, right = ((randn(*shape) * 3).to(dtype) for shape in ((32, 16), (48, 16)))
    scales, bias, out = [torch.rand(rows, 1), torch.rand(1, 1)], randn(48), randn(32, 48)
    expected = left.float() @ right.float().t() * scales[0] * scales[1] + bias
    return "_C::cutlass_scaled_mm", [out, left, right.t(), *scales, bias], lambda _: [(out, expected)]


CASES["fp8_product"] = lambda: scaled(torch.float8_e4m3fn, 1)
CASES["fp8_product_by_rows"] = lambda: scaled(torch.float8_e4m3fn, 32)
CASES["int8_product"] = lambda: scaled(torch.int8, 32)


@case
def quantise():
    out, x = randn(4, 8, dtype=torch.float8_e4m3fn), randn(4, 8)
    expected = (x / 0.002).clamp(-448, 448).to(out.dtype)
    return "_C::static_scaled_fp8_quant", [out, x, torch.tensor([0.002])], lambda _: [(out, expected)]


@case
def quantise_each_token():
    out, x, scale = randn(4, 8, dtype=torch.float8_e4m3fn), randn(4, 8), torch.zeros(4, 1)
    steps = x.float().abs().amax(1, keepdim=True) / 448
    expected = [(scale, steps), (out, (x / steps).to(out.dtype))]
    return "_C::dynamic_per_token_scaled_fp8_quant", [out, x, scale, None], lambda _: expected


def through_experts(x, gate_up, down, shares, experts):
    expected = torch.zeros(x.shape)
    for token, own in enumerate(experts):
        for share, expert in zip(shares[token], own, strict=True):
            gate, up = (gate_up[expert].float() @ x[token].float()).chunk(2)
            expected[token] += share * (down[expert].float() @ (gate * gate.sigmoid() * up))
    return expected


def experts(name):
    x, gate_up, down, logits = randn(8, 16), randn(4, 32, 16) / 4, randn(4, 16, 16) / 4, randn(8, 4)
    scores, chosen = logits.topk(2)
    given = [x, gate_up, down, scores.float().softmax(-1), chosen]
    expected, arguments = through_experts(*given), [x, logits, gate_up, down, 2] if "moe" in name else given
    return name, arguments, lambda result: [(x if result is None else result, expected)]


CASES["experts"] = lambda: experts("vllm::outplace_fused_experts")
CASES["experts_in_place"] = lambda: experts("vllm::inplace_fused_experts")
CASES["routed_experts"] = lambda: experts("vllm::moe_forward")

# Two tables of width 4, with three bags each.
INDICES, OFFSETS = [1, 4, 0, 2, 2, 3, 1], [0, 2, 3, 3, 4, 6, 7]
BAGS = [(bag % 3, 4 * (bag // 3), INDICES[OFFSETS[bag] : OFFSETS[bag + 1]]) for bag in range(6)]


@case
def embedding_bags():
    weights, expected = torch.randn(20), torch.zeros(3, 8)
    for sample, column, rows in BAGS:
        expected[sample, column : column + 4] = weights.view(5, 4)[rows].sum(0)
    arguments = [None, weights, None, None, None, torch.zeros(2).long(), None, 8, 4, None, 0]
    arguments += [torch.tensor(INDICES), torch.tensor(OFFSETS), 0, None, None]
    return (
        "fbgemm::split_embedding_codegen_lookup_sgd_function",
        arguments,
        lambda result: [(result, expected)],
    )


@case
def embedding_bags_backward():
    grad, weights, expected = torch.randn(3, 8) * 1e4, torch.zeros(20), torch.zeros(5, 4)
    for sample, column, rows in BAGS:
        for row in rows:
            expected[row] -= 1e-4 * grad[sample, column : column + 4]
    arguments = [grad, weights, torch.zeros(2).long(), torch.tensor(INDICES), torch.tensor(OFFSETS), None]
    return "fbgemm::split_embedding_backward", arguments, lambda _: [(weights, expected.flatten())]


@case
def offsets():
    arguments, expected = [torch.tensor([2, 0, 3])], torch.tensor([0, 2, 2, 5])
    return "fbgemm::asynchronous_complete_cumsum", arguments, lambda result: [(result, expected)]


@case
def permuted_tables():
    x = torch.randn(2, 6)
    arguments = [x, None, torch.tensor([2, 0, 1]), None, None]
    return "fbgemm::permute_pooled_embs", arguments, lambda result: [(result, x[:, [4, 5, 0, 1, 2, 3]])]


@case
def adam():
    grad, mean, squares, weight = torch.randn(9), torch.randn(9) * 1e4, torch.rand(9) + 1, torch.zeros(9)
    moments = 0.9 * mean + 0.1 * grad, 0.999 * squares + 0.001 * grad**2
    stepped = -1e-4 * (moments[0] / 0.1) / (moments[1] / 0.001).sqrt()
    expected = [(mean, moments[0]), (squares, moments[1]), (weight, stepped)]
    return "apex::multi_tensor_adam", [grad, weight, mean, squares], lambda _: expected
