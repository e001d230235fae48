"""Dropping each tensor after its last use."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from etreplay.program.instructions import Instruction, Var
from etreplay.program.model import Program


def free_dead_tensors(program: Program) -> Program:
    return replace(
        program, instructions=with_frees(program.instructions, [*program.inputs, *program.outputs])
    )


def remove_frees(program: Program) -> Program:
    """Frees hold for one order of the instructions, so they must go before a pass changes it."""
    return replace(program, instructions=[replace(each, frees=()) for each in program.instructions])


def with_frees(instructions: Sequence[Instruction], kept: Iterable[Var]) -> list[Instruction]:
    """Copies that drop every variable but `kept`, within blocks too. A view may be defined more than once."""
    needed, planned = set(kept), []
    for each in reversed(instructions):
        defined, body = each.defines, each.body
        frees = [var for var in dict.fromkeys((*each.reads, *defined)) if var not in needed]
        if body:
            body = replace(body, instructions=with_frees(body.instructions, [*body.inputs, *body.outputs]))
        planned.append(replace(each, frees=frees, body=body) if frees or each.frees or body else each)
        needed.difference_update(defined)
        needed.update(each.reads)
    return planned[::-1]
