"""Linear algebra, distances, transforms, sorting and pooling.

These are the leading terms of the textbook methods. A comparison counts as one operation, and an iterative
method as its usual number of sweeps.
"""

from collections.abc import Sequence
from math import ceil, log2, prod
from typing import Any

from etreplay.operators.flops.formula import Arguments, formula_for, shape_of


def _factorisation(names: str, multiple: float) -> None:
    """Register ops that take this multiple of m * n * min(m, n) FLOPs for each matrix."""

    @formula_for(names)
    def count(arguments: Arguments, _: Sequence[Any]) -> int:
        shape = shape_of(arguments, "A", "self", "input")
        return ceil(multiple * prod(shape) * min(shape[-2:]))


_factorisation("cholesky linalg_cholesky_ex linalg_ldl_factor_ex", 1 / 3)
_factorisation("linalg_lu linalg_lu_factor_ex _linalg_det _linalg_slogdet cholesky_inverse", 2 / 3)
_factorisation("geqrf linalg_householder_product", 4 / 3)
_factorisation("linalg_inv_ex", 2)
_factorisation("linalg_qr", 8 / 3)
_factorisation("_linalg_eigh", 9)
_factorisation("linalg_matrix_exp", 12)
_factorisation("_linalg_svd linalg_pinv", 21)
_factorisation("linalg_eig _linalg_eigvals", 25)


def _solver(names: str, matrix: str, sides: str, factoring: float, passes: int) -> None:
    """Register solvers. Each pass is over one triangle of the matrix, for every right-hand side."""

    @formula_for(names)
    def count(arguments: Arguments, _: Sequence[Any]) -> int:
        shape, others = shape_of(arguments, matrix), shape_of(arguments, sides)
        order, elements = min(shape[-2:]), max(prod(others), prod(shape[:-2]) * prod(others[-2:]))
        return ceil(factoring * prod(shape) * order) + passes * order * elements


_solver("_linalg_solve_ex", "A", "B", 2 / 3, 2)
_solver("linalg_lstsq", "self", "b", 2, 4)
_solver("linalg_lu_solve", "LU", "B", 0, 2)
_solver("linalg_ldl_solve", "LD", "B", 0, 2)
_solver("cholesky_solve", "input2", "self", 0, 2)
_solver("linalg_solve_triangular", "self", "B", 0, 1)
_solver("triangular_solve", "A", "self", 0, 1)
_solver("ormqr", "self", "input3", 0, 4)


@formula_for("_cdist_forward _cdist_backward")
def _distances(arguments: Arguments, _: Sequence[Any]) -> int:
    """A difference, a power and a sum for each coordinate of each pair."""
    left, right = shape_of(arguments, "x1"), shape_of(arguments, "x2")
    return 3 * max(prod(left[:-2]), prod(right[:-2])) * left[-2] * right[-2] * left[-1]


@formula_for("_pdist_forward _pdist_backward")
def _own_distances(arguments: Arguments, _: Sequence[Any]) -> int:
    rows, width = shape_of(arguments, "self")
    return 3 * rows * (rows - 1) // 2 * width


def _halvings(count: int) -> int:
    return ceil(log2(max(count, 2)))


@formula_for("_fft_c2c _fft_r2c _fft_c2r")
def _fourier(arguments: Arguments, outputs: Sequence[Any]) -> int:
    """A real signal is the larger of the two sides, and takes half as much as a complex one."""
    signal = max(shape_of(arguments, "self"), tuple(outputs[0].shape), key=prod)
    length = prod(signal[dim] for dim in arguments["dim"])
    return ceil((5 if "forward" in arguments else 2.5) * prod(signal) * log2(max(length, 1)))


@formula_for("sort mode topk")
def _sort(arguments: Arguments, _: Sequence[Any]) -> int:
    shape = shape_of(arguments, "self") or (1,)
    return prod(shape) * _halvings(arguments.get("k") or shape[arguments["dim"]])


@formula_for("_unique _unique2 unique_dim isin")
def _sort_all(arguments: Arguments, _: Sequence[Any]) -> int:
    count = sum(prod(each.shape) for each in arguments.values() if hasattr(each, "shape"))
    return count * _halvings(count)


@formula_for("searchsorted bucketize")
def _search(arguments: Arguments, _: Sequence[Any]) -> int:
    sought = prod(getattr(arguments["self"], "shape", ()))
    return sought * _halvings(shape_of(arguments, "sorted_sequence", "boundaries")[-1])


def _pooling(names: str, dimensions: int) -> None:
    """Windows may overlap, so that an element is read many times."""

    @formula_for(names)
    def count(arguments: Arguments, outputs: Sequence[Any]) -> int:
        sizes, pooled = arguments["kernel_size"], arguments.get("grad_output", outputs[0])
        return prod(pooled.shape) * prod(sizes) ** (dimensions // len(sizes))


_pooling("max_pool1d", 1)
_pooling("avg_pool2d avg_pool2d_backward max_pool2d_with_indices fractional_max_pool2d", 2)
_pooling("avg_pool3d avg_pool3d_backward max_pool3d_with_indices fractional_max_pool3d", 3)


@formula_for("multilabel_margin_loss_forward multilabel_margin_loss_backward")
def _label_pairs(arguments: Arguments, _: Sequence[Any]) -> int:
    shape = shape_of(arguments, "self") or (1,)
    return prod(shape) * shape[-1]
