"""One op cut out of its step, as a program of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from etreplay.graph.model import COMPUTE, Buffer, Graph, Op, StorageOf, Value, leaves
from etreplay.operators.domains import Between
from etreplay.operators.dtypes import is_inexact, name_of
from etreplay.program.build import build_program
from etreplay.program.lifetimes import plan_memory
from etreplay.program.model import Fixes, Program, strides_of
from etreplay.program.placement import Placement
from etreplay.runtime import machine
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.interpreter import Interpreter
from etreplay.runtime.rehearsal import rehearse
from etreplay.trace.model import TensorRef

_ALIGNMENT = 256  # Bytes. Kernels are chosen by it, so a view keeps its place within that.
_MOST_REHEARSALS = 8


@dataclass
class Single:
    op: Op
    program: Program
    inputs: Inputs
    fixes: Fixes

    @property
    def skipped(self) -> str | None:
        return self.program.skipped.get(self.op)

    def run(self) -> list[Any]:
        """What it returns."""
        self.inputs.restore()
        interpreter = Interpreter(self.program.inputs, self.inputs.tensors)
        *glue, call = self.program.instructions
        for instruction in glue:
            interpreter.run(instruction)
        return interpreter.call(call)


class Cutter:
    def __init__(self, graph: Graph, placement: Placement, seed: int, knows_results: bool) -> None:
        """Without `knows_results`, as for a Kineto profile, each op is run once to find them."""
        self._graph, self._placement, self._seed, self._knows_results = graph, placement, seed, knows_results

    def cut(self, op: Op) -> Single:
        single = self._rehearsed(op)
        if single.skipped or single.fixes.opened:
            return single
        if not self._knows_results:
            results = _results_of(op, single)
            del single
            return self._rehearsed(op, results)
        for value in op.reads:
            self._take_from_producer(single, value)
        return single

    def _rehearsed(self, original: Op, results: list[Any] | None = None) -> Single:
        fixes = Fixes()
        for _ in range(_MOST_REHEARSALS):
            single = self._built(_alone(original, results), fixes)
            self._take_saved_state(single, original)
            if not rehearse(single.program, single.inputs, fixes).needs_another or fixes.opened:
                return single
            del single
        fixes.failed.setdefault(original.id, "its results kept differing from the recorded ones")
        return self._built(_alone(original, results), fixes)

    def _built(self, op: Op, fixes: Fixes) -> Single:
        graph = replace(self._graph, ops=[op], final_waits=[], missing=[], warnings=[])
        program = build_program(graph, self._placement, fixes)
        machine.check_fits(program, plan_memory(program))
        inputs = Inputs(program, self._seed)
        inputs.restore()
        return Single(op, program, inputs, fixes)

    def _take_saved_state(self, single: Single, original: Op) -> None:
        """Only the forward kernel knows the size and the form that its backward expects here."""
        states = {value.ref.id: value.buffer for value in original.reads if value.buffer.is_saved_state}
        for producer in {buffer.producer for buffer in states.values()}:
            if not producer or (maker := self._rehearsed(producer)).skipped or maker.fixes.opened:
                continue
            pairs = zip(producer.results, maker.run(), strict=False)
            made = {result.buffer: tensor for result, tensor in pairs if type(result) is Value}
            for position, var in enumerate(single.program.inputs):
                state = made.get(states[var.ref.id]) if var.ref.id in states else None
                if isinstance(state, torch.Tensor) and not maker.program.substituted:
                    single.inputs.tensors[position] = state

    def _take_from_producer(self, single: Single, value: Value) -> None:
        """Indices and workspaces that a forward kernel saved have a structure that only it can make."""
        producer = value.buffer.producer
        if (
            producer is None
            or producer.kind != COMPUTE
            or is_inexact(value.dtype)
            or value.buffer.is_saved_state
        ):
            return
        saved = [
            position
            for position, result in enumerate(producer.results)
            if position and type(result) is Value and result.buffer is value.buffer
        ]
        if not saved or (maker := self._rehearsed(producer)).skipped:
            return
        made: Any = next(iter(maker.run()[saved[0] :]), None) if not maker.fixes.opened else None
        for var, tensor in zip(single.program.inputs, single.inputs.tensors, strict=True):
            is_it = var.ref.id == value.ref.id and not var.storage.written and 0 not in tensor.stride()
            if is_it and _suits(made, tensor, var.storage.need):
                tensor.copy_(made)


def _suits(made: Any, tensor: torch.Tensor, need: Any) -> bool:
    if not isinstance(made, torch.Tensor) or (made.shape, made.dtype) != (tensor.shape, tensor.dtype):
        return False
    if not isinstance(need, Between) or not made.numel():
        return need is None
    return need.low <= made.min().item() and (need.high is None or made.max().item() <= need.high)


def _alone(original: Op, results: list[Any] | None) -> Op:
    """A copy whose tensors all come from outside, with only the part of each storage that it uses."""
    op = Op(original.node, original.operator, original.context, original.kind)
    results = original.results if results is None else results
    given = {value.buffer for value in original.reads}
    starts: dict[Buffer, int] = {}
    for value in (*original.reads, *leaves(results, Value)):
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
            values[item] = Value(ref, buffers[item.buffer], producer)
            values[item].retired = item.retired
        return values[item]

    op.args, op.reads, op.writes = (
        copied(original.args),
        copied(original.reads),
        copied(list(original.writes)),
    )
    op.results = copied(results, op)
    op.facts = {values[value]: facts for value, facts in (original.facts or {}).items() if value in values}
    op.doubtful = values.get(original.doubtful) if original.doubtful else None
    return op


def _results_of(original: Op, single: Single) -> list[Any]:
    """What the op returns here, as a trace would have shown it."""
    returned = single.run()
    by_id = {value.ref.id: value for value in original.reads}
    given = {
        tensor.untyped_storage().data_ptr(): (by_id[var.ref.id], tensor)
        for var, tensor in zip(single.program.inputs, single.inputs.tensors, strict=True)
        if tensor.numel() and var.ref.id in by_id
    }
    device = next((value.ref.device for value in original.reads), None) or original.call().get("device")
    ids = count(-1, -1)

    def described(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(described, item))
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_nested:
            return None
        base, tensor = given.get(item.untyped_storage().data_ptr(), (None, None))
        shape, strides, dtype = tuple(item.shape), item.stride(), name_of(item.dtype)
        if base and item is tensor and (shape, strides) == (base.shape, strides_of(base.ref)):
            return base
        id = base.ref.id if base and item is tensor else next(ids)
        place = int(item.storage_offset()), item.numel(), item.itemsize
        where = "cpu" if item.is_cpu and single.program.placement.as_recorded else device or "cpu"
        ref = TensorRef(id, base.ref.storage if base else id, *place, where, dtype, shape, strides)
        if base and item is tensor:
            base.retired = True
        return Value(ref, base.buffer if base else Buffer(dtype, original), original)

    return described(returned)
