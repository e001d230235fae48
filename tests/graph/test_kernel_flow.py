"""Which tensors hold the indices of one of Inductor's kernels."""

import ast

import pytest

from etreplay.graph.triton.flow import kernel_flow

KERNEL = """
def kernel(in_ptr0, out_ptr0):
    tmp0 = {index}
    tl.device_assert((0 <= tmp1) & (tmp1 < 2), "index out of bounds: 0 <= {checked} < 2")
    tl.store(out_ptr0 + tmp0, 1, None)
"""


@pytest.mark.parametrize(
    "index, checked, expected",
    [
        ("tl.load(in_ptr0 + 0)", "tmp0", {"in_ptr0"}),
        ("tl.load(in_ptr0 + 0)", "unknown", {"in_ptr0"}),
        ("tl.load(address)", "tmp0", {"in_ptr0", "out_ptr0"}),
        ("tl.full([1], 0, tl.int32)", "tmp0", set()),  # As in flex attention's mask of one block.
    ],
)
def test_only_what_is_read_can_hold_an_index(index, checked, expected):
    [function] = ast.parse(KERNEL.format(index=index, checked=checked)).body
    assert kernel_flow(function, ["in_ptr0", "out_ptr0"]).indices.keys() == expected
