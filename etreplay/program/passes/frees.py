"""Dropping each tensor after its last use, or as late as the original is known to have."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from itertools import groupby
from operator import attrgetter

from etreplay.program.instructions import GRAPH, VIEW, Instruction, Storage, Var
from etreplay.program.model import Program

Lifetime = Callable[[Storage, int], int]  # From the position of its last use, that of its free.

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


def delay_frees(program: Program) -> Program:
    """Inside a region the compiler decides, as it would for the model itself."""
    lifetime = _by_purpose if program.allocations is None else _as_recorded
    instructions = [
        replace(each, body=replace(each.body, instructions=_delayed(each.body.instructions, lifetime)))
        if each.body and each.role == GRAPH
        else each
        for each in program.instructions
    ]
    return replace(program, instructions=_delayed(instructions, lifetime))


def survivors(instructions: Iterable[Instruction]) -> list[Var]:
    """The results that outlived the step, such as gradients, or outputs that a hook kept."""
    made = (var for each in instructions if each.role != VIEW for var in each.defines)
    return [
        var
        for var in made
        if (own := var.storage.allocation) and own.freed_at is None and own.made_at is not None
    ]


def _as_recorded(instructions: Sequence[Instruction]) -> Lifetime:
    position_of = positions_in(instructions)

    def freed_at(storage: Storage, last_use: int) -> int:
        if not storage.allocation:
            return last_use
        place = storage.allocation.freed_at
        return len(instructions) - 1 if place is None else position_of(place)

    return freed_at


def _by_purpose(instructions: Sequence[Instruction]) -> Lifetime:
    """A parameter holds its gradient at least until the optimizer's step is over."""
    step_ends: dict[int, int] = {}
    for phase, run in groupby(range(len(instructions)), lambda at: instructions[at].op.phase):
        if phase == "optimizer":
            step_ends |= dict.fromkeys(positions := list(run), positions[-1])
    return lambda storage, last_use: (
        step_ends.get(last_use, last_use) if storage.kind == "gradients" else last_use
    )


def _delayed(
    instructions: Sequence[Instruction], lifetime: Callable[[Sequence[Instruction]], Lifetime]
) -> list[Instruction]:
    freed_at = lifetime(instructions)
    last_frees = {var.storage: (at, var) for at, each in enumerate(instructions) for var in each.frees}
    kept: dict[int, set[Var]] = defaultdict(set)
    added: dict[int, list[Var]] = defaultdict(list)
    for storage, (position, var) in last_frees.items():
        if not storage.is_input and (later := freed_at(storage, position)) > position:
            kept[position].add(var)
            added[later].append(var)
    return [
        replace(each, frees=[*(var for var in each.frees if var not in kept[position]), *added[position]])
        if position in kept or position in added
        else each
        for position, each in enumerate(instructions)
    ]


def positions_in(instructions: Sequence[Instruction]) -> Callable[[int], int]:
    """Gives the position of the last instruction that had begun by a place in the original; -1 for none."""
    # By count, since a mode may have moved a few of them. Views are made anew wherever they are read.
    positions = [-1, *(at for at, each in enumerate(instructions) if each.role != VIEW)]
    ids = sorted(instructions[at].op.id for at in positions[1:])
    return lambda place: positions[bisect_right(ids, place)]
