"""Turning one compute op into an instruction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch

from etreplay.graph.model import Buffer, Number, Op, StorageOf, Value, leaves
from etreplay.operators import rules, traits
from etreplay.operators.domains import Preferably, Saved
from etreplay.operators.resolve import Operators
from etreplay.operators.rules import Substitute
from etreplay.program.arguments import Arguments, UnusableError, check_dtypes
from etreplay.program.binding import Binder
from etreplay.program.contents import Contents
from etreplay.program.model import CALL, GLUE, Fixes, Instruction, Program, Storage, Var, strides_of
from etreplay.program.needs import needs_of
from etreplay.program.variables import Variables, note_range
from etreplay.torch_private import dispatcher

_RESTRIDED = "the same op, on a copy of its input in the recorded layout"


class Calls:
    def __init__(self, program: Program, variables: Variables, fixes: Fixes) -> None:
        self._program, self._variables, self._fixes = program, variables, fixes
        self._operators, self._binder = Operators(), Binder()
        self._storages: dict[Buffer, Storage] = {}
        self.contents = Contents()
        self.unfilled: set[Buffer] = set()

    def can_run(self, op: Op) -> bool:
        return op.id not in self._fixes.failed and bool(op.operator.handle or self._substitute(op))

    def leave_undone(self, op: Op) -> None:
        """What it should have written is no longer what the original had."""
        for value in op.writes:
            storage = self._storages.get(value.buffer)
            if storage is not None and self.contents[storage].exact:
                self.contents.forget(storage)

    def add(self, op: Op) -> None:
        substitute = self._substitute(op)
        self._check(op, substitute)
        trusted = self._settle_doubt(op)
        arguments = Arguments(op, self._program.placement, lenient=substitute is not None)
        variables, guarded = self._bind_tensors(op)
        args, kwargs = arguments.split(with_defaults=substitute is not None)
        args = _with_vars(args, variables)
        kwargs = {name: _with_vars(value, variables) for name, value in kwargs.items()}

        function, overload = self._function(op, substitute, args, kwargs)
        instruction = Instruction(op, CALL, function, args, kwargs, overload=overload, guarded=guarded)
        instruction.reads = list(variables.values())
        instruction.writes = [variables[value] for value in op.writes]
        for var in instruction.writes:
            var.storage.written = True
        for value, var in variables.items():
            var.reshaped |= value.retired and bool(op.operator.written) and _reshapes(op, value)

        made = self._bind_results(instruction, variables, self._shape_varies(instruction, trusted))
        instruction.exact = self.contents.update(
            op, variables, made, arguments.exact and trusted and not substitute
        )
        self._program.lost_numbers += arguments.lost_numbers
        self._program.instructions.append(instruction)

    def _device_type(self, op: Op) -> str:
        placement = self._program.placement
        if op.name in traits.PINS_MEMORY:
            return "cpu" if placement.moves_cpu else placement.target.type
        return "cuda" if any(placement(value.ref.device).type == "cuda" for value in op.tensors) else "cpu"

    def _substitute(self, op: Op) -> Substitute | None:
        operator = op.operator
        if operator.refused:
            return None
        for rule in rules.substitutes_for(operator.name, operator.overload_name, operator.has_out):
            if rule.on in (None, self._device_type(op)) and _applies(rule, op):
                return rule
        return None

    def _check(self, op: Op, substitute: Substitute | None) -> None:
        if op.id in self._fixes.failed:
            raise UnusableError(self._fixes.failed[op.id])
        handle = op.operator.handle
        if substitute is None and handle is None:
            raise UnusableError(op.operator.problem or "it is no operator")
        check_dtypes(op)
        if substitute is None and handle is not None and not self._program.placement.as_recorded:
            device_type = self._device_type(op)
            # A build without CUDA has no CUDA kernels to ask about.
            knowable = device_type == "cpu" or torch.backends.cuda.is_built()
            is_dense = all(value.ref.storage for value in op.reads)
            if knowable and is_dense and op.reads and not dispatcher.has_kernel(handle, device_type):
                raise UnusableError(
                    f"it has no {device_type} kernel; supply a substitute with --import MODULE"
                )

    def _settle_doubt(self, op: Op) -> bool:
        """What may be a Python number stays a tensor only where that could reproduce the original."""
        doubtful = op.doubtful
        if doubtful is None:
            return True
        if not self.contents[self._variables.get(doubtful, op).storage].exact or _may_divide_by_zero(
            op, doubtful
        ):
            op.args = [
                Number(doubtful.dtype, None) if argument is doubtful else argument for argument in op.args
            ]
            op.reads = [value for value in op.reads if value is not doubtful]
            op.doubtful = None
        return False

    def _bind_tensors(self, op: Op) -> tuple[dict[Value, Var], bool]:
        needs = needs_of(op, self._operators)
        variables = {value: self._variables.get(value, op) for value in op.reads}
        facts = op.facts or {}
        for value, recorded in facts.items():
            if value not in variables or value.buffer.is_saved_state:
                continue
            note_range(variables[value], recorded)
            if recorded.data and not op.operator.view and not self.contents[variables[value].storage].exact:
                variables[value] = self._variables.prepared(value, Saved(recorded.data), None)
                if value.producer is None and not value.ref.offset:
                    self._variables.rebind(value, variables[value])
        for value, domain in needs:
            if not self.contents.satisfy(variables[value], domain):
                variables[value] = self._variables.prepared(value, domain, facts.get(value))
        if op.id in self._fixes.restrided:
            variables = {value: self._restrided(op, value, var) for value, var in variables.items()}
            self._program.substituted[op] = _RESTRIDED
        for value, var in variables.items():
            self._storages.setdefault(value.buffer, var.storage)
        return variables, any(not isinstance(domain, Preferably) for _, domain in needs)

    def _restrided(self, op: Op, value: Value, var: Var) -> Var:
        if value in op.writes or not value.ref.storage or value.buffer.is_saved_state:
            return var
        copy = self._variables.temporary(var.ref, var.storage)
        glue = Instruction(
            op, GLUE, with_strides, [var, list(strides_of(var.ref))], results=[copy], reads=[var]
        )
        self._program.instructions.append(glue)
        return copy

    def _function(
        self, op: Op, substitute: Substitute | None, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], dispatcher.Overload | None]:
        if substitute:
            self._program.substituted[op] = substitute.by
            return substitute.function, None
        handle = op.operator.handle
        assert handle is not None
        if op.operator.reshapes_in_place and any(type(argument) is StorageOf for argument in op.args):
            return _set_storage, None
        if op.name in traits.NEEDS_GRAD_MODE and all(result is not None for result in op.results):
            return partial(_with_grad_mode, handle), None
        return self._binder.function(op.operator.name, handle, args, kwargs), handle

    def _shape_varies(self, instruction: Instruction, trusted: bool) -> bool:
        operator = instruction.op.operator
        if not operator.dynamic_shape or operator.name in traits.SHAPE_FOLLOWS_FROM_RULE:
            return False
        return not (trusted and all(self.contents[var.storage].exact for var in instruction.reads))

    def _bind_results(
        self, instruction: Instruction, variables: dict[Value, Var], varies: bool
    ) -> dict[Value, Var]:
        """Returns the results that have new storages. One left unbound becomes an input when it is read."""
        op = instruction.op
        operator = op.operator
        storages = {value.buffer: var.storage for value, var in variables.items()}
        made: dict[Value, Var] = {}
        positions = count()

        def bind(result: Any) -> Any:
            if type(result) is not Value:
                return None
            unusable = (op.id, next(positions)) in self._fixes.unusable_results
            if (
                result in variables
                or varies
                or unusable
                or (result.buffer.producer is op and result.buffer in self.unfilled)
            ):
                return None
            var = self._variables.define(result, storages.get(result.buffer))
            if result.buffer not in storages:
                made[result] = var
                storages[result.buffer] = self._storages[result.buffer] = var.storage
            return var

        results = _mapped(bind, op.results)
        returns = operator.live.returns if operator.live else len(results)
        instruction.results = (results + [None] * returns)[:returns]
        return made


def _mapped(function: Callable[[Any], Any], tree: list[Any]) -> list[Any]:
    return [_mapped(function, item) if type(item) is list else function(item) for item in tree]


def with_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    if list(tensor.stride()) == list(strides) or 0 in strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _with_grad_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return function(*args, **kwargs)


def _set_storage(tensor: torch.Tensor, source: torch.Tensor, *layout: Any) -> torch.Tensor:
    return tensor.set_(source.untyped_storage(), *layout)


def _applies(rule: Substitute, op: Op) -> bool:
    try:
        return rule.when is None or rule.when(op.call())
    except (
        LookupError,
        TypeError,
        AttributeError,
    ):  # The recorded schema is not the one that the rule knows.
        return False


def _reshapes(op: Op, value: Value) -> bool:
    return any(result.ref.id == value.ref.id and result is not value for result in leaves(op.results, Value))


def _may_divide_by_zero(op: Op, operand: Value) -> bool:
    """Whether `operand` is the divisor, and an `item` showed the tensor at its address to be zero."""
    reads = (reader for reader in operand.buffer.readers if reader.operator.reads_on_host)
    return op.args[1] is operand and any(reader.results == [0] for reader in reads)


def _with_vars(argument: Any, variables: dict[Value, Var]) -> Any:
    kind = type(argument)
    if kind is list:
        return [_with_vars(item, variables) for item in argument]
    if kind is StorageOf:
        return variables[argument.value]
    return variables[argument] if kind is Value else argument
