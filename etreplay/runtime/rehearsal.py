"""A checked, untimed run that finds what the trace alone does not show: ops that fail or differ here."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from etreplay.errors import ReplayError
from etreplay.graph.descent import children_compute, inner_ops
from etreplay.graph.model import Op, Value, leaves
from etreplay.operators.dtypes import DTYPES, name_of
from etreplay.operators.resolve import Operators
from etreplay.program.model import CALL, ISSUE, WAIT, Fixes, Instruction, Program, Storage, Var, strides_of
from etreplay.progress import progress
from etreplay.results.model import Mismatch, ScalarRow
from etreplay.runtime.inputs import Inputs, placeholder
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.timing import synchronize
from etreplay.torch_private.fake import needs_real_data, quiet_failures
from etreplay.trace.text import excerpt

_ITEMS = ("aten::item", "aten::_local_scalar_dense")
_RECORDED_PRECISION = 1e-6


@dataclass
class Findings:
    needs_another: bool = False  # It added to the fixes, so the program must be built and rehearsed again.
    mismatches: list[Mismatch] = field(default_factory=list)
    scalars: list[ScalarRow] = field(default_factory=list)


def rehearse(program: Program, inputs: Inputs, fixes: Fixes, fake: bool = False) -> Findings:
    rehearsal = _Rehearsal(program, inputs, fixes, fake)
    with warnings.catch_warnings(), quiet_failures():
        warnings.simplefilter("ignore")
        for instruction in progress(program.instructions, "Checking ops", unit="op"):
            rehearsal.run(instruction)
    return rehearsal.findings


def is_fatal(error: BaseException) -> bool:
    """After these, no other op can be trusted to run."""
    text = str(error)
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError | torch.AcceleratorError)
        or "can't allocate memory" in text
        or "CUDA error" in text
    )


def first_line(error: BaseException) -> str:
    return excerpt(next(iter(str(error).strip().splitlines()), type(error).__name__))


class _Rehearsal:
    def __init__(self, program: Program, inputs: Inputs, fixes: Fixes, fake: bool) -> None:
        self._program, self._fixes, self._fake = program, fixes, fake
        self._interpreter = Interpreter(program.inputs, inputs.tensors)
        self._operators, self._opened_before = Operators(), frozenset(fixes.opened)
        self._rank = program.graph.trace.rank or 0
        # A GPU reports an op's error only when the host waits. That could deadlock with calls in flight.
        is_local = not fake and not any(each.role == ISSUE for each in program.instructions)
        self._awaited_devices = program.placement.devices if is_local else []
        self._tainted: set[Storage] = set()  # They hold placeholders, or what was computed from those.
        self.findings = Findings()

    def run(self, instruction: Instruction) -> None:
        tainted = bool(self._tainted) and any(var.storage in self._tainted for var in instruction.reads)
        returned = None
        if not (tainted and instruction.guarded and not self._fake):
            try:
                returned = self._call_fake(instruction) if self._fake else self._interpreter.call(instruction)
                synchronize(self._awaited_devices)
            except Exception as error:  # Whatever an operator raises costs that op alone.
                if not (self._fake and needs_real_data(error)):
                    self._failed(instruction, error)
                    tainted = True
        if returned is None:
            returned = self._placeholders(instruction.results)
        elif instruction.role == CALL:
            returned = self._checked(
                instruction, instruction.op.results, instruction.results, returned, count()
            )
            self._note_scalar(instruction, returned)
        if tainted:
            self._tainted.update(
                var.storage for var in (*instruction.writes, *leaves(instruction.results, Var))
            )
        self._interpreter.finish(instruction, returned)

    def _call_fake(self, instruction: Instruction) -> list[Any] | None:
        """None if the op is sound, but there are no results to go on with."""
        try:
            return self._interpreter.call(instruction)
        except RuntimeError as error:
            if "not linked with support for cuda" not in str(error) or instruction.overload is None:
                raise
        # Some calls ask for the device's driver even when it is fake. Meta tensors check their shapes.
        given = self._interpreter.lookup([instruction.args, list(instruction.kwargs.values())])
        args, values = _on_meta(given)
        instruction.overload(*args, **dict(zip(instruction.kwargs, values, strict=True)))
        return None

    def _failed(self, instruction: Instruction, error: Exception) -> None:
        op, fixes = instruction.op, self._fixes
        if is_fatal(error) or instruction.role in (ISSUE, WAIT):
            raise ReplayError(f"{self._program.describe(op)} failed: {first_line(error)}") from error
        self.findings.needs_another = True
        values = self._interpreter.values
        misshapen = any(var.ref.storage and _strides_differ(values[var], var) for var in instruction.reads)
        if misshapen and op.id not in fixes.restrided and instruction.role == CALL:
            fixes.restrided.add(op.id)
        elif not self._open(op):
            fixes.failed.setdefault(op.id, f"it failed here: {first_line(error)}")

    def _open(self, op: Op) -> bool:
        if op.id in self._opened_before or op in self._program.substituted or not inner_ops(op.node):
            return False
        if not (op.operator.composite or children_compute(op.node, op.operator, self._operators)):
            return False
        self._fixes.opened.add(op.id)
        self.findings.needs_another = True
        return True

    def _checked(
        self, instruction: Instruction, recorded: Any, target: Any, actual: Any, positions: Iterator[int]
    ) -> Any:
        """`actual`, with a placeholder wherever it is not what the trace shows."""
        if type(recorded) is Value:
            return self._checked_tensor(instruction, recorded, target, actual, next(positions))
        if type(recorded) is not list or type(target) is not list:
            return actual
        items = list(actual) if isinstance(actual, list | tuple) else []
        if len(items) != len(target):
            items = [None] * len(target)
        checked = [
            self._checked(instruction, *each, positions)
            for each in zip(recorded, target, items, strict=False)
        ]
        return checked + items[len(checked) :]

    def _checked_tensor(
        self, instruction: Instruction, value: Value, target: Any, actual: Any, position: int
    ) -> Any:
        op = instruction.op
        is_tensor = isinstance(actual, torch.Tensor)
        if is_tensor and value.buffer.is_saved_state and op not in self._program.substituted:
            return actual  # Its backward needs this very tensor, whatever size it has here.
        if is_tensor and (
            actual.is_nested or (actual.shape == value.shape and actual.dtype == DTYPES[value.dtype])
        ):
            comparable = self._program.placement.as_recorded and value.strides and not self._fake
            if comparable and target and value.ref.storage and _strides_differ(actual, target):
                self.findings.mismatches.append(self._mismatch(op, "strides", value.strides, actual.stride()))
            return actual
        if target is None:
            return actual
        self.findings.needs_another = True
        self._tainted.add(target.storage)
        # Another dtype points to autocast inside the op; another shape, to sizes that a composite read.
        may_open = is_tensor and (actual.shape == value.shape or op.operator.composite)
        if not (may_open and self._open(op)):
            self._fixes.unusable_results.add((op.id, position))
            self._note_unusable(op, value, actual, position)
        return placeholder(target.ref, target.storage.device)

    def _note_unusable(self, op: Op, value: Value, actual: Any, position: int) -> None:
        if any(not value.ref.storage for value in op.reads):
            return  # How many elements a sparse tensor holds depends on data.
        # Later results are what a kernel saves for its backward, which is its own affair on each device.
        if position and (
            self._fake or op in self._program.substituted or not self._program.placement.as_recorded
        ):
            return
        if isinstance(actual, torch.Tensor) and actual.shape == value.shape:
            self._fixes.mismatches.append(self._mismatch(op, "dtype", value.dtype, name_of(actual.dtype)))
        else:
            shape = list(actual.shape) if isinstance(actual, torch.Tensor) else None
            self._fixes.mismatches.append(self._mismatch(op, "shape", list(value.shape), shape))

    def _note_scalar(self, instruction: Instruction, returned: list[Any]) -> None:
        op = instruction.op
        if (
            op.name not in _ITEMS
            or self._fake
            or not op.results
            or not isinstance(op.results[0], int | float)
        ):
            return
        recorded, replayed = op.results[0], returned[0]
        self.findings.scalars.append(ScalarRow(self._rank, op.id, recorded, replayed))
        if instruction.exact and not _agree(recorded, replayed, DTYPES[op.reads[0].dtype]):
            self.findings.mismatches.append(self._mismatch(op, "scalar", recorded, replayed))

    def _mismatch(self, op: Op, what: str, recorded: Any, replayed: Any) -> Mismatch:
        return Mismatch(self._rank, op.id, op.name, what, str(recorded), str(replayed))

    def _placeholders(self, target: Any) -> Any:
        if type(target) is list:
            return [self._placeholders(item) for item in target]
        return placeholder(target.ref, target.storage.device) if target else None


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return [_on_meta(item) for item in value] if type(value) is list else value


def _strides_differ(tensor: torch.Tensor, var: Var) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return False
    pairs = zip(var.ref.shape, tensor.stride(), strides_of(var.ref), strict=False)
    return any(size > 1 and actual != recorded for size, actual, recorded in pairs)


def _agree(recorded: float, replayed: float, dtype: torch.dtype) -> bool:
    if not dtype.is_floating_point:
        return recorded == replayed
    # Another thread count or CPU sums in another order.
    tolerance = min(64 * torch.finfo(dtype).eps, 0.02)
    both_nan = math.isnan(recorded) and math.isnan(replayed)
    return both_nan or math.isclose(recorded, replayed, rel_tol=tolerance, abs_tol=_RECORDED_PRECISION)
