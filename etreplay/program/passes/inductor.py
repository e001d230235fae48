"""Rewrites inside regions, so that Inductor makes of the recorded ops what it would of the model itself."""

from collections.abc import Callable
from dataclasses import replace

import torch

from etreplay.program.instructions import Instruction, Var
from etreplay.program.model import Program
from etreplay.program.passes.regions import change_regions

aten = torch.ops.aten


def call_overloads(program: Program) -> Program:
    """Dynamo knows every overload, but not every one of the faster ways to call it."""
    return _rewritten(program, lambda each: replace(each, function=each.overload) if each.overload else each)


def spell_out_scaled_adds(program: Program) -> Program:
    """Inductor folds `add(x, mm(a, b), alpha=c)` into addmm and loses `c`, as in an SGD update."""
    functions = {aten.add.Tensor: add_scaled, aten.add_.Tensor: add_scaled_}

    def rewrite(each: Instruction) -> Instruction:
        adds_floats = all(type(item) is Var and "float" in item.ref.dtype for item in each.args[:2])
        if each.overload in functions and "alpha" in each.kwargs and adds_floats:
            args = [*each.args, each.kwargs["alpha"]]
            return replace(each, function=functions[each.overload], overload=None, args=args, kwargs={})
        return each

    return _rewritten(program, rewrite)


def add_scaled(tensor: torch.Tensor, other: torch.Tensor, alpha: float) -> torch.Tensor:
    return tensor + other * alpha


def add_scaled_(tensor: torch.Tensor, other: torch.Tensor, alpha: float) -> torch.Tensor:
    return tensor.add_(other * alpha)


def _rewritten(program: Program, rewrite: Callable[[Instruction], Instruction]) -> Program:
    return change_regions(
        program, lambda body: replace(body, instructions=list(map(rewrite, body.instructions)))
    )
