"""Giving the backward pass the layout that Inductor chooses for the forward pass.

On the CPU, Inductor runs convolutions channels-last. It compiles a real model's backward pass afterwards, and
tells it so. Within one graph it does not, and would transpose every activation back for its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from etreplay.operators import traits
from etreplay.program.blocks import Block
from etreplay.program.model import CALL, Instruction, Var, strides_of
from etreplay.program.work import results_of, returns_only_aliases
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.traceable import for_compiler, like
from etreplay.torch_private.fake import fake_tensors, quiet_failures

_CONVOLUTIONS = traits.aten("conv2d convolution _convolution mkldnn_convolution")


def compiled_body(block: Block, unread: Collection[Var]) -> list[Instruction]:
    """With channels-last convolutions, if nothing in or after the block depends on the recorded layout."""
    body = [for_compiler(each) for each in block.body]
    if not any(each.op.name == "aten::convolution_backward" for each in body):
        return body
    changed = [_channels_last(each) if _is_cpu_convolution(each) else each for each in body]
    with fake_tensors(), quiet_failures():
        try:
            return changed if _means_the_same(changed, block, unread) else body
        except Exception:  # Such as a `view` that the other layout does not allow.
            return body


def _is_cpu_convolution(instruction: Instruction) -> bool:
    if instruction.role != CALL or instruction.op.name not in _CONVOLUTIONS or instruction.overload is None:
        return False
    images = instruction.args[0]
    return len(images.ref.shape) == 4 and images.storage.device.type == "cpu"


def _channels_last(instruction: Instruction) -> Instruction:
    return replace(instruction, function=partial(_convolve, instruction.function), overload=None)


def _convolve(convolution: Callable[..., Any], images: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return convolution(images.contiguous(memory_format=torch.channels_last), *args, **kwargs)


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
