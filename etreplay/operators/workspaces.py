"""The sizes of the workspaces that kernels return for their backward, and that fake tensors leave empty."""

from typing import Any

from etreplay.core.recorded import rounded_up
from etreplay.operators.resolve import Operator

_PAGE_BYTES, _LINE_FLOATS, _FLOAT_BYTES = 4096, 16, 4


def workspace_bytes(operator: Operator, arguments: list[Any]) -> int | None:
    """The likely size of an op's workspace. The layout is private, so check it against a recording."""
    if operator.name != "aten::mkldnn_rnn_layer":
        return None
    call = dict(zip(operator.names, arguments, strict=False))
    steps, batch, features = call["input"].shape
    hidden = call["hidden_size"]
    gates = [steps * batch * _padded(width) for width in (4 * hidden, hidden)]
    states = [
        2 * (steps + 1) * batch * width for width in (*[_padded(max(features, hidden))] * 3, hidden, hidden)
    ]
    return sum(rounded_up(floats * _FLOAT_BYTES, _PAGE_BYTES) for floats in (*gates, *states))


def _padded(width: int) -> int:
    """oneDNN keeps rows on cache lines, and avoids strides at which they would evict each other."""
    rounded = rounded_up(width, _LINE_FLOATS)
    return rounded if rounded % 256 else rounded + _LINE_FLOATS
