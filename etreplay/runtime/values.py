"""Checking a mode's values against eager mode's, with a run in float64 as the yardstick."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from etreplay.core.recorded import strides_of
from etreplay.operators import traits
from etreplay.operators.enums import TORCH_DTYPES
from etreplay.program.instructions import CALL, ISSUE, WAIT, Instruction, Storage, Var
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.passes import SIMPLIFY, run_passes
from etreplay.program.passes.frees import free_dead_tensors
from etreplay.program.views import Views, resized
from etreplay.results.model import Mismatch
from etreplay.runtime.failures import is_fatal
from etreplay.runtime.inputs import Inputs
from etreplay.torch_private.recording import without_cpp_warnings

# How many times eager's own error is still as good, and the share of a tensor's size that is always allowed.
_TIMES_EAGERS_ERROR = 4
_ROUNDINGS_ALLOWED, _MOST_ALLOWED = 256, 0.02
# Near a tie, rounding decides an index or a comparison.
_SHARE_OF_TIES = 1e-3
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}


def with_final_results(program: Program) -> Program:
    """The program, now returning what the step computes besides its updated inputs."""
    simple = run_passes(program, SIMPLIFY).instructions
    views, changing = Views(simple), resized(simple)
    found = [var for var, writer in views.unread().items() if not _is_saved_state(var, writer)]
    host_reads = (each for each in program.instructions if each.is_host_read)
    found += [views.root(var) for each in host_reads for var in each.reads if not var.storage.is_input]
    outputs = [var for var in dict.fromkeys(found) if var.is_plain and var not in changing]
    return free_dead_tensors(replace(program, outputs=outputs))


def check_values(
    program: Program, inputs: Inputs, run: Callable[[Sequence[Any]], list[Any]], release: Callable[[], None]
) -> tuple[int, list[Mismatch]]:
    """How many tensors could be compared, and those that are off. `run` is another mode's `program`.

    `release` frees that mode's memory, beside which the other runs may not fit.
    """
    simple = run_passes(program, SIMPLIFY).instructions
    views, changing = Views(simple), resized(simple)
    writers = {views.root(var): each.op for each in views.others for var in (*each.defines, *each.writes)}
    updated = [var for var in program.inputs if var in writers and var.is_plain and var not in changing]

    inputs.restore()
    aliases = _aliases(dict(zip(program.inputs, inputs.tensors, strict=True)), updated)
    actual = _copies(aliases | dict(zip(program.outputs, run(inputs.tensors), strict=True)))
    release()
    inputs.restore()
    eager = _reference(program, Interpreter(program.inputs, inputs.tensors), updated)
    inputs.restore()
    try:
        with without_cpp_warnings():
            precise = _reference(program, Float64Interpreter(program.inputs, inputs.tensors), updated)
    except torch.OutOfMemoryError:  # It takes twice the memory or more.
        precise = eager

    compared, mismatches = 0, []
    for var, tensor in actual.items():
        known = precise[var].shape == eager[var].shape
        verdict = _judge(tensor, eager[var], precise[var] if known else eager[var])
        if verdict is not None:
            compared += 1
        if verdict:
            mismatches.append(Mismatch(program.rank, writers[var].id, writers[var].name, "value", *verdict))
    return compared, sorted(mismatches, key=lambda mismatch: mismatch.node or 0)


def _is_saved_state(var: Var, writer: Instruction) -> bool:
    name = writer.op.name
    is_forward = not writer.writes and traits.BACKWARD not in name
    return is_forward and bool(traits.SAVES_STATE.search(name)) and var not in writer.defines[:1]


def _reference(program: Program, interpreter: Interpreter, updated: list[Var]) -> dict[Var, torch.Tensor]:
    aliases, outputs = _aliases(interpreter.values, updated), set(program.outputs)
    for instruction in program.instructions:
        interpreter.run(instruction)
        aliases |= _aliases(interpreter.values, [var for var in instruction.defines if var in outputs])
    return _copies(aliases)


def _aliases(values: dict[Var, Any], wanted: list[Var]) -> dict[Var, torch.Tensor]:
    """Views of these values, which follow later writes but not a later transposition in place."""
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


class Float64Interpreter(Interpreter):
    """An op that cannot run in float64 runs as recorded, on rounded copies of its arguments."""

    def __init__(self, inputs: Sequence[Var], tensors: Sequence[Any]) -> None:
        mixed = {var.storage for var in inputs if var.ref.dtype != var.storage.dtype}
        wide: dict[Storage, torch.Tensor] = {}
        widened = []
        for var, tensor in zip(inputs, tensors, strict=True):
            is_narrow = isinstance(tensor, torch.Tensor) and tensor.dtype in _WIDER  # Or packed weights.
            if is_narrow and tensor.numel() and var.is_plain and var.storage not in mixed:
                if var.storage not in wide:
                    length = tensor.untyped_storage().nbytes() // tensor.itemsize
                    wide[var.storage] = _widened(tensor.as_strided((length,), (1,), 0))
                tensor = wide[var.storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            widened.append(tensor)
        super().__init__(inputs, widened)
        self._in_flight: dict[Var, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def call(self, instruction: Instruction) -> list[Any]:
        if instruction.role == WAIT:
            super().call(instruction)
            for handle in instruction.args:
                _copy_back(self._in_flight.pop(handle))
            return []
        if _needs_recorded_dtypes(instruction):
            return self._as_recorded(instruction)
        args = list(map(_wider, instruction.args))
        kwargs = {name: _wider(value) for name, value in instruction.kwargs.items()}
        try:
            returned = super().call(replace(instruction, args=args, kwargs=kwargs))
        except Exception as error:  # Each operator refuses a dtype in its own way.
            if is_fatal(error):
                raise
            return self._as_recorded(instruction)
        returned = _widened(returned)
        if instruction.op.name in traits.ALLOCATES and returned and returned[0].is_floating_point():
            returned[0].fill_(torch.nan)
        return returned

    def _as_recorded(self, instruction: Instruction) -> list[Any]:
        variables = list(dict.fromkeys(instruction.reads))
        tensors = [
            _narrowed(value, var) if isinstance(value := self.values[var], torch.Tensor) else value
            for var in variables
        ]
        narrow = Interpreter(variables, tensors)
        returned = narrow.call(instruction)
        written = [(self.values[var], narrow.values[var]) for var in instruction.writes]
        if instruction.role == ISSUE:
            self._in_flight[instruction.results[0]] = written
            return returned
        _copy_back(written)
        return _widened(returned)


def _needs_recorded_dtypes(instruction: Instruction) -> bool:
    """Random numbers depend on the dtype, and other ranks expect the recorded one."""
    if instruction.role != CALL:
        return instruction.role == ISSUE
    name = instruction.op.name
    if not name.startswith(traits.ATEN) or traits.FIXED_PRECISION.search(name):
        return True
    return instruction.draws_random_numbers or instruction.overload is torch.ops.aten.view.dtype


def _narrowed(tensor: torch.Tensor, var: Var) -> torch.Tensor:
    """Triton and attention rely on the recorded strides, and `to` would close the gaps between rows."""
    dtype, strides = TORCH_DTYPES[var.ref.dtype], strides_of(var.ref)
    keeps_strides = var.is_plain and var.ref.strides is not None and tensor.shape == var.ref.shape
    if not keeps_strides or (tensor.dtype == dtype and tensor.stride() == tuple(strides)):
        return tensor.to(dtype)
    return _copy(tensor.new_empty_strided(tensor.shape, strides, dtype=dtype), tensor)


def _copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Unlike `copy_`, it can write to an expanded tensor."""
    once = (
        tuple(slice(None if stride else 1) for stride in target.stride())
        if target.layout == torch.strided
        else ()
    )
    (target[once] if once else target).copy_(source[once] if once else source)
    return target


def _copy_back(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for wide, narrow in pairs:
        if wide is not narrow:
            _copy(wide if wide.shape == narrow.shape else wide.resize_(narrow.shape), narrow)


def _wider(argument: Any) -> Any:
    return _WIDER.get(argument, argument) if isinstance(argument, torch.dtype) else argument


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    return (
        value.to(_WIDER[value.dtype]) if isinstance(value, torch.Tensor) and value.dtype in _WIDER else value
    )
