"""Rewrites inside regions, so that Inductor makes of the recorded ops what it would of the model itself."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from etreplay.program.instructions import Instruction, Storage, Var
from etreplay.program.model import Program
from etreplay.program.passes.regions import change_regions

aten = torch.ops.aten
_MAKING_A_MASK = [aten.empty_like.default, aten.bernoulli_.float, aten.div_.Scalar]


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


def fuse_dropout(program: Program) -> Program:
    uses: dict[Storage, list[Instruction]] = defaultdict(list)
    for outer in program.instructions:
        for each in outer.body.instructions if outer.body else [outer]:
            for storage in {var.storage for var in (*each.reads, *each.defines)}:
                uses[storage].append(each)
    compiled = {each for outer in program.instructions if outer.body for each in outer.body.instructions}
    changed: dict[Instruction, Instruction] = {}
    for draw in compiled:
        if draw.overload is aten.bernoulli_.float and draw.op.is_dropout_mask:
            mask = draw.args[0].storage
            changed |= _with_bool_mask(mask, uses[mask]) if compiled.issuperset(uses[mask]) else {}
            changed.setdefault(draw, _calling(draw, draw_mask, *draw.args[:2]))
    return change_regions(
        program,
        lambda body: replace(body, instructions=[changed.get(each, each) for each in body.instructions]),
    )


def _with_bool_mask(mask: Storage, uses: list[Instruction]) -> dict[Instruction, Instruction]:
    """Nothing, unless the mask is made in the usual way and then only multiplied with."""
    making, products = uses[:3], uses[3:]
    if [each.overload for each in making] != _MAKING_A_MASK or not all(
        _applies(mask, each) for each in products
    ):
        return {}
    allocation, _, scaling = making
    keep = scaling.args[1]
    return {
        allocation: _calling(allocation, empty_mask, allocation.args[0]),
        scaling: _calling(scaling, unscaled, scaling.args[0]),
    } | {each: _calling(each, masked, *each.args, 1 / keep) for each in products}


def _applies(mask: Storage, instruction: Instruction) -> bool:
    is_mask = [type(each) is Var and each.storage is mask for each in instruction.args]
    return instruction.overload is aten.mul.Tensor and is_mask == [False, True]


def _calling(instruction: Instruction, function: Callable[..., torch.Tensor], *args: object) -> Instruction:
    return replace(instruction, function=function, overload=None, args=list(args), kwargs={})


def empty_mask(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like, dtype=torch.bool)


def draw_mask(mask: torch.Tensor, keep: float = 0.5) -> torch.Tensor:
    return mask.copy_(torch.rand_like(mask, dtype=torch.float32) > 1 - keep)


def unscaled(mask: torch.Tensor) -> torch.Tensor:
    return mask


def masked(tensor: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    return mask * tensor * scale
