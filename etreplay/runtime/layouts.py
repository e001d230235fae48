"""Giving the backward pass the layout that Inductor chooses for the forward pass.

Inductor runs convolutions channels-last: always on the CPU, and on a GPU where its rules expect a gain. It
compiles a real model's backward pass afterwards, and tells it so. Within one graph it does not, and would
transpose every activation back for its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from etreplay.operators import traits
from etreplay.program.blocks import Block
from etreplay.program.emit import emit
from etreplay.program.model import CALL, Instruction, Var, strides_of
from etreplay.program.work import results_of, returns_only_aliases
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.traceable import for_compiler, like
from etreplay.torch_private import inductor
from etreplay.torch_private.fake import fake_tensors, quiet_failures

_CONVOLUTIONS = traits.aten("conv2d convolution _convolution mkldnn_convolution")
_BACKWARD = "aten::convolution_backward"


def compiled_body(block: Block, unread: Collection[Var]) -> tuple[list[Instruction], dict[str, Any]]:
    """The body for torch.compile, and the options for Inductor.

    Its convolutions are channels-last if a real model's would be, and nothing depends on the recorded layout.
    """
    body = [for_compiler(each) for each in block.body]
    convolutions = list(filter(_is_convolution, body))
    if not (convolutions and any(each.op.name == _BACKWARD for each in body)):
        return body, {}
    changed = list(map(_channels_last, body))
    on_gpu = convolutions[0].args[0].storage.device.type == "cuda"
    with fake_tensors(), quiet_failures():
        try:
            # Without autograd, Inductor would take the step for inference, which has other rules.
            if on_gpu and not _trains_channels_last(body, block):
                return body, {"layout_optimization": False}
            return changed if _means_the_same(changed, block, unread) else body, {}
        except Exception:  # Such as a `view` that the other layout does not allow.
            return body, {}


def _trains_channels_last(body: list[Instruction], block: Block) -> bool:
    forward = list(takewhile(lambda each: each.op.context.phase != "backward", body))
    return inductor.trains_channels_last(emit(forward, block.inputs).function, list(map(like, block.inputs)))


def _is_convolution(instruction: Instruction) -> bool:
    if instruction.role != CALL or instruction.op.name not in _CONVOLUTIONS or instruction.overload is None:
        return False
    return len(instruction.args[0].ref.shape) == 4


def _channels_last(instruction: Instruction) -> Instruction:
    """A convolution and its backward both follow the layout of their images."""
    is_backward = instruction.op.name == _BACKWARD and instruction.role == CALL and instruction.overload
    if not (_is_convolution(instruction) or (is_backward and len(instruction.args[1].ref.shape) == 4)):
        return instruction
    function = partial(_convolve_backward if is_backward else _convolve, instruction.function)
    return replace(instruction, function=function, overload=None)


def _convolve(convolution: Callable[..., Any], images: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return convolution(images.contiguous(memory_format=torch.channels_last), *args, **kwargs)


def _convolve_backward(
    backward: Callable[..., Any], grad: torch.Tensor, images: torch.Tensor, *args: Any
) -> Any:
    return backward(grad, images.contiguous(memory_format=torch.channels_last), *args)


def _means_the_same(body: Sequence[Instruction], block: Block, unread: Collection[Var]) -> bool:
    interpreter = Interpreter(block.inputs, [like(var) for var in block.inputs])
    values = interpreter.values
    for each in body:
        interpreter.run(replace(each, frees=[]))
        if each.overload is torch.ops.aten.as_strided.default and not _as_recorded(each.args[0], values):
            return False
        if returns_only_aliases(each) and results_of(each)[0].storage.written:
            memory = [values[var].untyped_storage() for var in each.reads]
            if not any(values[results_of(each)[0]].untyped_storage() is source for source in memory):
                return False  # A `reshape` has become a copy, so writes would go astray.
    return all(var in unread or _as_recorded(var, values) for var in block.outputs)


def _as_recorded(var: Var, values: dict[Var, Any]) -> bool:
    layout = zip(var.ref.shape, values[var].stride(), strides_of(var.ref), strict=True)
    return all(size < 2 or stride == recorded for size, stride, recorded in layout)
