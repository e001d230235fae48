"""Record a CUDA step, replay it, and look at what the replay put on the GPU."""

import json

import etreplay
from benchmarks.gpu_check.profiles import last_step
from tests.replaying import assert_whole


def replayed(trace, **options):
    """The result, which is whole and has no mismatch."""
    result = etreplay.replay(trace, **{"iters": 2, "warmup": 0, "verify": True} | options)
    assert_whole(result)
    return result


def launches_of(trace, folder, **options):
    """The Kineto events of one replayed step's kernels and copies."""
    etreplay.replay(trace, iters=1, warmup=0, strict=True, profile=folder / "replayed.json", **options)
    return last_step(folder / "replayed.json")


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
