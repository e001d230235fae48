"""The trial run: a checked, untimed step that finds the ops which fail or differ on this machine."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch

from etreplay.core.errors import ReplayError, print_if_debugging
from etreplay.core.progress import progress
from etreplay.core.recorded import map_leaves, strides_of
from etreplay.core.text import first_line
from etreplay.operators import traits
from etreplay.operators.enums import TORCH_DTYPES, name_of
from etreplay.operators.resolve import Operator
from etreplay.program.codegen import Writer
from etreplay.program.inputs import placeholder
from etreplay.program.instructions import CALL, ISSUE, Expected, Instruction, OpInfo, Storage, Var
from etreplay.program.interpreter import Interpreter
from etreplay.program.library import stand_in
from etreplay.program.model import Program
from etreplay.results.model import Mismatch, ScalarRow
from etreplay.runtime.failures import is_fatal
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.timing import synchronize
from etreplay.torch_private.modes import has_dynamic_shape, lacks_cuda, needs_real_data, quiet_failures

_RECORDED_PRECISION = 1e-6


class Failure(NamedTuple):
    """An op that raised."""

    node: int
    reason: str
    had_other_strides: bool  # An argument was not laid out as in the original, which may be the cause.


class WrongResult(NamedTuple):
    """A result with another shape or dtype than recorded. Later ops cannot use it."""

    node: int
    position: int  # Among the op's tensors.
    inner_calls_may_help: bool
    mismatch: Mismatch | None  # None if the difference is to be expected.


@dataclass
class Findings:
    failures: list[Failure] = field(default_factory=list)
    wrong_results: list[WrongResult] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)  # Differences that do not hinder the step.
    scalars: list[ScalarRow] = field(default_factory=list)


def try_program(program: Program, inputs: Inputs, fake: bool = False) -> Findings:
    """Run each op once, with checks. Placeholders stand in after a failure, so one run finds most."""
    if not fake:
        inputs.restore()
    trial = _Trial(program, inputs, fake)
    with warnings.catch_warnings(), quiet_failures():
        warnings.simplefilter("ignore")
        for instruction in progress(program.instructions, "Checking ops", unit="op"):
            trial.run(instruction)
    return trial.findings


class _Trial:
    def __init__(self, program: Program, inputs: Inputs, fake: bool) -> None:
        self._program, self._fake = program, fake
        self._interpreter = Interpreter(program.inputs, inputs.tensors)
        # A GPU reports an op's error only when the host waits. That could deadlock with calls in flight.
        communicates = any(
            each.role == ISSUE and each.function is not stand_in for each in program.instructions
        )
        self._awaited_devices = (
            program.placement.devices if program.on_gpu and not (fake or communicates) else []
        )
        self._tainted: set[Storage] = set()  # They hold placeholders, or what was computed from those.
        self._dynamic: dict[Operator, bool] = {}
        self.findings = Findings()

    def run(self, instruction: Instruction) -> None:
        tainted = bool(self._tainted) and any(var.storage in self._tainted for var in instruction.reads)
        returned = None
        if self._fake or not (tainted and instruction.needs_valid_data):
            try:
                returned = self._call_fake(instruction) if self._fake else self._interpreter.call(instruction)
                synchronize(self._awaited_devices)
            except Exception as error:  # Whatever an operator raises costs that op alone.
                if not (self._fake and needs_real_data(error)):
                    self._failed(instruction, error)
                    tainted = True
        if returned is None:
            returned = map_leaves(instruction.results, Var, _placeholder)
        elif instruction.role == CALL:
            recorded = instruction.op.results
            returned = self._checked(instruction, recorded, instruction.results, returned, count())
            self._note_scalar(instruction, returned)
        if tainted:
            self._tainted.update(var.storage for var in (*instruction.writes, *instruction.defines))
        self._interpreter.finish(instruction, returned)

    def _call_fake(self, instruction: Instruction) -> list[Any] | None:
        """The op's results on fake tensors, or None if it is sound but gives none to go on with."""
        if any(var.storage.packed for var in instruction.reads):  # These have no fake form.
            return None
        try:
            return self._interpreter.call(instruction)
        except RuntimeError as error:
            if not lacks_cuda(error) or not (instruction.overload or instruction.op.operator.equivalent):
                raise
        # Meta tensors can still check the shapes.
        given = self._interpreter.lookup([instruction.args, list(instruction.kwargs.values())])
        args, values = _on_meta(given)
        (instruction.overload or instruction.function)(
            *args, **dict(zip(instruction.kwargs, values, strict=True))
        )
        return None

    def _failed(self, instruction: Instruction, error: Exception) -> None:
        if is_fatal(error) or instruction.communicates:
            where = self._program.describe(instruction.op)
            raise ReplayError(f"{where} failed: {first_line(error)}") from error
        error_at_line = ReplayError(f"in the trial run: {Writer().statements(instruction)[0]}")
        error_at_line.__cause__ = error
        print_if_debugging(error_at_line)
        values = self._interpreter.values
        other_strides = instruction.role == CALL and any(
            var.ref.storage and _strides_differ(values[var], var) for var in instruction.reads
        )
        reason = f"it failed here: {first_line(error)}"
        self.findings.failures.append(Failure(instruction.op.id, reason, other_strides))

    def _checked(
        self, instruction: Instruction, recorded: Any, target: Any, actual: Any, positions: Iterator[int]
    ) -> Any:
        """`actual`, with a placeholder wherever it is not what the trace shows."""
        if type(recorded) is Expected:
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
        self, instruction: Instruction, expected: Expected, target: Var | None, actual: Any, position: int
    ) -> Any:
        op, ref, is_tensor = instruction.op, expected.ref, isinstance(actual, torch.Tensor)
        if target is None:
            return actual
        if is_tensor and expected.is_saved_state and op.id not in self._program.substituted:
            return actual  # Its backward needs this very tensor, whatever size it has here.
        if self._is_dynamic(instruction):  # Even if it has the recorded shape in this step.
            self._tainted.add(target.storage)
            self.findings.wrong_results.append(WrongResult(op.id, position, False, None))
            return _placeholder(target)
        layout = ref.shape, TORCH_DTYPES[ref.dtype]
        if is_tensor and (actual.is_nested or (actual.shape, actual.dtype) == layout):
            comparable = self._program.placement.as_recorded and ref.strides and ref.storage
            if comparable and not self._fake and _strides_differ(actual, target):
                self.findings.mismatches.append(self._mismatch(op, "strides", ref.strides, actual.stride()))
            return actual
        self._tainted.add(target.storage)
        # Another dtype points to autocast inside the op; another shape, to sizes that a composite read.
        may_help = is_tensor and (actual.shape == ref.shape or op.operator.composite)
        mismatch = self._difference(instruction, expected, actual, position)
        self.findings.wrong_results.append(WrongResult(op.id, position, may_help, mismatch))
        return _placeholder(target)

    def _is_dynamic(self, instruction: Instruction) -> bool:
        """Whether a library's op shapes its results by data, as `nms` does. torch's own ops have a tag."""
        op = instruction.op
        if op.name.startswith(traits.ATEN) or instruction.overload is None or instruction.exact:
            return False
        if op.operator not in self._dynamic:
            call = partial(self._interpreter.call, instruction)
            self._dynamic[op.operator] = has_dynamic_shape(instruction.overload, call)
        return self._dynamic[op.operator]

    def _difference(
        self, instruction: Instruction, expected: Expected, actual: Any, position: int
    ) -> Mismatch | None:
        op, ref, program = instruction.op, expected.ref, self._program
        if any(not var.ref.storage for var in instruction.reads):
            return None  # How many elements a sparse tensor holds depends on data.
        # Later results are what a kernel saves for its backward, which is its own affair on each device.
        is_absent = actual is None and op.operator.equivalent is not None
        if (position or is_absent) and (
            self._fake or op.id in program.substituted or not program.placement.as_recorded
        ):
            return None
        shape = list(actual.shape) if isinstance(actual, torch.Tensor) else None
        if shape == list(ref.shape):
            return self._mismatch(op, "dtype", ref.dtype, name_of(actual.dtype))
        return self._mismatch(op, "shape", list(ref.shape), shape)

    def _note_scalar(self, instruction: Instruction, returned: list[Any]) -> None:
        op = instruction.op
        if (
            op.name not in traits.RETURNS_ITEM
            or self._fake
            or not (op.results and isinstance(op.results[0], int | float))
        ):
            return
        recorded, replayed = op.results[0], returned[0]
        self.findings.scalars.append(ScalarRow(self._program.rank, op.id, recorded, replayed))
        low, high = sorted((recorded, recorded * 2))
        nearest = min(high, max(low, replayed)) if op.is_rounded else recorded
        if instruction.exact and not _agree(nearest, replayed, TORCH_DTYPES[instruction.reads[0].ref.dtype]):
            self.findings.mismatches.append(self._mismatch(op, "scalar", recorded, replayed))

    def _mismatch(self, op: OpInfo, what: str, recorded: Any, replayed: Any) -> Mismatch:
        return Mismatch(self._program.rank, op.id, op.name, what, str(recorded), str(replayed))


def _placeholder(var: Var) -> torch.Tensor:
    return placeholder(var.ref, var.storage.device)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return [_on_meta(item) for item in value] if type(value) is list else value


def _strides_differ(tensor: torch.Tensor, var: Var) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return False
    actual, recorded = tensor.stride(), strides_of(var.ref)
    dimensions = zip(var.ref.shape, actual, recorded, strict=False)
    return actual != recorded and any(size > 1 and one != other for size, one, other in dimensions)


def _agree(recorded: float, replayed: float, dtype: torch.dtype) -> bool:
    if not dtype.is_floating_point:
        return recorded == replayed
    # Another thread count or CPU sums in another order.
    tolerance = min(64 * torch.finfo(dtype).eps, 0.02)
    both_nan = math.isnan(recorded) and math.isnan(replayed)
    return both_nan or math.isclose(recorded, replayed, rel_tol=tolerance, abs_tol=_RECORDED_PRECISION)
