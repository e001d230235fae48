"""Checking a mode's values against eager mode's.

Correct compiled code rounds differently, so both are held against a third run in float64.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from etreplay.program.model import Instruction, Var
from etreplay.program.work import Work, is_host_read, is_plain, results_of
from etreplay.results.model import Mismatch
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.precise import Precise

# How many times eager's own error is still as good, and the share of a tensor's size that is always allowed.
_TIMES_EAGERS_ERROR = 4
_ROUNDINGS_ALLOWED, _MOST_ALLOWED = 256, 0.02
# Near a tie, rounding decides an index or a comparison.
_SHARE_OF_TIES = 1e-3
# All but the first result of these is state for their backward, in a form that is each kernel's own.
_SAVES_STATE = re.compile(r"embedding_bag|attention|rnn|lstm|gru|batch_norm|ctc_loss|log_sigmoid|nll_loss")


def final_results(work: Work) -> dict[Var, Instruction]:
    """What the step computes besides its updated inputs, with the op that wrote each last."""
    found = {
        var: step
        for var, step in work.unread.items()
        if step.writes or "backward" in step.op.name or not _is_saved_state(var, step)
    }
    makers = {var: step for step in work.original for var in results_of(step)}
    for step in filter(is_host_read, work.original):
        roots = [work.root(var) for var in step.reads if not var.storage.is_input]
        found |= {root: makers[root] for root in roots}
    return {var: step for var, step in found.items() if is_plain(var) and var not in work.resized}


def check_values(
    work: Work, inputs: Inputs, run: Callable[[Sequence[Any]], list[Any]], results: dict[Var, Instruction]
) -> tuple[int, list[Mismatch]]:
    """`run` returns `results`. Gives the number of tensors that could be compared, and those that are off."""
    program = work.program
    writers = {work.root(var): step for step in work.steps for var in step.writes if var.storage.is_input}
    updated = [var for var in program.inputs if var in writers and is_plain(var) and var not in work.resized]

    inputs.restore()
    aliases = _aliases(dict(zip(program.inputs, inputs.tensors, strict=True)), updated)
    actual = _copies(aliases | dict(zip(results, run(inputs.tensors), strict=True)))
    inputs.restore()
    eager = _reference(work, Interpreter(program.inputs, inputs.tensors), updated, results)
    inputs.restore()
    precise = _reference(work, Precise(program.inputs, inputs.tensors), updated, results)

    compared, mismatches = 0, []
    for var, tensor in actual.items():
        known = precise[var].shape == eager[var].shape
        verdict = _judge(tensor, eager[var], precise[var] if known else eager[var])
        compared += verdict is not None
        if verdict:
            op = (writers.get(var) or results[var]).op
            mismatches.append(Mismatch(program.graph.trace.rank or 0, op.id, op.name, "value", *verdict))
    return compared, sorted(mismatches, key=lambda mismatch: mismatch.node or 0)


def _is_saved_state(var: Var, step: Instruction) -> bool:
    return bool(_SAVES_STATE.search(step.op.name)) and var not in results_of(step)[:1]


def _reference(
    work: Work, interpreter: Interpreter, updated: list[Var], results: dict[Var, Instruction]
) -> dict[Var, torch.Tensor]:
    aliases = _aliases(interpreter.values, updated)
    for instruction in work.original:
        interpreter.run(replace(instruction, frees=[]))
        aliases |= _aliases(interpreter.values, [var for var in results_of(instruction) if var in results])
        for var in instruction.frees:
            del interpreter.values[var]
    return _copies(aliases)


def _aliases(values: dict[Var, Any], wanted: list[Var]) -> dict[Var, torch.Tensor]:
    """They follow later writes, but not a later transposition in place."""
    return {var: values[var].detach() for var in wanted if isinstance(values[var], torch.Tensor)}


def _copies(tensors: dict[Var, Any]) -> dict[Var, torch.Tensor]:
    return {
        var: tensor.detach().to("cpu", copy=True)
        for var, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta
    }


def _judge(actual: torch.Tensor, eager: torch.Tensor, precise: torch.Tensor) -> tuple[str, ...] | None:
    """Nothing if it is as good as eager, else how far off each is. None if there is nothing to compare."""
    if actual.shape != eager.shape or actual.dtype != eager.dtype:
        return f"{eager.dtype}{list(eager.shape)} in eager mode", f"{actual.dtype}{list(actual.shape)}"
    if not actual.numel():
        return None
    if not (eager.is_floating_point() or eager.is_complex()):
        allowed, found = int((eager != precise).sum()), int((actual != precise).sum())
        if found <= _TIMES_EAGERS_ERROR * allowed + _SHARE_OF_TIES * actual.numel():
            return ()
        return f"wrong in {allowed} element(s) in eager mode", f"wrong in {found}"
    floor = min(_ROUNDINGS_ALLOWED * torch.finfo(eager.dtype).eps, _MOST_ALLOWED)
    wide = torch.complex128 if eager.is_complex() else torch.float64
    actual, eager, precise = actual.to(wide), eager.to(wide), precise.to(wide)
    # Memory that the step allocates but never fills is NaN in the precise run.
    known = precise.isfinite() & eager.isfinite()
    if not known.any():
        return None
    size = _size(precise[known])
    eager_error, error = _size((eager - precise)[known]), _size((actual - precise)[known])
    if error <= _TIMES_EAGERS_ERROR * eager_error + floor * size:
        return ()
    scale = size or 1.0
    return f"off float64 by {eager_error / scale:.1e} in eager mode", f"off by {error / scale:.1e}"


def _size(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
