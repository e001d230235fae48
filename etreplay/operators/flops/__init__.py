"""The arithmetic of each op whose cost its bytes do not bound, from shapes alone."""

from collections.abc import Sequence
from typing import Any

from etreplay.operators.flops import numerical, products  # noqa: F401  They fill the table.
from etreplay.operators.flops.formula import FORMULAS, Arguments, Formula
from etreplay.operators.traits import aten

# Their cost follows from how many elements are stored, which a trace does not show.
_SPARSE_PRODUCTS = aten(
    """_sparse_mm _sparse_addmm _sparse_sparse_matmul _sparse_mm_reduce_impl _sparse_mm_reduce_impl_backward
    sparse_sampled_addmm hspmm smm sspaddmm _cslt_sparse_mm _sparse_semi_structured_linear
    _sparse_semi_structured_mm _sparse_semi_structured_addmm"""
)


def formula_of(name: str) -> Formula | None:
    return FORMULAS.get(name) or FORMULAS.get(name.removesuffix("_"))


def flops(name: str, arguments: Arguments, outputs: Sequence[Any]) -> int | None:
    """The count for one recorded call. None for other ops, and for arguments that make no sense."""
    if (formula := formula_of(name)) is None:
        return None
    try:
        count = formula(arguments, outputs)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None
    return count if isinstance(count, int) and count >= 0 else None


def has_known_cost(name: str) -> bool:
    """Whether its bytes and its FLOPs tell. Any kernel may hide behind the name of another library's op."""
    return name.startswith("aten::") and name not in _SPARSE_PRODUCTS


def is_memory_bound(flop_count: int | None, nbytes: int, on_gpu: bool) -> bool:
    """Whether fetching the operands takes longer than the arithmetic, by a rule of thumb for each device."""
    return not flop_count or flop_count < (64 if on_gpu else 8) * nbytes
