"""Making the host wait for a non-blocking copy before it uses that copy's host memory.

The original must have waited too, but no trace shows a synchronisation.
"""

from dataclasses import replace

from etreplay.hazards import Hazards
from etreplay.program import library
from etreplay.program.instructions import CALL, Instruction, Var, helper
from etreplay.program.model import Program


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
    hazards: Hazards[Instruction] = Hazards()
    waits, in_flight = {}, set()
    for each in program.instructions:
        if each.has_no_effect or (each.returns_only_aliases and not each.writes):
            continue
        on_host = _on_host(each)
        writes = (var.storage for var in on_host if var in each.writes or var in each.defines)
        earlier = hazards.add(each, (var.storage for var in on_host), writes)
        if _is_async_copy(each):  # Its stream keeps it behind the earlier copies.
            in_flight.add(each)
        elif copies := [copy for copy in earlier if copy in in_flight]:
            waits[each] = copies
            in_flight.difference_update(copies)
    return waits


def _on_host(instruction: Instruction) -> list[Var]:
    return [var for var in (*instruction.reads, *instruction.defines) if var.storage.device.type == "cpu"]


def _is_async_copy(instruction: Instruction) -> bool:
    if instruction.role != CALL or not instruction.op.is_async_copy:
        return False
    uses_gpu = any(var.on_gpu for var in (*instruction.reads, *instruction.defines))
    return uses_gpu and bool(_on_host(instruction))
