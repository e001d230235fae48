"""What an op outside allocates, and a graph reads, must lie where it did during the capture."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from etreplay.operators import traits
from etreplay.program.instructions import ISSUE, Instruction, Storage, Var
from etreplay.torch_private.dispatcher import writing_into


def at_fixed_addresses(instruction: Instruction, captured: set[Storage]) -> Instruction:
    """Its first results are kept. Later calls write into those, or else have theirs copied there."""
    moving = captured - {var.storage for var in instruction.reads}
    if instruction.role == ISSUE or not any(var.storage in moving for var in instruction.defines):
        return instruction
    targets = instruction.results[0] if len(instruction.results) == 1 else instruction.results
    write = _writer(instruction) if type(targets) is Var else None
    fixed: dict[Var, torch.Tensor] = {}

    def fix(target: Any, value: Any) -> Any:
        if type(target) is list and value is not None:
            return [fix(*pair) for pair in zip(target, value, strict=True)]
        if type(target) is not Var or target.storage not in moving:
            return value
        return fixed[target].copy_(value) if target in fixed else fixed.setdefault(target, value)

    def at_fixed_address(*args: Any, **kwargs: Any) -> Any:
        if write and fixed:
            return write(*fixed.values(), *args, **kwargs)
        return fix(targets, instruction.function(*args, **kwargs))

    return replace(instruction, function=at_fixed_address, overload=None)


def _writer(instruction: Instruction) -> Callable[..., Any] | None:
    """It takes the place for the result, and then the op's arguments. It runs the op's own kernels."""
    if instruction.overload is None:
        return None
    if instruction.overload.name().partition(".")[0] in traits.ALLOCATES:
        return lambda result, *args, **kwargs: result
    if instruction.op.name in traits.COPIES_FIRST:
        is_async = instruction.op.is_async_copy
        return lambda result, source, *args, **kwargs: result.copy_(source, is_async)
    return writing_into(instruction.overload)
