"""Layout, dtype and gradient helpers that the substitutes share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

HALF_NAMES = ("float16", "bfloat16")
WITHOUT_MIOPEN = "cpu" if torch.version.hip else None  # The devices that lack AMD's kernels; None is all.


def ordered(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The tensor, dense with its dimensions stored in this order. Copies only if it must."""
    return tensor.permute(*order).contiguous().permute(*(order.index(dim) for dim in range(len(order))))


def laid_out_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """The tensor in the memory order that empty_like(reference) has."""
    strides = reference.stride()
    moving = [dim for dim, stride in enumerate(strides) if stride]  # Broadcast dimensions stay in place.
    ranked = iter(sorted(moving, key=lambda dim: -strides[dim]))
    return ordered(tensor, [next(ranked) if stride else dim for dim, stride in enumerate(strides)])


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    return None if tensor is None else tensor.to(dtype)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which kernels accumulate for this tensor."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def gradients(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Run the function again and differentiate it, for backward kernels whose workspace is opaque."""

    def filled(outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        pairs = zip(outputs, grad_outputs, strict=False)
        return tuple(torch.zeros_like(output) if grad is None else grad for output, grad in pairs)

    if inputs[0].is_cuda and not torch.cuda.is_available():  # A dry run, in which autograd would abort.
        return [torch.empty_like(tensor) for tensor in inputs]
    if torch.compiler.is_compiling():  # Dynamo cannot trace autograd.grad, and vjp cannot wrap cuDNN.
        outputs, pull_back = torch.func.vjp(lambda *values: tuple(function(*values)), *inputs)[:2]
        return pull_back(filled(outputs))
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = function(*leaves)
    return torch.autograd.grad(outputs, leaves, filled(outputs))
