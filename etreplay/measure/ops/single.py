"""One op cut out of its step, as a program of its own."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from etreplay.core.dtypes import is_inexact
from etreplay.core.options import Options
from etreplay.core.recorded import leaves
from etreplay.graph.model import COMPUTE, Buffer, Graph, Op, StorageOf, Value
from etreplay.measure.trial import Trial, find_working_program
from etreplay.operators.domains import Between
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program
from etreplay.program.placement import Placement
from etreplay.runtime.inputs import Inputs

_ALIGNMENT = 256  # Bytes. Kernels are chosen by it, so a view keeps its place within that.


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
        graph = replace(self._graph, ops=[_alone(original)], final_waits=[], missing=[], warnings=[])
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
