"""A step's distinct calls, each with its backward calls, and each cut out as a program of its own."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from etreplay.core.dtypes import is_inexact
from etreplay.core.options import Options
from etreplay.core.recorded import Opaque, Packed, leaves, strides_of
from etreplay.graph.model import COLLECTIVE, COMPUTE, WAIT, Buffer, Graph, Number, Op, StorageOf, Value
from etreplay.measure.trial import Trial, find_working_program
from etreplay.operators import traits
from etreplay.operators.domains import Between
from etreplay.operators.enums import ENUMS
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.placement import Placement
from etreplay.runtime.inputs import Inputs
from etreplay.trace.model import EVALUATE_LABEL, SCOPE_BACKWARD, Node

_SHOWN_ITEMS = 8
_ALIGNMENT = 256  # Bytes. Kernels are chosen by it, so a view keeps its place within that.


@dataclass(eq=False)
class Distinct:
    ops: list[Op]
    backward: Counter[Distinct] = field(default_factory=Counter)

    @property
    def first(self) -> Op:
        return self.ops[0]


def distinct_calls(graph: Graph) -> list[Distinct]:
    """The step's distinct calls, in order of first appearance."""
    by_key: dict[tuple, Distinct] = {}
    of_op: dict[Op, Distinct] = {}
    for op in graph.ops:
        call = of_op[op] = by_key.setdefault(_key(op), Distinct([]))
        call.ops.append(op)
    makers: dict[int, Op] = {}
    for op in graph.ops:
        if op.context.phase != "backward":
            # Ops show the number that autograd will give out next, so the last to show one is who got it.
            makers.update(dict.fromkeys(_sequence_numbers(op.node), op))
        elif forward := makers.get(_backward_number(op.node)):
            of_op[forward].backward[of_op[op]] += 1
    return list(by_key.values())


def communicates(op: Op) -> bool:
    return op.kind in (COLLECTIVE, WAIT) or op.name.startswith(traits.COMMUNICATION)


def _key(op: Op) -> tuple:
    """Results count too: they show whether it copied, and what data did to its shape."""
    buffers: dict[Buffer, int] = {}

    def key(item: Any) -> Any:
        if type(item) is Value:
            ref = item.ref
            return (
                ref.dtype,
                ref.shape,
                strides_of(ref),
                ref.device,
                buffers.setdefault(item.buffer, len(buffers)),
            )
        if type(item) is StorageOf:
            return key(item.value)
        if type(item) is Packed:
            return item._replace(id=0)
        return tuple(map(key, item)) if type(item) is list else repr(item)

    kernel = op.node.attr("kernel_file"), op.node.attr("problem")
    call = key(op.args), key(leaves(op.results, Value))
    return op.name, op.operator.overload_name, op.context.phase, kernel, call


def _sequence_numbers(node: Node) -> list[int]:
    nodes = [node]
    for each in nodes:
        nodes += each.children
    return [each.sequence for each in nodes if each.sequence >= 0]


def _backward_number(node: Node) -> int:
    """Reductions of a gradient hang beside the backward function, under a label that may have no number."""
    label = node.parent
    while label is not None:
        if not label.schema and label.sequence >= 0:
            return label.sequence
        if label.name.startswith(EVALUATE_LABEL):
            return next((child.sequence for child in label.children if child.scope == SCOPE_BACKWARD), -1)
        label = label.parent
    return -1


def arguments_text(op: Op) -> str:
    """Strides are shown unless they are contiguous, and arguments unless they have their default."""
    if communicates(op) or not op.operator.recorded:
        return op.shapes
    shown = []
    for parameter, value in zip(op.operator.recorded, op.args, strict=False):
        if value is None or (parameter.has_default and value == parameter.default):
            continue
        enum = ENUMS.get(parameter.bare_type, {})
        if type(value) is int and value in enum:
            if enum[value] != torch.strided:
                shown.append(f"{parameter.name}={str(enum[value]).removeprefix('torch.')}")
            continue
        is_tensor = any(leaves([value], Value))
        shown.append(_text(value) if is_tensor else f"{parameter.name}={_text(value)}")
    return ", ".join(shown)


def _text(item: Any) -> str:
    if type(item) is Value:
        is_dense = strides_of(item.ref) == strides_of(item.ref._replace(strides=None))
        return repr(item) if is_dense else f"{item!r} strides {list(strides_of(item.ref))}"
    if type(item) is list:
        rest = [f"{len(item) - _SHOWN_ITEMS} more"] if len(item) > _SHOWN_ITEMS else []
        return f"[{', '.join([*map(_text, item[:_SHOWN_ITEMS]), *rest])}]"
    if type(item) is Number:
        return "?" if item.value is None else _text(item.value)
    if type(item) is Packed:
        return f"packed {item.dtype}{list(item.shape)}"
    if type(item) in (Opaque, StorageOf):
        return "?"
    return f"{item:.6g}" if isinstance(item, float) else repr(item)


class SingleOps:
    """Makes programs of one op each. If a trial has `fixes.opened`, the op runs only as its inner calls."""

    def __init__(self, graph: Graph, placement: Placement, options: Options) -> None:
        self._graph, self._placement, self._options = graph, placement, options

    def prepare(self, op: Op) -> Trial:
        trial = self._tried(op)
        if not runs(trial):
            return trial
        for value in op.reads:
            self._take_from_producer(trial, value)
        return trial

    def _tried(self, original: Op) -> Trial:
        ops = [_alone(original)]
        graph = replace(self._graph, ops=ops, final_waits=[], missing=[], warnings=[], memory=None)
        take_state = partial(self._take_saved_state, original)
        return find_working_program(graph, self._placement, self._options, None, adjust_inputs=take_state)

    def _take_saved_state(self, original: Op, program: Program, inputs: Inputs) -> None:
        """Run the forward op for a backward op's saved state, whose size and form only it knows."""
        states = {value.ref.id: value.buffer for value in original.reads if value.buffer.is_saved_state}
        for producer in {buffer.producer for buffer in states.values()}:
            if not producer or not runs(forward := self._tried(producer)) or forward.program.substituted:
                continue
            pairs = zip(producer.results, _returned(forward), strict=False)
            made = {result.buffer: tensor for result, tensor in pairs if type(result) is Value}
            for position, var in enumerate(program.inputs):
                state = made.get(states[var.ref.id]) if var.ref.id in states else None
                if isinstance(state, torch.Tensor):
                    inputs.tensors[position] = state

    def _take_from_producer(self, trial: Trial, value: Value) -> None:
        """Indices and workspaces that a forward kernel saved have a structure that only it can make."""
        producer = value.buffer.producer
        if not producer or producer.kind != COMPUTE or is_inexact(value.dtype) or value.buffer.is_saved_state:
            return
        saved = [
            position
            for position, result in enumerate(producer.results)
            if position and type(result) is Value and result.buffer is value.buffer
        ]
        if not saved or not runs(forward := self._tried(producer)):
            return
        made: Any = next(iter(_returned(forward)[saved[0] :]), None)
        for var, tensor in zip(trial.program.inputs, trial.inputs.tensors, strict=True):
            is_it = var.ref.id == value.ref.id and not var.storage.written and 0 not in tensor.stride()
            if is_it and _suits(made, tensor, var.storage.need):
                tensor.copy_(made)


def runs(trial: Trial) -> bool:
    return not (trial.program.skipped or trial.fixes.opened)


def _returned(trial: Trial) -> list[Any]:
    """Run the op, and give all that it returns."""
    trial.inputs.restore()
    interpreter = Interpreter(trial.program.inputs, trial.inputs.tensors)
    *helpers, call = trial.program.instructions
    for instruction in helpers:
        interpreter.run(instruction)
    return interpreter.call(call)


def _suits(made: Any, tensor: torch.Tensor, need: Any) -> bool:
    if not isinstance(made, torch.Tensor) or (made.shape, made.dtype) != (tensor.shape, tensor.dtype):
        return False
    if not isinstance(need, Between) or not made.numel():
        return need is None
    return need.low <= made.min().item() and (need.high is None or made.max().item() <= need.high)


def _alone(original: Op) -> Op:
    """A copy whose tensors all come from outside, with only the part of each storage that it uses."""
    op = Op(original.node, original.operator, original.context, original.kind, triton=original.triton)
    given = {value.buffer for value in original.reads}
    starts: dict[Buffer, int] = {}
    for value in (*original.reads, *leaves(original.results, Value)):
        start = value.ref.offset * value.ref.itemsize // _ALIGNMENT * _ALIGNMENT
        starts[value.buffer] = min(start, starts.get(value.buffer, start))
    counts_from_start = "storage_offset" in original.operator.names
    buffers = {buffer: Buffer(buffer.dtype, None if buffer in given else op) for buffer in starts}
    for buffer, copy in buffers.items():
        copy.pinned, copy.is_saved_state = buffer.pinned, buffer.is_saved_state
    values: dict[Value, Value] = {}

    def copied(item: Any, producer: Op | None = None) -> Any:
        if type(item) is list:
            return [copied(each, producer) for each in item]
        if type(item) is StorageOf:
            return StorageOf(copied(item.value))
        if type(item) is not Value:
            return item
        if item not in values:
            cut = 0 if counts_from_start else starts[item.buffer] // max(item.ref.itemsize, 1)
            ref = item.ref._replace(offset=item.ref.offset - cut)
            values[item] = Value(ref, buffers[item.buffer], producer, item.reshaped)
        return values[item]

    op.args = copied(original.args)
    op.reads = copied(original.reads)
    op.writes = copied(list(original.writes))
    op.results = copied(original.results, op)
    op.saved = {values[value]: facts for value, facts in (original.saved or {}).items() if value in values}
    if original.maybe_number:
        op.maybe_number = original.maybe_number._replace(value=values[original.maybe_number.value])
    return op
