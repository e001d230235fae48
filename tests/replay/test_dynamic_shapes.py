"""A library's op whose result is shaped by data, as torchvision's `nms` is."""

import torch

import etreplay
from tests.replaying import assert_whole, recorded


@torch.library.custom_op("detection::keep", mutates_args=())
def keep(scores: torch.Tensor) -> torch.Tensor:
    return torch.tensor([at for at, score in enumerate(scores.tolist()) if score > 0])


@keep.register_fake
def _(scores):
    return scores.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def test_it_verifies_and_later_ops_get_the_recorded_shape(tmp_path):
    scores, boxes = torch.arange(100.0) - 96, torch.randn(100, 4)
    result = etreplay.replay(recorded(lambda: boxes[keep(scores)].sum(), tmp_path), iters=1, verify=True)
    assert_whole(result)
    assert "detection::keep" in [op.name for op in result.ops] and result.ops[-1].shapes == "float32[3, 4]"


def test_a_kernel_for_all_devices_never_sees_fake_tensors(tmp_path):
    given, values = [], torch.ones(4)
    with torch.library._scoped_library("raw", "DEF") as library:
        library.define("copy(Tensor values) -> Tensor")
        library.impl("copy", lambda x: given.append(x.device) or x.clone(), "CompositeExplicitAutograd")
        trace = recorded(lambda: torch.ops.raw.copy(values).sum(), tmp_path)
        assert "raw::copy" in [op.name for op in etreplay.replay(trace, iters=1).ops]
    assert set(given) == {values.device}
