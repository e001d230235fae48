"""Rewrites inside regions, so that Inductor makes of the recorded ops what it would of the model itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile

import torch

from etreplay.operators import traits
from etreplay.program.codegen import generate
from etreplay.program.instructions import CALL, REGION, Block, Instruction, Var, helper
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.passes.regions import empty_like
from etreplay.recorded import strides_of
from etreplay.torch_private.modes import fake_tensors, quiet_failures

aten = torch.ops.aten
_CONVOLUTIONS = traits.aten("conv2d convolution _convolution mkldnn_convolution")
_CONVOLUTION_BACKWARD = "aten::convolution_backward"


def call_overloads(program: Program) -> Program:
    """Dynamo knows every overload, but not every one of the faster ways to call it."""
    return _rewritten(program, lambda each: replace(each, function=each.overload) if each.overload else each)


def fuse_dropout_masks(program: Program) -> Program:
    """Inductor leaves `bernoulli_` to an eager kernel, but fuses the mask of a model's own dropout."""

    def rewrite(each: Instruction) -> Instruction:
        if each.overload is aten.bernoulli_.float and each.op.is_dropout_mask:
            return replace(each, function=dropout_mask, overload=None, kwargs={})
        return each

    return _rewritten(program, rewrite)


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


def convolve_channels_last(program: Program) -> Program:
    """Give the backward pass the layout that Inductor chooses for the forward pass.

    Inductor runs convolutions channels-last: always on the CPU, and on a GPU where its rules expect a gain.
    It compiles a real model's backward pass afterwards, and tells it so. Within one region it does not, and
    would transpose every activation back for its gradient.
    """
    return _with_bodies(program, _channels_last)


def dropout_mask(mask: torch.Tensor, keep: float = 0.5) -> torch.Tensor:
    return mask.copy_(torch.rand_like(mask, dtype=torch.float32) < keep)


def add_scaled(tensor: torch.Tensor, other: torch.Tensor, alpha: float) -> torch.Tensor:
    return tensor + other * alpha


def add_scaled_(tensor: torch.Tensor, other: torch.Tensor, alpha: float) -> torch.Tensor:
    return tensor.add_(other * alpha)


def _rewritten(program: Program, rewrite: Callable[[Instruction], Instruction]) -> Program:
    return _with_bodies(
        program, lambda body: replace(body, instructions=list(map(rewrite, body.instructions)))
    )


def _with_bodies(program: Program, change: Callable[[Block], Block]) -> Program:
    instructions = [
        replace(each, body=change(each.body)) if each.role == REGION and each.body else each
        for each in program.instructions
    ]
    return replace(program, instructions=instructions)


def _channels_last(region: Block) -> Block:
    """Unchanged unless a real model would be channels-last, and nothing depends on the recorded layout."""
    convolutions = [each for each in region.instructions if _images_at(each) == 0]
    if not (convolutions and any(each.op.name == _CONVOLUTION_BACKWARD for each in region.instructions)):
        return region
    changed = replace(region, instructions=list(_with_images_converted(region)))
    with fake_tensors(), quiet_failures():
        try:
            # Without autograd, Inductor would take the step for inference, which has other rules.
            if convolutions[0].args[0].on_gpu and not _trains_channels_last(region):
                return replace(region, inductor_options={"layout_optimization": False})
            return changed if _means_the_same(changed) else region
        except Exception:  # Such as a `view` that the other layout does not allow.
            return region


def _images_at(instruction: Instruction) -> int | None:
    """For a 2-d convolution or its backward: the position of the argument whose layout it follows."""
    name = instruction.op.name
    is_convolution = name in _CONVOLUTIONS or name == _CONVOLUTION_BACKWARD
    if not (is_convolution and instruction.role == CALL and instruction.overload):
        return None
    position = 1 if name == _CONVOLUTION_BACKWARD else 0
    return position if len(instruction.args[position].ref.shape) == 4 else None


def _with_images_converted(region: Block) -> Iterator[Instruction]:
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

    forward = list(takewhile(lambda each: each.op.phase != "backward", region.instructions))
    function = generate(Block(region.name, region.inputs, forward)).function
    return inductor.trains_channels_last(function, list(map(empty_like, region.inputs)))


def _means_the_same(region: Block) -> bool:
    interpreter = Interpreter(region.inputs, list(map(empty_like, region.inputs)))
    values = interpreter.values

    def is_as_recorded(var: Var) -> bool:
        layout = zip(var.ref.shape, values[var].stride(), strides_of(var.ref), strict=True)
        return all(size < 2 or stride == recorded for size, stride, recorded in layout)

    for each in region.instructions:
        interpreter.run(each)
        if each.overload is aten.as_strided.default and not is_as_recorded(each.args[0]):
            return False
        if each.returns_only_aliases and each.defines[0].storage.written:
            memory = values[each.defines[0]].untyped_storage()
            if not any(memory is values[var].untyped_storage() for var in each.reads):
                return False  # A `reshape` has become a copy, so writes would go astray.
    return all(var in region.unread or is_as_recorded(var) for var in region.outputs)
