"""Making the host wait for a non-blocking copy before it uses that copy's host memory.

The original must have waited too, but no trace shows a synchronisation.
"""

from dataclasses import replace
from itertools import product

from etreplay.program import library
from etreplay.program.instructions import CALL, Instruction, Var, helper
from etreplay.program.model import Program
from etreplay.program.views import overlap


def await_copies(program: Program) -> Program:
    if not (program.on_gpu and any(map(_is_async_copy, program.instructions))):
        return program
    waits = _first_conflicts(program)
    events = {copy: Var.handle(f"event{copy.op.id}") for copies in waits.values() for copy in copies}
    instructions = []
    for each in program.instructions:
        for copy in waits.get(each, ()):
            # It counts as a write, so that no pass moves the host's use ahead of it.
            memory = [var for var in each.reads if var.storage in {own.storage for own in _on_host(copy)}]
            wait = helper(each.op, library.await_copy, events[copy])
            instructions.append(replace(wait, reads=[events[copy], *memory], writes=memory))
        instructions.append(each)
        if each in events:
            on_gpu = next(var for var in (*each.reads, *each.defines) if var.on_gpu)
            instructions.append(
                helper(each.op, library.mark_copy, on_gpu, _on_host(each)[0], result=events[each])
            )
    return replace(program, instructions=instructions)


def _first_conflicts(program: Program) -> dict[Instruction, list[Instruction]]:
    """Each copy, under the first instruction of the host's that has a hazard with it."""
    waits: dict[Instruction, list[Instruction]] = {}
    in_flight: list[Instruction] = []
    for each in program.instructions:
        if each.has_no_effect or (each.returns_only_aliases and not each.writes):
            continue
        if _is_async_copy(each):  # Its stream keeps it behind the earlier copies.
            in_flight.append(each)
        elif _on_host(each) and (copies := [copy for copy in in_flight if _conflict(copy, each)]):
            waits[each], in_flight = copies, [copy for copy in in_flight if copy not in copies]
    return waits


def _conflict(copy: Instruction, later: Instruction) -> bool:
    """Whether the two touch the same bytes.

    A loop may read one slot of a pinned buffer while a copy fills the next, so storages would be too coarse.
    """
    written = {*copy.writes, *copy.defines, *later.writes, *later.defines}
    pairs = product(_on_host(copy), _on_host(later))
    return any(overlap(*pair) and not written.isdisjoint(pair) for pair in pairs)


def _on_host(instruction: Instruction) -> list[Var]:
    return [var for var in (*instruction.reads, *instruction.defines) if var.storage.device.type == "cpu"]


def _is_async_copy(instruction: Instruction) -> bool:
    if instruction.role != CALL or not instruction.op.is_async_copy:
        return False
    uses_gpu = any(var.on_gpu for var in (*instruction.reads, *instruction.defines))
    return uses_gpu and bool(_on_host(instruction))
