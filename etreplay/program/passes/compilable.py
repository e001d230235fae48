"""Which instructions torch.compile cannot take, found by rules and by trying each on fake tensors."""

import warnings
from collections.abc import Collection

import torch

from etreplay.operators import traits
from etreplay.operators.enums import TORCH_DTYPES
from etreplay.program import library
from etreplay.program.instructions import CALL, Instruction, Var
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.views import Views, resized
from etreplay.recorded import strides_of
from etreplay.text import first_line
from etreplay.torch_private.modes import fake_tensors, lacks_cuda, needs_real_data, quiet_failures

_DYNAMIC_SHAPE = "the shape of its result depends on data"
_FUSED_OPTIMIZERS = traits.aten("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")


def uncompilable(program: Program) -> dict[Instruction, str]:
    """The instructions that must stay outside of regions, with the reasons."""
    views = Views(program.instructions)
    changing, unread, reasons = resized(program.instructions), views.unread(), {}
    with fake_tensors(), quiet_failures(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for each in views.others:
            reason = _ruled_out(each, program, changing)
            if not (reason or each.is_host_read):
                reason = program.not_compiled.get(each.op.id) or _fails_to_trace(each, unread)
            if reason:
                reasons[each] = reason
    return reasons


def empty_like(var: Var) -> torch.Tensor:
    ref, dtype = var.ref, TORCH_DTYPES[var.ref.dtype]
    return torch.empty_strided(ref.shape, strides_of(ref), dtype=dtype, device=var.storage.device)


def _ruled_out(instruction: Instruction, program: Program, changing: set[Var]) -> str | None:
    op, touched = instruction.op, (*instruction.reads, *instruction.defines)
    if instruction.communicates:
        return "collectives and their waits run between regions"
    if instruction.function in (library.mark_copy, library.await_copy):
        return "the host waits for a non-blocking copy"
    if op.name in traits.TRANSFERS and any(var.storage.pinned for var in instruction.writes):
        return "compiled code would copy into its pinned memory by way of a pageable buffer"
    on_host = all(var.storage.device.type == "cpu" for var in touched)
    if on_host and program.on_gpu and instruction.draws_random_numbers:
        return "it makes random data on the host, which is no part of a model that runs on a GPU"
    if op.is_triton:
        return "it is a compiled kernel already"
    if op.name in _FUSED_OPTIMIZERS:
        return "it is one fused kernel already"
    if not all(var.is_plain for var in touched):
        return "it uses a sparse, quantised or opaque tensor"
    if changing.intersection(instruction.reads) and (op.operator.written or instruction.returns_only_aliases):
        return "it changes or views a tensor that is resized in place"
    if instruction.returns_only_aliases and instruction.overload is not None and not instruction.writes:
        return "it makes a view that a compiler could not follow"
    if not (instruction.writes or instruction.defines or instruction.is_host_read):
        return "it has no result, so a compiler would delete it"
    return None


def _fails_to_trace(instruction: Instruction, unread: Collection[Var]) -> str | None:
    operator = instruction.op.operator
    try:
        interpreter = Interpreter(instruction.reads, list(map(empty_like, instruction.reads)))
        if operator.has_out and not all(
            interpreter.values[var].is_contiguous() for var in instruction.writes
        ):
            return "torch.compile takes only contiguous tensors for `out`"
        interpreter.run(instruction)
    except Exception as error:  # Whatever an operator raises costs that op alone.
        if lacks_cuda(error):  # A dry run without CUDA, which must go by what the trace shows.
            return _DYNAMIC_SHAPE if operator.dynamic_shape and instruction.op.synchronises else None
        if not needs_real_data(error):
            return f"torch cannot trace it: {first_line(error)}"
        if instruction.role == CALL and operator.dynamic_shape:
            return _DYNAMIC_SHAPE
        return "torch cannot trace it without real data"
    for var in instruction.defines:
        if var not in unread and getattr(interpreter.values[var], "shape", None) != var.ref.shape:
            return "torch traces it with another shape than it really returns"
    return None
