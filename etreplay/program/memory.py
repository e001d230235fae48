"""A program's tensor memory by the recorded shapes. What kernels allocate for their own use comes on top."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from etreplay.program.instructions import OpInfo, Storage, Var
from etreplay.program.model import Program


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
