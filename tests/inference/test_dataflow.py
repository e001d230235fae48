"""Which tensor each argument is taken for. None stands for an input of the step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import etreplay
from tests.inference.profiling import producers, profiled, replayed
from tests.replaying import assert_whole


def test_a_result_goes_to_the_next_op_that_takes_its_layout(tmp_path):
    x, weight = torch.randn(4, 8), torch.randn(8, 2)
    assert producers(lambda: (x.sin() @ weight).cos(), tmp_path) == [
        ("sin", [None]),
        ("mm", ["sin", None]),
        ("cos", ["mm"]),
    ]


def test_another_dtype_or_other_strides_are_another_tensor(tmp_path):
    x, half, turned = torch.randn(4, 4), torch.randn(4, 4).half(), torch.randn(4, 4).t()
    found = producers(lambda: (x.sin(), half.cos(), turned.exp()), tmp_path)
    assert [sources for _, sources in found] == [[None]] * 3


def test_a_residual_block_reads_its_input_three_times(tmp_path):
    x, first, second = torch.randn(2, 4, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    @torch.no_grad()
    def step():
        hidden = x.sin()
        normed = hidden * hidden.pow(2).mean(-1, keepdim=True).rsqrt()
        mixed = first(normed).view(2, 4, 2, 4) * second(normed).view(2, 4, 2, 4)
        return hidden + mixed.view(2, 4, 8).tanh()

    found = producers(step, tmp_path)
    assert ("mul", ["sin", "rsqrt"]) in found and found[-1] == ("add", ["sin", "tanh"])
    assert [sources[0] for name, sources in found if name == "linear"] == ["mul", "mul"]


def test_a_freed_tensor_is_not_taken_where_the_profile_shows_memory(tmp_path):
    x, y = torch.randn(64), torch.randn(64)

    def step():
        kept = x.sin()
        y.cos()
        return kept.exp()

    assert producers(step, tmp_path)[-1] == ("exp", ["cos"])
    assert producers(step, tmp_path, profile_memory=True)[-1] == ("exp", ["sin"])


def test_backward_takes_what_its_own_forward_op_saved(tmp_path):
    x = torch.randn(4, 4, requires_grad=True)
    found = dict(producers(lambda: x.tanh().sigmoid().sum().backward(), tmp_path))
    assert found["sigmoid_backward"] == ["ones_like", "sigmoid"]
    assert found["tanh_backward"] == ["sigmoid_backward", "tanh"]


@pytest.mark.parametrize("layers", [3, 20])  # A profile leaves out lists of more than 30 tensors.
@pytest.mark.parametrize("flags", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_each_weight_has_its_own_memory_and_optimizer_state(tmp_path, layers, flags):
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers))), torch.randn(2, 32)
    optimizer = torch.optim.AdamW(model.parameters(), **flags)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step()
    result = replayed(step, tmp_path)
    assert_whole(result)
    weight_bytes = sum(each.nbytes for each in model.parameters())
    assert result.memory.input_bytes == pytest.approx(3 * weight_bytes, rel=0.05)


def test_a_model_that_runs_again_takes_the_same_weights(tmp_path):
    model, tokens = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50)), torch.ones(2, dtype=torch.long)

    @torch.no_grad()
    def generate():
        for _ in range(5):
            model(tokens).argmax(-1)

    weight_bytes = sum(each.nbytes for each in model.parameters())
    assert replayed(generate, tmp_path).memory.input_bytes == pytest.approx(weight_bytes, rel=0.05)


def test_a_buffer_that_is_sliced_again_is_one_input(tmp_path):
    buffer = torch.randn(10_000)
    result = replayed(lambda: [buffer[start : start + 8].sin() for start in (0, 50, 9992)], tmp_path)
    assert result.memory.input_bytes == buffer.nbytes


def test_a_wrong_guess_never_makes_an_index_invalid(tmp_path):
    table, rows = torch.randn(3, 4), torch.tensor([0, 2, 1])

    def step():
        torch.arange(1000, 1003)  # It has the layout of `rows`, and is the latest.
        F.embedding(rows, table)

    assert_whole(replayed(step, tmp_path))


def test_indices_are_recovered_from_the_calls_inside_an_op(tmp_path):
    x, rows, mask = torch.randn(5, 6, 7), torch.tensor([0, 3]), torch.rand(6) > -1
    column, whole_mask, values = rows[:, None], x > 0, torch.ones(2, 6, 7)

    def step():
        found = x[rows], x[:, :, rows], x[rows, :, rows], x[:, mask], x[column, rows]
        x[whole_mask] = 1.0
        return found, x.index_put([rows], values)

    assert_whole(replayed(step, tmp_path))
    ops = etreplay.load(tmp_path / "profile.json").graph()._graph.ops
    shapes = [op.results[0].shape for op in ops if op.name == "aten::index"]
    assert shapes == [tuple(each.shape) for each in step()[0]]


def test_what_a_profile_leaves_out_is_named(tmp_path):
    x, many = torch.randn(4, 4), [torch.randn(2) for _ in range(40)]

    def step():
        F.gelu(x, approximate="tanh"), torch.einsum("ij,jk", x, x), torch.cat(many)

    result = replayed(step, tmp_path)
    assert "aten::bmm" in {op.name for op in result.ops}
    [skip] = result.coverage.skipped
    assert skip.name == "aten::cat" and "lacks its argument 'tensors'" in skip.reason
    assert "the default 'approximate' of aten::gelu" in result.warnings[0].message


def test_a_stopped_recomputation_runs_no_op_too_many(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(2, 8)
    path = profiled(
        lambda: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward(), tmp_path
    )
    products = [op.flops for op in etreplay.replay(path, dry_run=True).ops if op.flops]
    # Both layers forward, the first once more, and three products backward.
    assert sorted(products) == sorted([512, 256, 512, 256, 256, 512])


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_gradients_accumulate_into_those_of_the_first_pass(tmp_path, micro_batches):
    model, x = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64)), torch.randn(2, 64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        for _ in range(micro_batches):
            (loss := model(x).sum()).backward()
            loss.item()
        optimizer.step()
        optimizer.zero_grad()

    step()
    weight_bytes = sum(each.nbytes for each in model.parameters())
    assert replayed(step, tmp_path).memory.input_bytes == pytest.approx(3 * weight_bytes, rel=0.05)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_a_sparse_gradient_reaches_the_optimizer(tmp_path, kind):
    table, rows = nn.Embedding(20_000, 16, sparse=True), torch.arange(8)
    optimizer = kind(table.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        table(rows).sum().backward()
        optimizer.step()

    step()
    assert replayed(step, tmp_path).coverage.skipped == []
    ops = etreplay.load(tmp_path / "profile.json").graph()._graph.ops
    sparse = [value for op in ops for value in op.reads if not value.ref.storage]
    assert sparse and all(value.producer for value in sparse)
