"""Kinds of operators and arguments, each recorded by the real observer."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import etreplay
from tests.observe import observe
from tests.replaying import assert_whole, edited, names, rename, replay, schema_of


def items(result):
    return [row.replayed for row in result.verification.scalars]


def test_math_attention_does_not_become_flash_attention(tmp_path):
    q = torch.randn(2, 2, 8, 8)

    def step():
        with sdpa_kernel(SDPBackend.MATH):
            F.scaled_dot_product_attention(q, q, q)

    result = replay(step, tmp_path)
    assert_whole(result)
    assert names(result).count("bmm") == 2
    assert not any("attention" in name for name in names(result))


def test_masks_and_indices_saved_for_backward_come_from_the_forward_op(tmp_path):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    path = observe(lambda: F.max_pool2d(F.dropout(x), 2).sum().backward(), tmp_path)
    result = etreplay.replay(path, iters=1, verify=True)
    assert_whole(result)
    assert result.inputs.made_up == 1
    assert "max_pool2d_with_indices" in names(result)


def test_the_copy_that_autograd_saves_before_an_in_place_op_is_made(tmp_path):
    x, y = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)
    result = replay(lambda: x.exp().clone().mul_(y).sum().backward(), tmp_path)
    assert_whole(result)
    assert names(result).count("clone") == 2
    assert result.inputs.made_up == 2


def test_autocast_computes_in_the_recorded_precision(tmp_path):
    layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            layer(layer(x)).float().sum().backward()

    result = replay(step, tmp_path)
    assert_whole(result)
    products = [op for op in result.ops if op.name in ("aten::linear", "aten::addmm", "aten::mm")]
    assert products
    assert all("float32" not in op.shapes for op in products)


@pytest.mark.parametrize(
    "kind", ["Adam", "AdamW", "SGD", "Adagrad", "RMSprop", "Adadelta", "NAdam", "Adamax"]
)
@pytest.mark.parametrize("form", ["foreach", "fused", "loop"])
def test_optimizers_run_and_stay_finite(tmp_path, kind, form):
    if form == "fused" and kind not in ("Adam", "AdamW", "SGD", "Adagrad"):
        pytest.skip("torch has no fused form of it")
    parameters = [torch.randn(30, 4, requires_grad=True) for _ in range(2)]
    optimizer = getattr(torch.optim, kind)(
        parameters, lr=1e-7, **{"foreach": False} if form == "loop" else {form: True}
    )
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    result = replay(optimizer.step, tmp_path)
    assert_whole(result)
    assert {op.phase for op in result.ops} == {"optimizer"}
    forms = {each for each in ("foreach", "fused") for name in names(result) if name.startswith(f"_{each}_")}
    assert "fused" in forms if form == "fused" else forms == {form} - {"loop"}


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex32",
        "complex64",
        "complex128",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_every_dtype(tmp_path, dtype):
    x = torch.ones(4, 6).to(getattr(torch, dtype))
    result = replay(lambda: x.t().contiguous().to(torch.complex64).to(x.dtype), tmp_path)
    assert_whole(result)
    assert result.ops[0].shapes == f"{dtype}[4, 6]"


def test_results_that_are_not_tensors(tmp_path):
    x = torch.randn(2, 4, 4, 4)

    def step():
        torch.equal(x, x)
        torch.result_type(x, 1.0)
        bool(x.sum())
        torch._batch_norm_impl_index(x, None, None, None, None, True, 0.1, 1e-5, False)
        torch.histogramdd(x.view(-1, 2), bins=[2, 2])
        torch._foreach_zero_([x.clone()])
        torch.sort(x, 1, out=(torch.empty(0), torch.empty(0, dtype=torch.long)))

    result = replay(step, tmp_path)
    assert_whole(result)
    assert {"equal", "_batch_norm_impl_index", "_foreach_zero_", "sort"} <= set(names(result))


def test_channels_last_and_overlapping_views_keep_their_strides(tmp_path):
    x = torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    weight, flat = torch.randn(4, 4, 3, 3), torch.randn(1 << 16)
    views = [flat[start:][::2] for start in range(100)]
    result = replay(
        lambda: (F.conv2d(x, weight).permute(0, 2, 3, 1).view(-1), [v.sum() for v in views]), tmp_path
    )
    assert_whole(result)
    assert result.memory.input_bytes < 1.01 * (flat.nbytes + x.nbytes + weight.nbytes)


def test_a_trace_without_strides_gets_them_from_its_view_ops(tmp_path):
    def step():
        x = torch.arange(16.0).view(4, 4)
        x.t()[0].sum().item()
        x.t_()[1].sum().item()

    def drop_strides(node):
        del node["inputs"]["strides"], node["outputs"]["strides"]

    result = etreplay.replay(edited(observe(step, tmp_path), drop_strides), iters=1, verify=True)
    assert_whole(result)
    assert items(result) == [24, 28]


def test_a_schema_that_has_gained_an_argument(tmp_path):
    def older_gelu(node):
        if node["name"] == "aten::gelu":
            schema_of(node)["value"] = "aten::gelu(Tensor self) -> Tensor"
            node["inputs"] = {key: values[:1] for key, values in node["inputs"].items()}

    path = edited(observe(lambda: F.gelu(torch.ones(1)).item(), tmp_path), older_gelu)
    result = etreplay.replay(path, iters=1, verify=True)
    assert_whole(result)
    assert items(result) == [pytest.approx(0.841345, abs=1e-6)]


def test_a_binding_with_other_defaults_than_the_schema_is_not_used(tmp_path):
    result = replay(lambda: F.mse_loss(torch.ones(4), torch.zeros(4)).item(), tmp_path)
    assert_whole(result)
    assert items(result) == [1.0]


def test_lost_numbers_promote_as_numbers_and_never_divide_by_zero(tmp_path):
    counts, halves = torch.arange(6), torch.ones(6, dtype=torch.float16)

    def step():
        (counts * 2.5, halves[0] * 2.5, counts // 3, counts % 4, 1 - halves, counts * 1j, counts & True)
        torch.zeros(3, dtype=torch.long).sum().item()  # Frees a zero at the address that the 7 will get.
        (counts // 7).sum().item()
        (halves / 1e-9).sum().item()

    result = replay(step, tmp_path)
    assert_whole(result)
    assert result.inputs.lost_numbers >= 6
    assert all(map(math.isfinite, items(result)))


def test_an_epsilon_that_was_rounded_to_zero_still_protects(tmp_path):
    result = replay(lambda: F.layer_norm(torch.ones(2, 4), (4,), eps=1e-12).sum().item(), tmp_path)
    assert items(result) == [0.0]


def test_a_tensor_made_from_python_data_is_not_left_uninitialised(tmp_path):
    table = torch.randn(3, 2)
    result = replay(lambda: table[torch.tensor([0, 2, 1] * 50)].sum().item(), tmp_path)
    assert_whole(result)
    assert result.inputs.made_up == 2


def test_verify_catches_another_op_in_place_of_the_recorded_one(tmp_path):
    path = observe(lambda: torch.arange(4.0).exp().sum().item(), tmp_path)

    def other_schema(node):
        schema_of(node)["value"] = schema_of(node)["value"].replace("aten::exp(", "aten::cos(")

    result = etreplay.replay(edited(path, other_schema), iters=1, verify=True)
    assert {mismatch.what for mismatch in result.verification.mismatches} == {"scalar", "leaf_ops"}


def test_verify_catches_another_shape_and_the_rest_still_runs(tmp_path):
    x = torch.randn(4, 6)

    def other_dim(node):
        if node["name"] == "aten::amax":
            node["inputs"]["values"][1] = [0]

    result = etreplay.replay(
        edited(observe(lambda: x.amax(1) @ x, tmp_path), other_dim), iters=1, verify=True
    )
    assert [(m.name, m.what) for m in result.verification.mismatches] == [("aten::amax", "shape")]
    assert result.coverage.skipped == []


def test_an_unknown_op_costs_that_op_alone(tmp_path):
    x, only_its_own = torch.randn(4, 4), torch.randn(1000, 4)
    path = observe(lambda: torch.mm(only_its_own, x)[:4].relu().sum(), tmp_path)
    result = etreplay.replay(edited(path, rename("aten::mm", "mylib::mm")), iters=1, verify=True)
    [skip] = result.coverage.skipped
    assert skip.name == "mylib::mm"
    assert "--import" in skip.reason
    assert result.coverage.replayed == result.coverage.ops - 1 == 3
    assert result.inputs.made_up == 1


def test_an_op_that_fails_here_costs_that_op_alone(tmp_path):
    x = torch.randn(4, 6)

    def bad_dim(node):
        if node["name"] == "aten::argmax":
            node["inputs"]["values"][1] = 5

    path = edited(observe(lambda: x.t()[x.argmax(1)].sum(), tmp_path), bad_dim)
    result = etreplay.replay(path, iters=1)
    assert [skip.name for skip in result.coverage.skipped] == ["aten::argmax"]
    assert "out of range" in result.coverage.skipped[0].reason


def visible(x):
    return x.sin().cos()


def hidden(x):
    out = torch.zeros_like(x)
    out.numpy()[:] = 1
    return out


# Newer torches call a `custom_op` without the dispatcher, and the observer then records no node for it.
for function in (visible, hidden):
    torch.library.define(f"etreplay_tests::{function.__name__}", "(Tensor x) -> Tensor")
    torch.library.impl(f"etreplay_tests::{function.__name__}", "cpu", function)


@pytest.mark.parametrize(("op", "ran", "skipped"), [(visible, ["sin", "cos"], 0), (hidden, ["gone::op"], 1)])
def test_an_unknown_op_runs_as_its_children_only_if_they_compute_it(tmp_path, op, ran, skipped):
    x = torch.randn(4)
    path = observe(lambda: getattr(torch.ops.etreplay_tests, op.__name__)(x), tmp_path)
    assert etreplay.replay(path, iters=1).coverage.replayed == 1
    name = f"etreplay_tests::{'hidden' if skipped else 'visible'}"
    result = etreplay.replay(edited(path, rename(name, "gone::op")), iters=1)
    assert (names(result), len(result.coverage.skipped)) == (ran, skipped)


def test_ops_that_a_parallel_loop_ran_on_other_threads_run_once(tmp_path):
    table, indices = torch.randn(50, 8, requires_grad=True), torch.randint(50, (4000,))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        path = observe(lambda: F.embedding(indices, table).sum().backward(), tmp_path)
    finally:
        torch.set_num_threads(before)
    assert "add_" not in names(etreplay.replay(path, iters=1))


def test_an_op_without_a_schema_is_skipped_rather_than_lost(tmp_path):
    def drop_schema(node):
        if node["name"] == "aten::sin":
            schema_of(node)["value"] = ""

    result = etreplay.replay(
        edited(observe(lambda: torch.ones(4).sin().cos(), tmp_path), drop_schema), iters=1
    )
    assert [skip.name for skip in result.coverage.skipped] == ["aten::sin"]
    assert names(result) == ["ones", "sin", "cos"]
