"""Rewrites inside regions, so that Inductor makes of the recorded ops what it would of the model itself.

Inductor runs convolutions channels-last: always on the CPU, and on a GPU where its rules expect a gain. It
leaves a real model's saved activations so. Those of a region it would transpose back for the next region.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from etreplay.core.recorded import strides_of
from etreplay.operators import traits
from etreplay.program.codegen import generate
from etreplay.program.instructions import CALL, VIEW, Block, Instruction, Storage, Var, helper
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.passes.regions import change_regions, empty_like
from etreplay.torch_private.modes import fake_tensors, quiet_failures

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


def convolve_channels_last(program: Program) -> Program:
    """Unchanged unless a real model would be channels-last, and nothing depends on the recorded layout."""
    regions = [each.body for each in program.instructions if each.body]
    compiled = [(region, each) for region in regions for each in region.instructions]
    forward = next(((region, each) for region, each in compiled if _images_at(each) == 0), None)
    if not (forward and any(each.op.name == traits.CONVOLUTION_BACKWARD for _, each in compiled)):
        return program
    region, convolution = forward
    changed = change_regions(program, lambda body: replace(body, instructions=list(_converting(body))))
    with fake_tensors(), quiet_failures():
        try:
            # Without autograd, Inductor would take the step for inference, which has other rules.
            if convolution.args[0].on_gpu and not _trains_channels_last(region):
                options = {"layout_optimization": False}
                return change_regions(program, lambda body: replace(body, inductor_options=options))
            return changed if _means_the_same(changed) else program
        except Exception:  # Such as a `view` that the other layout does not allow.
            return program


def _images_at(instruction: Instruction) -> int | None:
    """For a 2-d convolution or its backward: the position of the argument whose layout it follows."""
    name = instruction.op.name
    is_convolution = name in traits.CONVOLUTIONS or name == traits.CONVOLUTION_BACKWARD
    if not (is_convolution and instruction.role == CALL and instruction.overload):
        return None
    position = 1 if name == traits.CONVOLUTION_BACKWARD else 0
    return position if len(instruction.args[position].ref.shape) == 4 else None


def _converting(region: Block) -> Iterator[Instruction]:
    for each in region.instructions:
        if (position := _images_at(each)) is not None:
            images, args = each.args[position], each.args.copy()
            args[position] = converted = Var.new(f"nhwc{each.op.id}", images.ref, images.storage.device)
            yield helper(
                each.op, torch.Tensor.contiguous, images, result=converted, memory_format=torch.channels_last
            )
            each = replace(each, args=args)
            each = replace(each, reads=each.operands)
        yield each


def _trains_channels_last(region: Block) -> bool:
    from etreplay.torch_private import inductor  # It takes seconds.

    function = generate(Block(region.name, region.inputs, region.instructions)).function
    return inductor.trains_channels_last(function, list(map(empty_like, region.inputs)))


def _means_the_same(program: Program) -> bool:
    """Follows the layouts through the regions. An op between them must find the one that was recorded."""
    interpreter = Interpreter([], [])
    values = interpreter.values
    for outer in program.instructions:
        if not outer.body and outer.role != VIEW:
            if not all(_is_as_recorded(var, values[var]) for var in outer.reads if var in values):
                return False
            continue
        for each in outer.body.instructions if outer.body else [outer]:
            values.update({var: empty_like(var) for var in each.reads if var not in values})
            interpreter.run(each)
            if each.overload is torch.ops.aten.as_strided.default:
                if not _is_as_recorded(each.args[0], values[each.args[0]]):
                    return False
            elif each.returns_only_aliases and each.defines[0].storage.written:
                memory = values[each.defines[0]].untyped_storage()
                if not any(memory is values[var].untyped_storage() for var in each.reads):
                    return False  # A `reshape` has become a copy, so writes would go astray.
    return True


def _is_as_recorded(var: Var, tensor: Any) -> bool:
    layout = zip(var.ref.shape, tensor.stride(), strides_of(var.ref), strict=True)
    return all(size < 2 or stride == recorded for size, stride, recorded in layout)
