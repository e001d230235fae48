import pytest
import torch

import etreplay
from tests.observe import observe
from tests.replaying import edited, replay


def test_each_tensor_is_freed_after_its_last_use(tmp_path):
    start = torch.randn(1 << 18)

    def chain():
        x = start
        for _ in range(200):
            x = x.sin()

    memory = replay(chain, tmp_path).memory
    assert memory.estimated_peak_bytes == 3 * start.nbytes
    assert memory.peak_bytes == pytest.approx(3 * start.nbytes, rel=0.01)


@pytest.mark.parametrize(("in_backward", "copies"), [(False, 5 * 4), (True, 3 * 4 + 2)])
def test_gradients_live_until_the_optimizers_step_is_over(in_backward, copies, tmp_path):
    """Each weight has two moments, and within a step a gradient and a square root."""
    weights = [torch.ones(1 << 18, requires_grad=True) for _ in range(4)]
    optimizers = [
        torch.optim.Adam(own, foreach=True) for own in ([[w] for w in weights] if in_backward else [weights])
    ]

    def update(optimizer):
        optimizer.step()
        optimizer.zero_grad()

    for weight, optimizer in zip(weights, optimizers * in_backward, strict=False):
        weight.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: update(optimizer))

    def step():
        sum(each.sum() for each in weights).backward()
        if not in_backward:
            update(*optimizers)

    step()
    peak_bytes = etreplay.replay(observe(step, tmp_path), step="all", iters=1).memory.peak_bytes
    assert peak_bytes == pytest.approx(copies * weights[0].nbytes, rel=0.01)


def test_a_replay_that_cannot_fit_is_refused_with_what_it_needs(tmp_path):
    def enlarge(node):
        for side in (node["inputs"], node["outputs"]):
            for position, shape in enumerate(side["shapes"]):
                if shape == [7]:
                    side["shapes"][position], side["values"][position][3] = [1 << 37], 1 << 37

    x = torch.randn(7)
    path = edited(observe(x.sin, tmp_path), enlarge)
    with pytest.raises(etreplay.InputError, match=r"needs about 1,024\.0 GiB"):
        etreplay.replay(path)
    assert etreplay.replay(path, dry_run=True).coverage.replayed == 1


def test_a_replay_leaves_torch_as_it_found_it(tmp_path):
    path = observe(lambda: torch.randn(4), tmp_path)
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    result = etreplay.replay(path, threads=threads + 1, iters=1)
    assert result.environment["threads"] == threads + 1
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.is_grad_enabled()
