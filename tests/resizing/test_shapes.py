"""A resized recording has the very calls of one that was made at that size."""

import itertools

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import etreplay
from benchmarks.resize import RESIZINGS, calls_of
from benchmarks.zoo import WORKLOADS
from tests.observe import observe
from tests.replaying import assert_whole, codes, with_recycled_address
from tests.resizing.programs import assert_exact, mlp, on_ones, resized

LEFT_TO_THE_BENCHMARK = {"roberta_qa/length", "gpt2/length", "llama/batch", "autocast_bf16/batch"}
ZOO = [
    pytest.param(name, each, id=id)
    for name, each in RESIZINGS
    if name in WORKLOADS and (id := f"{name}/{each.dimension}") not in LEFT_TO_THE_BENCHMARK
]


@pytest.mark.parametrize("name, resizing", ZOO)
def test_the_zoo(name, resizing, tmp_path):
    def program(size):
        return WORKLOADS[name].build(**{resizing.dimension: size})

    made, real = assert_exact(program, resizing.sizes, resizing.to, tmp_path)
    result = etreplay.replay(made, iters=1, warmup=0, verify=True)
    assert_whole(result)
    real_peak = etreplay.replay(real, dry_run=True).original.peak_bytes
    assert result.memory.peak_bytes == pytest.approx(real_peak, rel=0.03)
    assert real_peak * 0.99 <= made.estimated_peak_bytes <= real_peak * 1.1


def attention(x):
    return (x @ x.mT).softmax(-1).tril().flatten().cumsum(0)


def patches(x):
    pooled = functional.max_pool2d(functional.conv2d(x, torch.ones(2, 1, 3, 3), stride=2, padding=1), 3, 2)
    return pooled.view(1, 2, pooled.shape[2] * pooled.shape[3]).mean(-1)


def halves(x):
    return x[: len(x) // 2] * x[len(x) // 2 :], x.chunk(2), x.split([len(x) - 1, 1])


def with_class_token(x):
    longer = torch.cat([torch.ones(1, 3), x])
    return longer[1:] + longer[:-1], longer[len(x)], torch.eye(len(longer))


PROGRAMS = {
    "squares": (on_ones(attention, lambda n: (n, 4)), (4, 6, 8), 37),
    "squares from two": (on_ones(attention, lambda n: (n, 4)), (4, 6), 37),
    "rounding convolutions": (on_ones(patches, lambda n: (1, 1, n, n)), (16, 32), 101),
    "halves": (on_ones(halves, lambda n: (n, 3)), (4, 8, 12), 50),
    "one more": (on_ones(with_class_token, lambda n: (n, 3)), (4, 6, 8), 50),
    "pairs": (on_ones(lambda x: torch.pdist(x).exp(), lambda n: (n, 3)), (4, 6, 8), 21),
    "smaller": (mlp, (16, 32), 3),
    "between": (mlp, (2, 32), 7),
    "in any order": (mlp, (8, 2, 4), 33),
    "the size of a weight": (mlp, (16, 32), 128),
    "channels last": (
        on_ones(lambda x: x.contiguous(memory_format=torch.channels_last).relu(), lambda n: (2, 3, n, n)),
        (4, 6),
        9,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_arithmetic_on_the_size(name, tmp_path):
    made, _ = assert_exact(*PROGRAMS[name], tmp_path)
    assert_whole(etreplay.replay(made, iters=1, warmup=0, verify=True))


def test_a_means_divisor_follows_a_dimension_that_was_rounded(tmp_path):
    def program(pixels):
        x = torch.ones(1, 1, pixels, pixels, requires_grad=True)
        return lambda: functional.avg_pool2d(x, 4).mean().backward()

    made, _ = assert_exact(program, (8, 16), 43, tmp_path)
    assert [inputs[1] for name, inputs, _ in calls_of(made.path) if name == "aten::div"] == [100]


@pytest.mark.parametrize("start", [lambda step, batch: step * batch, lambda *_: torch.randint(100, ())])
def test_a_batch_from_anywhere_in_a_dataset(start, tmp_path):
    def program(batch):
        data, steps = torch.ones(300, 4), itertools.count()
        return lambda: data[(first := start(next(steps), batch)) : first + batch].sin()

    made = resized(program, (2, 4), 250, tmp_path)
    assert calls_of(made.path)[-1][2][0][1] == (250, 4)
    assert_whole(etreplay.replay(made, iters=1, verify=True))


def test_all_but_the_diagonal(tmp_path):
    program = on_ones(lambda x: x[~torch.eye(len(x), dtype=torch.bool)].view(len(x), -1), lambda n: (n, n))
    made = resized(program, (4, 6, 8), 50, tmp_path)
    assert calls_of(made.path)[-1][2][0][1] == (50, 49)


def test_a_probability_stays_one(tmp_path):
    program = on_ones(lambda x: torch.bernoulli(x, len(x) / 10), lambda n: (n,))
    assert_whole(etreplay.replay(resized(program, (2, 4), 64, tmp_path), iters=1, verify=True))


def test_traces_of_the_plain_observer(tmp_path):
    made, _ = assert_exact(mlp, (2, 4), 19, tmp_path, record=observe)
    assert "`etreplay record` saves them" in made.left_out[0]
    assert_whole(etreplay.replay(made, iters=1, verify=True))


def test_profiles_alone(tmp_path):
    def profiled(step, folder):
        observe(step, folder, kineto=True).unlink()
        return folder

    made = resized(mlp, (2, 4), 19, tmp_path, record=profiled)
    result = etreplay.replay(made, iters=1, verify=True)
    assert_whole(result)
    assert "(19, 128)" in str(calls_of(made.path)) and result.trace.inferred_dataflow


def test_checkpointing_that_stops_early(tmp_path):
    def program(batch):
        x, layer = torch.ones(batch, 8), torch.nn.Linear(8, 8)
        return lambda: checkpoint(lambda x: layer(layer(x).sin()), x, use_reentrant=False).sum().backward()

    assert_exact(program, (2, 4), 19, tmp_path)


def test_batches_from_a_loaders_worker(tmp_path):
    def program(batch):
        batches = iter(DataLoader(TensorDataset(torch.ones(400, 8)), batch, num_workers=1))
        return lambda: next(batches)[0].sin()

    assert_exact(program, (2, 4), 19, tmp_path)


@pytest.mark.parametrize("name", ["embedding_bags", "expert_routing"])
def test_shapes_from_data_are_scaled_and_called_estimates(name, tmp_path):
    made = resized(lambda batch: WORKLOADS[name].build(batch=batch), (32, 64), 512, tmp_path)
    result = etreplay.replay(made, iters=1, warmup=0, verify=True)
    assert_whole(result)
    assert "estimated_shapes" in codes(result) & codes(made)
    real = etreplay.replay(observe(WORKLOADS[name].build(batch=512), tmp_path), dry_run=True)
    flops = [sum(op.flops or 0 for op in each.ops if op.name == "aten::mm") for each in (result, real)]
    assert flops[0] == pytest.approx(flops[1], rel=0.02) and flops[0]


@pytest.mark.parametrize("unlucky_size", [2, 4])
def test_a_composite_that_a_recycled_address_opens_in_one_recording(unlucky_size, tmp_path):
    program = on_ones(lambda x: torch.where(x > 0, 1, 0) * 3, lambda size: (size, 8))

    def record(step, folder):
        """No op makes the tensor that holds the 3, so at the address of the 0 it looks like that one."""
        trace = observe(step, folder)
        is_unlucky = folder.name == str(unlucky_size)
        return (
            with_recycled_address(trace, "aten::scalar_tensor", "aten::mul", "inputs")
            if is_unlucky
            else trace
        )

    result = etreplay.replay(resized(program, (2, 4), 50, tmp_path, record), iters=1, verify=True)
    assert_whole(result)
    assert ["bool[50, 8]" in op.shapes for op in result.ops if op.name == "aten::where"] == [True]


def test_what_the_traced_step_frees_for_good_is_not_in_the_peak(tmp_path):
    def program(size):
        train, leftover, steps = mlp(size), [torch.ones(1 << 20)], itertools.count(1)

        def step():
            train()
            if next(steps) == 7:  # The one that `recorded` traces.
                leftover.clear()

        return step

    made = resized(program, (2, 4), 16, tmp_path)
    recorded_peak = etreplay.replay(tmp_path / "4", dry_run=True).original.peak_bytes
    assert made.estimated_peak_bytes < 1 << 20 and recorded_peak > 4 << 20
