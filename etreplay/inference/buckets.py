"""DDP's buckets: it writes gradients into views of a flat tensor, and then reduces that tensor."""

from math import prod
from typing import Any

from etreplay.inference.tensors import Tensor
from etreplay.recorded import leaves
from etreplay.trace.model import Node

_FILLS_BUCKET = ("torch::distributed::reducer::mul_out", "torch::distributed::reducer::copy_")


class Buckets:
    def __init__(self) -> None:
        self._views: list[Tensor] = []

    def visit(self, node: Node, arguments: list[Any]) -> None:
        """Once a bucket is reduced, the inputs that were written since the last one become its views."""
        tensors = leaves(arguments, Tensor)
        if tensors and node.parent and node.parent.name in _FILLS_BUCKET:
            self._views.append(tensors[0] if node.name == "aten::copy_" else tensors[-1])
        elif tensors and node.name == "c10d::allreduce_":
            bucket, views, offset = tensors[0], self._views, 0
            self._views = []
            are_alike = all(each.storage.is_input and each.dtype == bucket.dtype for each in (bucket, *views))
            if are_alike and sum(prod(each.shape) for each in views) == prod(bucket.shape):
                for view in views:
                    view.storage, view.offset = bucket.storage, offset
                    offset += prod(view.shape)
