"""Giving the backward pass the layout that Inductor chooses for the forward pass.

Inductor runs convolutions channels-last: always on the CPU, and on a GPU where its rules expect a gain. It
leaves a real model's saved activations so. Those of a region it would transpose back for the next region.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from etreplay.core.recorded import strides_of
from etreplay.operators import traits
from etreplay.program.codegen import generate
from etreplay.program.instructions import CALL, VIEW, Block, Instruction, Var, helper
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.passes.regions import change_regions, empty_like
from etreplay.torch_private.modes import fake_tensors, quiet_failures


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
