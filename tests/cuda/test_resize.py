"""Resized recordings of CUDA steps, and the model of the allocator that --fit uses."""

import gc
import random

import pytest
import torch

import etreplay
from etreplay.transforms.resize.cuda_allocator import CachingAllocator
from tests.cuda.steps import replayed
from tests.replaying import codes
from tests.resizing.programs import assert_exact, mlp, recordings

pytestmark = pytest.mark.gpu


@pytest.fixture
def held_bytes():
    """What earlier tests keep reserved, after all else has been given back."""
    gc.collect()
    torch.cuda.empty_cache()
    yield torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_it_replays_eagerly_and_as_a_graph(tmp_path):
    made, real = assert_exact(lambda batch: mlp(batch, device="cuda"), (2, 4), 4096, tmp_path)
    result, expected = replayed(made), replayed(real)
    assert result.memory.peak_bytes == pytest.approx(expected.memory.peak_bytes, rel=0.03)
    assert result.whole_step and "nothing_captured" not in codes(replayed(made, mode="cuda-graph"))


def test_the_model_reserves_what_torch_does(held_bytes):
    choice, model, live = random.Random(0), CachingAllocator(1 << 40), []
    with torch.cuda.stream(torch.cuda.Stream()):  # No block is cached for a new stream.
        for _ in range(400):
            if live and choice.random() < 0.45:
                model.free(live.pop(choice.randrange(len(live)))[0])
            else:
                nbytes = int(2 ** choice.uniform(0, 26))
                live.append((model.allocate(nbytes), torch.empty(nbytes, dtype=torch.uint8, device="cuda")))
    assert model.needed_bytes == pytest.approx(torch.cuda.memory_reserved() - held_bytes, rel=0.02)


def wide_head(batch):
    """In the second step, its small tensors are cut from the segments that its logits need."""
    layers = torch.nn.Linear(64, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 16384)
    model = torch.nn.Sequential(*layers).cuda()
    inputs, labels = torch.ones(batch, 64, device="cuda"), torch.zeros(batch, dtype=torch.long, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def runs(batch):
    gc.collect()
    torch.cuda.empty_cache()
    try:
        step = wide_head(batch)
        for _ in range(3):
            step()
    except torch.OutOfMemoryError:
        return False
    return True


def test_the_real_step_runs_just_below_the_size_that_fits_and_not_above(tmp_path, held_bytes):
    limit_bytes = 8 << 30
    sources = recordings(wide_head, (2, 4), tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = etreplay.resize(sources, sizes=(2, 4), fit=limit_bytes)
    assert torch.cuda.max_memory_allocated() - before < 1 << 20
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    assert runs(int(found.size * 0.9)) and not runs(int(found.size * 1.1))
    assert found.estimated_peak_bytes < 0.9 * limit_bytes and "fragmentation" in codes(found)
