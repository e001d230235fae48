"""Collectives with kernels of their own: symmetric memory's, and those of LLM servers.

torch.distributed's call of the same kind runs in their place. The function here only gives a result's shape.
"""

import torch
from torch import Tensor

from etreplay.operators.equivalents.table import equivalent

_REDUCES = "Tensor input, Any _reduction, Any _group"


def _symmetric(names: str) -> str:
    return " ".join(f"symm_mem::{name}" for name in names.split())


@equivalent(
    "all_reduce",
    {
        _symmetric("one_shot_all_reduce multimem_one_shot_all_reduce"): f"({_REDUCES}) -> Tensor",
        _symmetric("one_shot_all_reduce_out multimem_one_shot_all_reduce_out two_shot_all_reduce_out"): (
            f"({_REDUCES}, Tensor! out) -> ()"
        ),
        _symmetric("one_shot_all_reduce_copy"): f"(Any _buffer, {_REDUCES}) -> Tensor",
        _symmetric("one_shot_all_reduce_copy_out"): f"(Any _buffer, {_REDUCES}, Tensor! out) -> ()",
        _symmetric(
            "two_shot_all_reduce_ multimem_all_reduce_"
        ): "(Tensor! input, Any _reduction, Any _group) -> ()",
        "vllm::all_reduce sglang::outplace_all_reduce": "(Tensor input, Any _rest) -> Tensor",
        "sglang::inplace_all_reduce": "(Tensor! input, Any _rest) -> ()",
        "_C_custom_ar::all_reduce sgl_kernel::all_reduce": "(Any _state, Tensor input, Tensor! out) -> ()",
    },
    is_collective=True,
)
@equivalent(
    "all_gather",
    {_symmetric("multimem_all_gather_out"): "(Tensor input, Any _group, Tensor! out) -> ()"},
    is_collective=True,
)
@equivalent(
    "reduce_scatter",
    {_symmetric("reduce_scatter_out"): "(Tensor input, Any _group, Any _by_columns, Tensor! out) -> ()"},
    is_collective=True,
)
@equivalent(
    "all_to_all",
    {_symmetric("nvshmem_all_to_all"): "(Tensor input, Tensor! out, Any _group) -> ()"},
    is_collective=True,
)
def result_of_collective(input: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.empty_like(input) if out is None else out
