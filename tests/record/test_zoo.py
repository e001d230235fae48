import gzip
import re
from pathlib import Path

import pytest
import torch

from benchmarks.zoo import WORKLOADS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_seeded_and_moves_on_with_each_step(name):
    def results():
        step = WORKLOADS[name].build()
        return torch.stack([step() for _ in range(8)])

    first = results()
    assert first.isfinite().all()
    assert not torch.equal(first[0], first[-1])
    assert torch.equal(first, results())


def test_bundled_recordings_name_no_host_or_path():
    paths = [*ROOT.glob("traces/*/*.json*"), *ROOT.glob("tests/recordings/deepspeed_*/*")]
    assert paths
    for path in paths:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not re.search(rb'"/\w+/|"host_name": "[^"]', content), path
