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
