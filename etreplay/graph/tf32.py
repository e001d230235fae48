"""Telling from its kernels' names whether the original allowed TF32 in matrix products."""

import re

from etreplay.graph.descent import tensors
from etreplay.operators import traits
from etreplay.trace.model import Trace

_PRODUCTS = traits.aten("mm addmm addmm_ bmm baddbmm baddbmm_ _addmm_activation")
# CUTLASS names the tensor cores' instruction instead, which in float32 means the same.
_TF32_KERNEL = re.compile(r"tf32|s1688gemm", re.IGNORECASE)


def used_tf32(trace: Trace) -> bool:
    return trace.baseline is not None and any(
        node.name in _PRODUCTS
        and node.timing
        and any(_TF32_KERNEL.search(kernel.name) for kernel in node.timing.kernels)
        and all(ref.dtype == "float32" for ref in tensors(node.inputs))
        for node in trace.nodes
    )
