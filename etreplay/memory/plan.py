"""A program's tensor memory by the recorded shapes. What kernels allocate for their own use comes on top."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch

from etreplay.core.recorded import Allocation, MemoryKind, TensorRef
from etreplay.operators.resolve import Operator
from etreplay.program.instructions import Instruction, OpInfo, Storage, Var, helper
from etreplay.program.model import Program
from etreplay.program.passes.frees import positions_in

BEFORE_THE_STEP = OpInfo(0, "what came before the step", Operator("", "", ()))


class MemoryPlan(NamedTuple):
    inputs: Counter[torch.device]
    peak: Counter[torch.device]
    live: dict[int, int]  # On the target device when each node ends.
    at_peak: list[tuple[Var, OpInfo | None]]  # A tensor for each storage there, and the op that made it.
    kept: Counter[int]  # By node, the bytes that it allocates there and that outlived the original's step.


def counted_inputs(program: Program) -> list[Storage]:
    """The inputs that count towards the target device's peak.

    Where the original's memory is known, those are the ones that it held throughout. The others stand for
    tensors that came or went within the step, and `hold_memory` accounts for those.
    """
    inputs = [each for each in program.input_storages if each.device == program.placement.target]
    if program.allocations is None:
        return inputs
    by_allocation = {each.allocation: each for each in sorted(inputs, key=lambda each: each.nbytes)}
    return [each for allocation, each in by_allocation.items() if allocation and allocation.is_permanent]


class _Unused(NamedTuple):
    allocation: Allocation
    nbytes: int
    made: int  # The positions of the instructions that these follow.
    freed: int


def _unused(program: Program) -> Iterator[_Unused]:
    """Each of the original's allocations which no tensor here stands for.

    That is what the step never touched, and what the trace shows as an input although it came or went.
    """
    in_inputs = {each.allocation: each.nbytes for each in counted_inputs(program)}
    results = (var.storage for each in program.walk() for var in each.defines)
    own = {storage.allocation for storage in results if not storage.is_input}
    position_of, last = positions_in(program.instructions), len(program.instructions) - 1
    for allocation in program.allocations or ():
        nbytes = allocation.nbytes - in_inputs.get(allocation, 0)
        made = -1 if allocation.made_at is None else position_of(allocation.made_at)
        freed = last if allocation.freed_at is None else position_of(allocation.freed_at)
        if allocation not in own and nbytes > 0 and made < freed:
            yield _Unused(allocation, nbytes, made, freed)


def unused_bytes(program: Program) -> dict[int, int]:
    """What `hold_memory` would add during each op, by its id."""
    changes = [0] * (len(program.instructions) + 1)
    for each in _unused(program):
        changes[each.made + 1] += each.nbytes
        changes[each.freed + 1] -= each.nbytes
    return dict(zip((each.op.id for each in program.instructions), accumulate(changes), strict=False))


def hold_memory(program: Program) -> Program:
    """A program that also holds the original's other allocations, for as long as that did."""
    if program.allocations is None:
        return program
    kinds = {storage.allocation: storage.kind for storage in program.input_storages}
    after: dict[int, list[Instruction]] = defaultdict(list)
    frees: dict[int, list[Var]] = defaultdict(list)
    for number, (allocation, nbytes, made, freed) in enumerate(_unused(program)):
        op = BEFORE_THE_STEP if made < 0 else program.instructions[made].op
        kind = allocation.kind or kinds.get(allocation) or _kind_made_by(op)
        storage = Storage(program.placement.target, "uint8", nbytes=nbytes, allocation=allocation, kind=kind)
        # No op shows this tensor, so it has no id and no recorded device.
        var = Var(f"held{number}", storage, TensorRef(0, 0, 0, nbytes, 1, "", "uint8", (nbytes,), (1,)))
        after[made].append(
            helper(op, torch.empty, nbytes, result=var, dtype=torch.uint8, device=storage.device)
        )
        frees[freed].append(var)
    instructions = after[-1]
    for position, each in enumerate(program.instructions):
        instructions.append(
            replace(each, frees=[*each.frees, *frees[position]]) if position in frees else each
        )
        instructions += after.get(position, ())
    return replace(program, instructions=instructions)


def _kind_made_by(op: OpInfo) -> MemoryKind:
    return "activations" if op is not BEFORE_THE_STEP and op.phase in ("forward", "backward") else "other"


def plan_memory(program: Program, inputs: Iterable[Storage] | None = None) -> MemoryPlan:
    """`inputs` has those to count; by default all."""
    storages = program.input_storages if inputs is None else list(inputs)
    input_bytes: Counter[torch.device] = Counter()
    for storage in storages:
        input_bytes[storage.device] += storage.nbytes
    target, live, peak, live_after = program.placement.target, input_bytes.copy(), input_bytes.copy(), {}
    holders: dict[Storage, int] = defaultdict(int)
    made: dict[Storage, tuple[Var, OpInfo, int]] = {}
    freed: dict[Storage, int] = {}
    peak_position = -1
    for position, instruction in enumerate(program.instructions):
        for var in instruction.defines:
            storage = var.storage
            holders[storage] += 1
            if holders[storage] == 1 and not storage.is_input:
                made[storage] = var, instruction.op, position
                live[storage.device] += storage.nbytes
                if live[storage.device] > peak[storage.device]:
                    peak[storage.device] = live[storage.device]
                    peak_position = position if storage.device == target else peak_position
        live_after[instruction.op.id] = live[target]
        for var in instruction.frees:
            holders[var.storage] -= 1
            if not holders[var.storage] and not var.storage.is_input:
                live[var.storage.device] -= var.storage.nbytes
                freed[var.storage] = position

    widest = {var.storage: var for var in sorted(program.inputs, key=lambda var: var.ref.numel)}
    at_peak: list[tuple[Var, OpInfo | None]] = [(widest[storage], None) for storage in storages]
    kept: Counter[int] = Counter()
    for storage, (var, op, position) in made.items():
        if position <= peak_position <= freed.get(storage, peak_position):
            at_peak.append((var, op))
        if storage.allocation and storage.allocation.freed_at is None and storage.device == target:
            kept[op.id] += storage.nbytes
    on_target = [each for each in at_peak if each[0].storage.device == target]
    return MemoryPlan(input_bytes, peak, live_after, on_target, kept)
