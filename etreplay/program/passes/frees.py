"""Dropping each tensor after its last use."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from operator import attrgetter

from etreplay.program.instructions import Instruction, Var
from etreplay.program.model import Program

# Every instruction of a step is copied here, and `replace` would take several times as long.
_FIELDS = attrgetter(*(each.name for each in fields(Instruction)))


def free_dead_tensors(program: Program) -> Program:
    kept = [*program.inputs, *program.outputs]
    return replace(program, instructions=with_frees(program.instructions, kept))


def remove_frees(program: Program) -> Program:
    """Run it before a pass that moves instructions or changes what they read: frees depend on both."""
    return replace(program, instructions=[replace(each, frees=()) for each in program.instructions])


def with_frees(instructions: Sequence[Instruction], kept: Iterable[Var]) -> list[Instruction]:
    """Copies that drop every variable but `kept`, within blocks too. A view may be defined more than once."""
    needed, planned = set(kept), []
    for each in reversed(instructions):
        defined, copy = each.defines, Instruction(*_FIELDS(each))
        copy.frees = [var for var in dict.fromkeys((*each.reads, *defined)) if var not in needed]
        if body := each.body:
            copy.body = replace(
                body, instructions=with_frees(body.instructions, [*body.inputs, *body.outputs])
            )
        planned.append(copy)
        needed.difference_update(defined)
        needed.update(each.reads)
    return planned[::-1]
