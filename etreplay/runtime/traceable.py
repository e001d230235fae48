"""Steps as a compiler should see them, and a trial of each on fake tensors."""

from __future__ import annotations

import warnings
from dataclasses import replace

import torch

from etreplay.operators.dtypes import DTYPES
from etreplay.program.model import CALL, Instruction, Var, strides_of
from etreplay.program.regions import why_not_compiled
from etreplay.program.work import Work, is_host_read, results_of
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.rehearsal import first_line
from etreplay.torch_private.fake import fake_tensors, needs_real_data, quiet_failures


def for_compiler(instruction: Instruction) -> Instruction:
    """Dynamo knows every overload, but not every one of the faster ways to call it."""
    overload, parent = instruction.overload, instruction.op.node.parent
    if overload is torch.ops.aten.bernoulli_.float and parent is not None and parent.name == "aten::dropout":
        return replace(instruction, function=_dropout_mask, overload=None, kwargs={})
    if overload in _SCALED_ADDS and "alpha" in instruction.kwargs and _adds_floats(instruction):
        return replace(instruction, function=_SCALED_ADDS[overload], overload=None)
    return instruction if overload is None else replace(instruction, function=overload)


def _dropout_mask(mask: torch.Tensor, keep: float = 0.5) -> torch.Tensor:
    """Given the model's own call of dropout, Inductor draws the mask like this, inside a fused kernel."""
    return mask.copy_(torch.rand_like(mask, dtype=torch.float32) < keep)


def _adds_floats(instruction: Instruction) -> bool:
    return all(type(each) is Var and "float" in each.ref.dtype for each in instruction.args[:2])


def _add_scaled(tensor: torch.Tensor, other: torch.Tensor, alpha: float) -> torch.Tensor:
    return tensor + other * alpha


def _add_scaled_in_place(tensor: torch.Tensor, other: torch.Tensor, alpha: float) -> torch.Tensor:
    return tensor.add_(other * alpha)


# Inductor folds `add(x, mm(a, b), alpha=c)` into addmm and loses `c`. A gradient and its SGD update meet so.
_SCALED_ADDS = {torch.ops.aten.add.Tensor: _add_scaled, torch.ops.aten.add_.Tensor: _add_scaled_in_place}


def not_compilable(work: Work) -> dict[Instruction, str]:
    reasons = {}
    with fake_tensors(), quiet_failures(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in work.steps:
            if reason := why_not_compiled(work, step) or (None if is_host_read(step) else _trial(work, step)):
                reasons[step] = reason
    return reasons


def _trial(work: Work, step: Instruction) -> str | None:
    try:
        tensors = [like(var) for var in step.reads]
        interpreter = Interpreter(step.reads, tensors)
        if step.op.operator.has_out and not all(interpreter.values[v].is_contiguous() for v in step.writes):
            return "torch.compile takes only contiguous tensors for `out`"
        interpreter.run(replace(step, frees=[]))
    except Exception as error:  # Whatever an operator raises costs that op alone.
        if "not linked with support for cuda" in str(error):  # A dry run; only a real one can tell.
            return None
        if not needs_real_data(error):
            return f"torch cannot trace it: {first_line(error)}"
        if step.role == CALL and step.op.operator.dynamic_shape:
            return "the shape of its result depends on data"
        return "torch cannot trace it without real data"
    needed = [var for var in results_of(step) if var not in work.unread]
    for var in needed:
        if getattr(interpreter.values[var], "shape", None) != var.ref.shape:
            return "torch traces it with another shape than it really returns"
    return None


def like(var: Var) -> torch.Tensor:
    ref = var.ref
    return torch.empty_strided(ref.shape, strides_of(ref), dtype=DTYPES[ref.dtype], device=var.storage.device)
