"""What lowering works with: the program under construction, and the fixes that trial runs called for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from etreplay.core.recorded import MemoryKind, Packed, TensorRef, extent, map_leaves, strides_of
from etreplay.graph.model import KERNEL, WAIT, Buffer, Op, Value
from etreplay.graph.work import why_it_may_synchronise
from etreplay.operators import traits
from etreplay.operators.domains import Between, Domain, hull
from etreplay.program.instructions import Expected, Instruction, OpInfo, Storage, Var, helper
from etreplay.program.placement import CPU, Placement
from etreplay.results.model import Mismatch

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout", "train", "training")


class Builder:
    """A value that no instruction has defined becomes an input, or a view of a buffer that one has."""

    def __init__(self, placement: Placement, kinds: Mapping[Buffer, MemoryKind]) -> None:
        self.placement, self._kinds = placement, kinds
        self.inputs: list[Var] = []
        self.instructions: list[Instruction] = []
        self.substituted: dict[int, str] = {}
        self._infos: dict[int, OpInfo] = {}
        self._vars: dict[Value, Var] = {}
        self._latest: dict[Buffer, Var] = {}
        self._prepared: dict[tuple[Value, Domain], Var] = {}
        self._packed: dict[Packed, Var] = {}
        self._count = 0

    def info(self, op: Op) -> OpInfo:
        info = self._infos.get(op.id)
        if info is None:
            info = self._infos[op.id] = op_info(op)
        return info

    def add_helper(self, op: Op, *call: Any, **keywords: Any) -> None:
        self.instructions.append(helper(self.info(op), *call, **keywords))

    def get(self, value: Value, reader: Op) -> Var:
        """The variable for an argument of `reader`."""
        var = self._vars.get(value)
        if var is None:
            var = self._vars[value] = self._undefined(value, reader)
            self._latest.setdefault(value.buffer, var)
        return var

    def define(self, value: Value, storage: Storage | None) -> Var:
        """A variable for an op's result: a view of `storage`, or of a new one."""
        var = self._vars[value] = self._latest[value.buffer] = self.temporary(value.ref, storage)
        if storage is None:
            self._describe(var.storage, value.buffer)
        return var

    def rebind(self, value: Value, var: Var) -> None:
        self._vars[value] = var

    def temporary(self, ref: TensorRef, storage: Storage | None = None) -> Var:
        return self._new("t", ref, storage or self._storage(ref, is_input=False))

    def handle(self) -> Var:
        self._count += 1
        return Var.handle(f"work{self._count}")

    def prepared(self, value: Value, domain: Domain, recorded: TensorRef | None) -> Var:
        """An input of the value's shape that lies in `domain`, for a reader that cannot use the value."""
        var = self._prepared.get((value, domain))
        if var is None or var.storage.written:
            ref = value.ref._replace(offset=0, strides=value.strides if isinstance(domain, Between) else None)
            var = self._prepared[value, domain] = self._input(ref, self._input_storage(value))
            var.storage.need = domain
            note_range(var, recorded)
        return var

    def packed(self, weights: Packed) -> Var:
        if weights not in self._packed:
            ref = TensorRef(0, 0, 0, 0, 1, "cpu", "qint8", (0,), (1,))
            self._packed[weights] = self._input(ref, Storage(CPU, ref.dtype, is_input=True, packed=weights))
        return self._packed[weights]

    def _undefined(self, value: Value, reader: Op) -> Var:
        ref, base = value.ref, self._latest.get(value.buffer)
        if base is not None and base.storage.is_input:
            return self._input(ref, base.storage)
        if base is None or base.ref.dtype != ref.dtype or base.reshaped or not ref.storage:
            storage = self._input_storage(value)
            storage.replaces_result = value.buffer.producer is not None
            if base is None:
                self._describe(storage, value.buffer)
            return self._input(ref, storage)
        var = self.temporary(ref, base.storage)
        layout = list(ref.shape), list(strides_of(ref)), ref.offset
        self.add_helper(
            reader, torch.as_strided, base, *layout, result=var, overload=torch.ops.aten.as_strided.default
        )
        return var

    def _input(self, ref: TensorRef, storage: Storage) -> Var:
        var = self._new("x", ref, storage)
        self.inputs.append(var)
        return var

    def _input_storage(self, value: Value) -> Storage:
        storage = self._storage(value.ref, is_input=True)
        has_gpu = self.placement.target.type == "cuda"
        storage.pinned = value.buffer.pinned and has_gpu and storage.device.type == "cpu"
        return storage

    def _describe(self, storage: Storage, buffer: Buffer) -> None:
        storage.allocation, storage.kind = buffer.allocation, self._kinds.get(buffer, "other")
        if buffer.magnitude is not None:
            storage.recorded_range = Between(buffer.magnitude, buffer.magnitude)

    def _storage(self, ref: TensorRef, is_input: bool) -> Storage:
        return Storage(self.placement(ref.device), ref.dtype, is_input)

    def _new(self, prefix: str, ref: TensorRef, storage: Storage) -> Var:
        # Without strides, an expanded view looks larger than the storage that it shares.
        if ref.strides is not None or prefix == "x" or not storage.nbytes:
            storage.nbytes = max(storage.nbytes, extent(ref) * ref.itemsize)
        self._count += 1
        return Var(f"{prefix}{self._count}", storage, ref)


def note_range(var: Var, recorded: TensorRef | None) -> None:
    storage = var.storage
    if recorded and recorded.range and storage.is_input and not storage.written:
        storage.recorded_range = hull(storage.recorded_range, Between(*recorded.range))


@dataclass(frozen=True)
class Fixes:
    """What trial runs have found that the trace alone did not show, by node id."""

    failed: Mapping[int, str] = field(default_factory=dict)  # Ops to skip, with the reason.
    restrided: frozenset[int] = frozenset()  # Ops that need their inputs laid out as recorded.
    opened: frozenset[int] = frozenset()  # Ops to replay through the calls recorded inside them.
    # Results that came out wrong, with the tensor's position. An input takes the place of each.
    unusable_results: frozenset[tuple[int, int]] = frozenset()
    mismatches: tuple[Mismatch, ...] = ()  # How those results differed.
    is_for_counting: bool = False  # The program will never run, so it has the kernels that may not.


def op_info(op: Op) -> OpInfo:
    def expected(value: Value) -> Expected:
        return Expected(value.ref, op.allocates(value), value.buffer.is_saved_state)

    name, parent = op.name, op.node.parent
    info = OpInfo(
        op.id, name, op.operator, map_leaves(op.results, Value, expected), op.context.phase, op.collective
    )
    info.is_wait, info.is_triton, info.site = op.kind == WAIT, op.kind == KERNEL, op.node.site
    info.is_rounded = bool(op.node.attr("rounded"))
    info.is_async_copy = name in traits.TRANSFERS and bool(op.call().get("non_blocking"))
    info.is_dropout_mask = (
        name == traits.BERNOULLI_IN_PLACE and parent is not None and parent.name == traits.DROPOUT
    )
    info.synchronises = why_it_may_synchronise(op)
    if op.operator.random:
        call = op.call()
        info.draws_random_numbers = not any(call.get(key, 1) in (0, False) for key in _DROPOUT_ARGUMENTS)
    if op.stream is not None:
        info.stream, info.held_by = op.compute_stream, [each.id for each in op.held_by]
    return info
