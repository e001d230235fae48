"""A gate never lets the batch decide."""

import random

import pytest
import torch

import etreplay
from etreplay.analysis.diff.batches import Steps, masked, weigh

pytestmark = pytest.mark.usefixtures("one_thread")


def steps(lengths, are_sample=True):
    return Steps(
        [
            [("embedding", f"int64[8, {n}]"), ("mm", f"[{8 * n}, 64]"), ("mm", f"[{8 * n}, 64]")]
            for n in lengths
        ],
        are_sample,
    )


def test_a_quadratic_is_compared_exactly_at_equal_sizes():
    sides = [10, 50, 30, 90, 70], [40, 200, 60, 80, 120]
    batches = weigh(*map(steps, sides))
    values = [[3 * n**2 + 5 * n + 7 for n in own] for own in sides]
    assert batches.sizes == (50, 100, 65) and batches.margin(*values, 0.99) == 0
    assert batches.base.mean(values[0]) == batches.new.mean(values[1])


def test_the_same_batches_in_another_order_need_no_allowance():
    assert weigh(steps([10, 50, 30]), steps([30, 10, 50])).are_exact


def test_without_a_size_in_common_the_spread_counts():
    batches = weigh(steps([10, 20, 30]), steps([40, 50, 60]))
    assert batches.sizes is None
    assert batches.margin([10, 20, 30], [40, 50, 60], 0.95) == pytest.approx(
        4.303 * 10 * (2 / 3) ** 0.5, rel=1e-3
    )


def test_one_step_of_many_rules_out_nothing():
    assert weigh(steps([10]), steps([40])).margin([10], [40], 0.95) == float("inf")


def test_varying_sizes_are_starred():
    assert masked(["int64[8, 10], float32[4]", "int64[8, 12], float32[4]"]) == "int64[8, *], float32[4]"


def recorded(folder, seed, width=32, **plan):
    model = torch.nn.Sequential(torch.nn.Linear(32, width), torch.nn.Linear(width, 32))
    optimizer, draw = torch.optim.SGD(model.parameters(), lr=0.0), random.Random(seed)
    with etreplay.record(folder, **plan) as recorder:
        while not recorder.done:
            x = model(torch.ones(4, draw.randint(8, 200), 32))
            (x @ x.transpose(1, 2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step()
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("base"), 0)


def test_other_batches_are_the_same_work_even_with_no_threshold(base, tmp_path):
    found = etreplay.compare(base, recorded(tmp_path, 1), by="work", threshold=0)
    assert (found.verdict, found.same_work, found.work["flops"].change) == ("unchanged", True, 0)
    assert "compared at" in found.batches


def test_a_wider_layer_shows_through_other_batches(base, tmp_path):
    found = etreplay.compare(base, wider := recorded(tmp_path, 2, width=64), by="work")
    assert found.verdict == "regression" and "[*, 32]" in found.ops[0].shapes
    by_time = etreplay.compare(base, wider)
    assert "compared at" in by_time.batches and by_time.memory_change is None
    assert {row.name for row in by_time.modules if row.status == "changed"} == {"0", "1"}


def test_single_steps_of_other_sizes_are_inconclusive(tmp_path):
    sides = [recorded(tmp_path / str(seed), seed, steps=1) for seed in (0, 1)]
    for pair in (sides, sides[::-1]):
        assert {etreplay.compare(*pair, by=by).verdict for by in ("work", "time")} == {"inconclusive"}
