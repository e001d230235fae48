"""When each variable dies, and how much memory is alive meanwhile."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import torch

from etreplay.graph.model import leaves
from etreplay.program.model import Program, Storage, Var


def plan_frees(program: Program) -> None:
    """Also drops the inputs that nothing reads, such as those that a prepared one replaced."""
    read = {var for instruction in program.instructions for var in instruction.reads}
    program.inputs = [var for var in program.inputs if var in read]
    seen = set(program.inputs)
    for instruction in reversed(program.instructions):
        touched = dict.fromkeys((*instruction.reads, *leaves(instruction.results, Var)))
        instruction.frees = [var for var in touched if var not in seen]
        seen.update(instruction.frees)


def share_stand_ins(program: Program) -> None:
    """Stand-ins outlive the results that they replace, so those that are alike share their memory."""
    first: dict[tuple, Storage] = {}
    shared: dict[Storage, Storage] = {}
    for storage in program.input_storages:
        if storage.stands_in and not storage.written:
            key = (
                storage.device,
                storage.dtype,
                storage.nbytes,
                storage.pinned,
                storage.need,
                storage.wish,
                storage.recorded_range,
            )
            shared[storage] = first.setdefault(key, storage)
    if len(first) < len(shared):
        results = (var for instruction in program.instructions for var in leaves(instruction.results, Var))
        for var in (*program.inputs, *results):
            var.storage = shared.get(var.storage, var.storage)


@dataclass
class MemoryPlan:
    """Tensor memory by the recorded shapes. What kernels allocate for their own use comes on top."""

    inputs: Counter[torch.device] = field(default_factory=Counter)
    peak: Counter[torch.device] = field(default_factory=Counter)
    live: dict[int, int] = field(default_factory=dict)  # On the target device when each node ends.


def plan_memory(program: Program) -> MemoryPlan:
    plan = MemoryPlan()
    for storage in program.input_storages:
        plan.inputs[storage.device] += storage.nbytes
    live, plan.peak = plan.inputs.copy(), plan.inputs.copy()
    holders: Counter[Storage] = Counter()
    for instruction in program.instructions:
        for var in leaves(instruction.results, Var):
            storage = var.storage
            holders[storage] += 1
            if holders[storage] == 1 and not storage.is_input:
                live[storage.device] += storage.nbytes
                plan.peak[storage.device] = max(plan.peak[storage.device], live[storage.device])
        plan.live[instruction.op.id] = live[program.placement.target]
        for var in instruction.frees:
            holders[var.storage] -= 1
            if not holders[var.storage] and not var.storage.is_input:
                live[var.storage.device] -= var.storage.nbytes
    return plan
