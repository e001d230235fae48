"""Recovering values from recycled ids, and edges from the hazards on their storage."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from etreplay.core.dtypes import NUMBER_DTYPES, is_inexact
from etreplay.core.hazards import READ_AFTER_WRITE, Hazards
from etreplay.core.recorded import Opaque, TensorRef, extent, leaves
from etreplay.graph.model import Buffer, MaybeNumber, Number, Op, StorageOf, Value
from etreplay.operators import traits

_VIEW = slice(1, 9)  # Of a TensorRef: from its storage to its strides.
_VIEW_LESS_STRIDES = slice(1, 8)
_WIDEST = ("float64", "complex128")
_STORAGE = Opaque("Storage")


class Dataflow:
    """Walks ops in issue order, and replaces each recorded tensor with the value that it was."""

    def __init__(self, renewals: Iterable[tuple[int, int]] = ()) -> None:
        """`renewals` are in order: after which node memory was allocated, and under which storage id."""
        self._renewals, self._previous = deque(renewals), list[Value]()
        self._buffers: dict[Any, Buffer] = {}  # The latest one at each address.
        self._objects: dict[int, Value] = {}  # The latest one with each tensor id.
        self._views: dict[Buffer, dict[tuple, Value]] = defaultdict(dict)  # The first value of each layout.
        self._last_result: dict[Buffer, Value] = {}
        self.hazards: Hazards[Op] = Hazards()

    def add(self, op: Op) -> None:
        self._forget_renewed(op)
        operator, recorded = op.operator, op.args
        if operator.takes_numbers:
            recorded = self._with_numbers(op, recorded)
        elif operator.name == traits.LIFT_FRESH:
            self._forget_stale(recorded)
        op.args = self.resolve(op, recorded)
        if operator.reshapes_in_place and _STORAGE in op.args:
            self._bind_storage(op)
        elif operator.name in traits.READS_SAVED_STATE:
            _link_saved_state(op)
        made: dict[Any, Buffer] = {}
        if op.results:
            op.results = self._define(op, op.results, made)
        self._add_edges(op, made.values())
        self._previous = leaves(op.results, Value) if self._renewals else []
        for value in op.writes if op.node.attr("allocates") else ():  # Compiled code did, just before it.
            value.buffer.producer, value.buffer.blank_elements = op, extent(value.ref)

    def _forget_renewed(self, op: Op) -> None:
        """Unless the op before allocated it, what had that address is gone."""
        while self._renewals and self._renewals[0][0] < op.id:
            storage = self._renewals.popleft()[1]
            if not any(value.buffer is self._buffers.get(storage) for value in self._previous):
                self._buffers.pop(storage, None)

    def leave_out(self, op: Op) -> None:
        """What an op outside the selection allocates comes from outside, whoever had the address before."""
        given = {ref.storage for ref in leaves(op.args, TensorRef)}
        for ref in leaves(op.results, TensorRef):
            if ref.storage not in given:
                self._buffers.pop(_address(ref), None)

    def resolve(self, op: Op, arguments: list[Any]) -> list[Any]:
        resolved = arguments.copy()
        for position, argument in enumerate(arguments):
            kind = type(argument)
            if kind is TensorRef:
                value = resolved[position] = self._known(argument) or self._not_from_an_op(argument)
                op.reads.append(value)
                if argument.range or argument.data:
                    op.saved = op.saved or {}
                    op.saved[value] = argument
            elif kind is list and argument and type(argument[0]) is not int:
                resolved[position] = self.resolve(op, argument)
        return resolved

    def _known(self, ref: TensorRef) -> Value | None:
        value = self._objects.get(ref.id)
        if value is None or value.reshaped:
            return None
        seen = value.ref
        same = seen[_VIEW] == ref[_VIEW] or (
            seen[_VIEW_LESS_STRIDES] == ref[_VIEW_LESS_STRIDES] and not (seen.strides and ref.strides)
        )
        return value if same and self._buffers.get(_address(ref)) is value.buffer else None

    def _not_from_an_op(self, ref: TensorRef) -> Value:
        """A tensor object that no selected op returned: an input, or a view that autograd saved."""
        address = _address(ref)
        buffer = self._buffers.get(address)
        value = self._views[buffer].get(_layout(ref)) if buffer else None
        if value is None:
            if buffer is None or not self._can_hold(buffer, ref):
                buffer = self._buffers[address] = Buffer(ref.dtype, None)
            value = self._views[buffer][_layout(ref)] = Value(ref, buffer, None)
        self._objects[ref.id] = value
        return value

    def _with_numbers(self, op: Op, recorded: list[Any]) -> list[Any]:
        arguments = recorded
        for position, ref in enumerate(recorded[:2]):
            is_scalar = type(ref) is TensorRef and not ref.shape
            if not (is_scalar and ref.dtype in NUMBER_DTYPES and ref.device == "cpu"):
                continue
            if position not in op.operator.written and self._is_number(op, ref, recorded[1 - position]):
                arguments = [*arguments[:position], Number(ref.dtype, ref.number), *arguments[position + 1 :]]
                self._buffers.pop(ref.storage, None)
        return arguments

    def _is_number(self, op: Op, ref: TensorRef, other: Any) -> bool:
        """A Python number is written as a 0-dim tensor, often at the address of one that has just died."""
        if ref.number is not None:
            return True
        result = op.results[0] if op.results else None
        if type(other) is TensorRef and type(result) is TensorRef and not op.operator.written:
            if ref.dtype in _WIDEST and result.dtype in _WIDEST and other.dtype not in _WIDEST:
                return False  # Only a tensor widens the result so far.
            other_decides = other.shape and is_inexact(other.dtype)
            if ref.dtype in _WIDEST and result.dtype not in _WIDEST and not other_decides:
                return True
        value = self._known(ref)
        if value is None:
            buffer = self._buffers.get(ref.storage)
            is_saved = buffer and op.context.phase == "backward" and _layout(ref) in self._views[buffer]
            return not (is_saved or ref.offset)
        if host_reads := [each for each in self.hazards.readers(value.buffer) if each.operator.reads_on_host]:
            was_zero = any(reader.results == [0] for reader in host_reads)
            op.maybe_number = MaybeNumber(value, was_zero and op.args[1] is ref)
        return False

    def _forget_stale(self, recorded: list[Any]) -> None:
        """`lift_fresh` announces a tensor made from Python data, which an `empty` may have just allocated."""
        for ref in leaves(recorded, TensorRef):
            buffer = self._buffers.get(_address(ref))
            is_new = buffer and buffer.producer and not self.hazards.readers(buffer) and self._known(ref)
            if buffer and not (is_new and buffer.producer and buffer.producer.name in traits.HOLDS_NEW_DATA):
                del self._buffers[_address(ref)]

    def _bind_storage(self, op: Op) -> None:
        """The trace keeps nothing of the argument of `set_`, but its result is a view of that storage."""
        for ref in leaves(op.results, TensorRef):
            buffer = self._buffers.get(ref.storage)
            if buffer and buffer.producer and "DataLoader" in "".join(op.context.scope):
                del self._buffers[ref.storage]
            value = self._not_from_an_op(ref)
            op.reads.append(value)
            op.args[op.args.index(_STORAGE)] = StorageOf(value)
            return

    def _add_edges(self, op: Op, made: Iterable[Buffer]) -> None:
        operator, after = op.operator, op.after
        for value in op.reads:
            if producer := value.producer or value.buffer.producer:
                after[producer] = READ_AFTER_WRITE
        if operator.reshapes_in_place or (operator.view and not made):
            self.hazards.add(op, (), made)  # It touches no contents.
            return
        if operator.written or operator.name in traits.HAS_HIDDEN_WRITES:
            op.writes = leaves(_written_arguments(op), Value)
            made = [*made, *(value.buffer for value in op.writes)]
        for earlier, hazard in self.hazards.add(op, [value.buffer for value in op.reads], made).items():
            after.setdefault(earlier, hazard)

    def _define(self, op: Op, results: list[Any], made: dict[Any, Buffer]) -> list[Any]:
        defined = results.copy()
        for position, result in enumerate(results):
            if type(result) is TensorRef:
                defined[position] = self._result(op, result, made)
            elif type(result) is list:
                defined[position] = self._define(op, result, made)
        return defined

    def _result(self, op: Op, ref: TensorRef, made: dict[Any, Buffer]) -> Value:
        address = _address(ref)
        buffer = self._buffers.get(address)
        # Arguments are alive during the call, so a result with one of their ids really is that argument.
        same_object = self._objects.get(ref.id)
        if same_object is not None and same_object in op.reads:
            unchanged = same_object.buffer is buffer and same_object.ref[_VIEW] == ref[_VIEW]
            # Without strides, transposing a square matrix in place would look like no change.
            if unchanged and (ref.strides is not None or op.name not in traits.RESTRIDES_IN_PLACE):
                return same_object
            if op.operator.written:
                self._mark_reshaped(same_object)
        if buffer is None or not (made.get(address) is buffer or _is_read(op, buffer)):
            buffer = made[address] = self._buffers[address] = Buffer(ref.dtype, op)
        value = self._objects[ref.id] = self._last_result[buffer] = Value(ref, buffer, op)
        self._views[buffer].setdefault(_layout(ref), value)
        return value

    def _mark_reshaped(self, value: Value) -> None:
        value.reshaped = True
        if self._views[value.buffer].get(_layout(value.ref)) is value:
            del self._views[value.buffer][_layout(value.ref)]

    def _can_hold(self, buffer: Buffer, ref: TensorRef) -> bool:
        """Whether `ref` can be a view of the buffer, and not of a later one at the same address."""
        if buffer.dtype != ref.dtype or not ref.numel or not ref.storage:
            return False
        if buffer.producer is None:
            return True
        last = self._last_result.get(buffer)
        if last is None or last.reshaped or last.dtype != ref.dtype:
            return False
        first = next(iter(self._views[buffer].values()), last)
        return extent(ref) <= max(extent(first.ref), extent(last.ref))


def _link_saved_state(op: Op) -> None:
    """State that was empty in the original has no address to know it by, and need not be empty here."""
    beside, positions = traits.READS_SAVED_STATE[op.operator.name]
    call = op.call()
    forward = call[beside].buffer.producer if type(call.get(beside)) is Value else None
    for name, position in positions.items():
        state = call.get(name)
        if type(state) is not Value:
            continue
        made = forward.results[position] if forward and position < len(forward.results) else None
        if type(made) is Value and not (state.numel or made.numel):
            op.args[op.operator.names.index(name)] = op.reads[op.reads.index(state)] = state = made
        state.buffer.is_saved_state = True


def _written_arguments(op: Op) -> list[Any]:
    written = [op.args[position] for position in op.operator.written if position < len(op.args)]
    if op.operator.name in traits.HAS_HIDDEN_WRITES:
        call = op.call()
        written += [call.get(name) for name in traits.hidden_writes(call.name, call)]
    return written


def _is_read(op: Op, buffer: Buffer) -> bool:
    for value in op.reads:  # noqa: SIM110 - any() with a generator costs several times as much here.
        if value.buffer is buffer:
            return True
    return False


def _address(ref: TensorRef) -> Any:
    """A key for the tensor's memory.

    Empty, sparse and meta tensors share one storage id, so their object id is used.
    """
    return ref.storage if ref.numel and ref.storage and ref.device != "meta" else (ref.id,)


def _layout(ref: TensorRef) -> tuple[Any, ...]:
    return ref.offset, ref.dtype, ref.shape, ref.strides
