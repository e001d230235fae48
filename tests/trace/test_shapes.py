from itertools import cycle

import pytest
import torch

import etreplay
from etreplay.trace.job import open_job
from tests.replaying import codes

WEIGHT = torch.randn(256, 256)


def replayed(lengths, folder):
    """The steps are: one timed, three profiled, one at rest, one traced."""
    with etreplay.record(folder, warmup=0, iters=1, profiled=3, steps=1) as recorder:
        for length in cycle(lengths):
            (torch.ones(length, 256) @ WEIGHT).relu()
            recorder.step()
            if recorder.done:
                break
    result = etreplay.replay(folder, dry_run=True)
    return result.original, [notice.message for notice in result.warnings if notice.code == "shapes_vary"]


def test_steps_of_one_shape_are_all_used(tmp_path):
    original, warnings = replayed([40], tmp_path)
    assert (original.linked, warnings) == (1, [])


def test_times_of_other_shapes_are_named_as_such(tmp_path):
    original, [warning] = replayed([66, 66, 66, 66, 66, 42], tmp_path)
    assert original.linked == 1
    assert "traced with [42, 256] and profiled with [66, 256]" in warning and "for those ops" in warning


def test_the_profiled_step_with_the_traced_shapes_is_preferred(tmp_path):
    _, [warning] = replayed([8, 4000, 8, 4000, 8, 8], tmp_path)
    assert "for those ops" not in warning
    assert open_job(tmp_path).read(0).baseline.steps == 1


@pytest.mark.parametrize("in_all, warned", [(96, False), (97, False), (99, True)])
def test_tokens_that_go_to_other_experts_are_the_same_work(tmp_path, in_all, warned):
    with etreplay.record(tmp_path, warmup=0, iters=1, profiled=1) as recorder:
        for loads in [(40, 56)] * 3 + [(70, in_all - 70)]:
            for tokens in loads:
                torch.ones(tokens, 256) @ WEIGHT
            recorder.step()
    assert ("shapes_vary" in codes(etreplay.replay(tmp_path, dry_run=True))) == warned
