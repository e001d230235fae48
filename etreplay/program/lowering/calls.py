"""Turning one compute op into an instruction."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from etreplay.core import switches
from etreplay.core.recorded import Packed, leaves, map_leaves, strides_of
from etreplay.graph.model import Buffer, MaybeNumber, Op, StorageOf, Value
from etreplay.operators import rules, traits
from etreplay.operators.domains import Preferably, Saved
from etreplay.operators.resolve import Operators
from etreplay.operators.rules import Substitute
from etreplay.program import library
from etreplay.program.instructions import CALL, Instruction, Storage, Var
from etreplay.program.lowering.arguments import Arguments, Binder, UnusableError, check_dtypes
from etreplay.program.lowering.builder import Builder, Fixes, note_range
from etreplay.program.lowering.contents import Contents
from etreplay.program.lowering.needs import needs_of
from etreplay.torch_private import dispatcher

_RESTRIDED = "the same op, on a copy of its input in the recorded layout"


class Calls:
    def __init__(self, builder: Builder, fixes: Fixes, inferred_dataflow: bool) -> None:
        self._builder, self._fixes = builder, fixes
        self._inferred = inferred_dataflow  # Then no op is known to take the tensors that the original took.
        self._operators, self._binder = Operators(), Binder()
        self._storages: dict[Buffer, Storage] = {}
        self.contents = Contents()
        self.unfilled: set[Buffer] = set()  # Allocations that the step reads before anything writes them.
        self.took_number: set[int] = set()
        self.lost_numbers = 0

    def can_run(self, op: Op) -> bool:
        return op.id not in self._fixes.failed and bool(op.operator.handle or self._substitute(op))

    def leave_undone(self, op: Op) -> None:
        """What it should have written is no longer what the original had."""
        for value in op.writes:
            storage = self._storages.get(value.buffer)
            if storage is not None and self.contents[storage].exact:
                self.contents.forget(storage)

    def add(self, op: Op) -> None:
        """Raises UnusableError if it cannot be called."""
        substitute = self._substitute(op)
        self._check(op, substitute)
        is_certain = not (op.maybe_number or self._inferred or op.node.attr("stand_ins"))
        if op.maybe_number and self._is_number(op, op.maybe_number):
            op = op.with_number()
            self.took_number.add(op.id)
        arguments = Arguments(op, self._builder.placement, lenient=substitute is not None)
        variables, needs_valid_data = self._bind_tensors(op)
        args, kwargs = arguments.split(with_defaults=substitute is not None)
        args = _with_vars(args, variables)
        kwargs = {name: _with_vars(value, variables) for name, value in kwargs.items()}
        packed = (
            [self._builder.packed(each) for each in leaves(args, Packed)]
            if traits.QUANTISED in op.name
            else []
        )
        args = map_leaves(args, Packed, self._builder.packed) if packed else args
        function, overload, args = self._function(op, substitute, args, kwargs)
        reads, writes = [*variables.values(), *packed], [variables[value] for value in op.writes]
        for var in writes:
            var.storage.written = True
        for value, var in variables.items() if op.operator.written else ():
            var.reshaped |= value.reshaped and _reshapes(op, value)
        results, made = self._bind_results(op, variables, self._shape_varies(op, reads, is_certain))
        exact = self.contents.update(
            op, variables, made, arguments.exact and is_certain and not (substitute or packed)
        )
        # Such a view is not the part that the original wrote or read.
        if op.node.attr("stand_ins") and op.operator.view:
            for var in reads:
                self.contents.forget(var.storage)
        self.lost_numbers += arguments.lost_numbers
        call = self._builder.info(op), CALL, function, args, kwargs, results, reads, writes
        self._builder.instructions.append(
            Instruction(*call, overload=overload, needs_valid_data=needs_valid_data, exact=exact)
        )

    def _device_type(self, op: Op) -> str:
        placement = self._builder.placement
        if op.name in traits.PINS_MEMORY:
            return "cpu" if placement.moves_cpu else placement.target.type
        return "cuda" if any(placement(value.ref.device).type == "cuda" for value in op.tensors) else "cpu"

    def _substitute(self, op: Op) -> Substitute | None:
        operator = op.operator
        if operator.refused or operator.equivalent:
            return operator.equivalent.substitute if operator.equivalent and not _refusal(op) else None
        for rule in rules.substitutes_for(operator.name, operator.overload_name, operator.has_out):
            if rule.on in (None, self._device_type(op)) and _applies(rule, op):
                return rule
        return None

    def _check(self, op: Op, substitute: Substitute | None) -> None:
        if op.id in self._fixes.failed:
            raise UnusableError(self._fixes.failed[op.id])
        handle = op.operator.handle
        if substitute is None and handle is None:
            raise UnusableError(_refusal(op) or op.operator.problem or "it is no operator")
        check_dtypes(op)
        if substitute is None and handle is not None and not self._builder.placement.as_recorded:
            device_type = self._device_type(op)
            # A build without CUDA has no CUDA kernels to ask about.
            knowable = device_type == "cpu" or torch.backends.cuda.is_built()
            is_dense = all(value.ref.storage for value in op.reads)
            if knowable and is_dense and op.reads and not dispatcher.has_kernel(handle, device_type):
                raise UnusableError(
                    f"it has no {device_type} kernel; supply a substitute with --import MODULE"
                )

    def _is_number(self, op: Op, operand: MaybeNumber) -> bool:
        """What may be a Python number stays a tensor only where that could reproduce the original."""
        return (
            operand.is_zero_divisor or not self.contents[self._builder.get(operand.value, op).storage].exact
        )

    def _bind_tensors(self, op: Op) -> tuple[dict[Value, Var], bool]:
        needs = needs_of(op, self._operators)
        variables = {value: self._builder.get(value, op) for value in op.reads}
        saved = op.saved or {}
        for value, recorded in saved.items():
            if value not in variables or value.buffer.is_saved_state:
                continue
            note_range(variables[value], recorded)
            if recorded.data and not op.operator.view and not self.contents[variables[value].storage].exact:
                variables[value] = self._builder.prepared(value, Saved(recorded.data), None)
                if value.producer is None and not value.ref.offset:
                    self._builder.rebind(value, variables[value])
        for value, domain in needs:
            if not self.contents.satisfy(variables[value], domain):
                variables[value] = self._builder.prepared(value, domain, saved.get(value))
        if op.id in self._fixes.restrided:
            variables = {value: self._restrided(op, value, var) for value, var in variables.items()}
            self._builder.substituted[op.id] = _RESTRIDED
        for value, var in variables.items():
            self._storages.setdefault(value.buffer, var.storage)
        return variables, any(not isinstance(domain, Preferably) for _, domain in needs)

    def _restrided(self, op: Op, value: Value, var: Var) -> Var:
        if value in op.writes or not value.ref.storage or value.buffer.is_saved_state:
            return var
        copy = self._builder.temporary(var.ref, var.storage)
        self._builder.add_helper(op, library.with_strides, var, list(strides_of(var.ref)), result=copy)
        return copy

    def _function(
        self, op: Op, substitute: Substitute | None, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], dispatcher.Overload | None, list[Any]]:
        """What to call, the overload that this reaches directly, and the positional arguments for it."""
        if substitute:
            self._builder.substituted[op.id] = substitute.by
            return substitute.function, None, args
        handle = op.operator.handle
        assert handle is not None
        if op.operator.reshapes_in_place and any(type(argument) is StorageOf for argument in op.args):
            return library.set_storage, None, args
        if op.name in traits.NEEDS_GRAD_MODE and all(result is not None for result in op.results):
            return library.with_grad_mode, None, [handle, *args]
        function = self._binder.function(op.operator.name, handle, args, kwargs)
        own = op.node.attr("switches")
        if type(own) is dict and self._builder.placement.as_recorded and not op.operator.view:
            function = switches.Switched(switches.among(own), function)
        return function, handle, args

    def _shape_varies(self, op: Op, reads: list[Var], is_certain: bool) -> bool:
        """Whether its results may have other shapes here than in the original, since its data is made up."""
        if not op.operator.dynamic_shape or op.operator.name in traits.SHAPE_FOLLOWS_FROM_RULE:
            return False
        return not (is_certain and all(self.contents[var.storage].exact for var in reads))

    def _bind_results(
        self, op: Op, variables: dict[Value, Var], varies: bool
    ) -> tuple[list[Any], dict[Value, Var]]:
        """All results, and those with new storages. One left unbound becomes an input when it is read."""
        operator = op.operator
        storages = {value.buffer: var.storage for value, var in variables.items()}
        made: dict[Value, Var] = {}
        positions = count()

        def bind(result: Any) -> Any:
            if type(result) is not Value:
                return list(map(bind, result)) if type(result) is list else None
            unusable = (op.id, next(positions)) in self._fixes.unusable_results
            unfilled = result.buffer in self.unfilled and op.allocates(result)
            if result in variables or varies or unusable or unfilled:
                return None
            var = self._builder.define(result, storages.get(result.buffer))
            if result.buffer not in storages:
                made[result] = var
                storages[result.buffer] = self._storages[result.buffer] = var.storage
            return var

        results = bind(op.results)
        returns = operator.live.returns if operator.live else len(results)
        return (results + [None] * returns)[:returns], made


def _refusal(op: Op) -> str | None:
    equivalent, further = op.operator.equivalent, op.args[len(op.operator.names) :]
    return (
        equivalent.refusal(op.call(), any(each.numel for each in leaves(further, Value)))
        if equivalent
        else None
    )


def _applies(rule: Substitute, op: Op) -> bool:
    try:
        return rule.when is None or rule.when(op.call())
    except (LookupError, TypeError, AttributeError):  # The rule knows another schema than the recorded one.
        return False


def _reshapes(op: Op, value: Value) -> bool:
    return any(result.ref.id == value.ref.id and result is not value for result in leaves(op.results, Value))


def _with_vars(argument: Any, variables: dict[Value, Var]) -> Any:
    kind = type(argument)
    if kind is list:
        return [_with_vars(item, variables) for item in argument]
    if kind is StorageOf:
        return variables[argument.value]
    return variables[argument] if kind is Value else argument
