"""Putting a program's held work among its instructions. Only a whole step has any."""

from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from math import inf

from etreplay.program.holds import Lane, holding
from etreplay.program.instructions import GRAPH, HOLD, ISSUE, VIEW, Hold, Instruction, replace_each
from etreplay.program.model import Program


def insert_holds(program: Program) -> Program:
    """Run it once the blocks are formed. A hold goes into a graph, but after a region."""
    if not (holds := program.holds):
        return program
    lanes: dict[object, Lane] = defaultdict(partial(Lane, program.placement.target, holds.pace))

    def held(each: Instruction) -> Instruction:
        transfer = holds.transfers.get(each.op.id) if each.role == ISSUE else None
        return (
            replace(each, function=partial(lanes[transfer.lane].issue, transfer.time_us))
            if transfer
            else each
        )

    def due(node: float, is_in_graph: bool = False) -> list[Instruction]:
        found = []
        while pending and pending[0].after < node and not (is_in_graph and stays_outside(pending[0])):
            hold = pending.popleft()
            found.append(Instruction(hold.op, HOLD, holding(hold, holds.pace), [], hold=hold))
        return found

    def stays_outside(hold: Hold) -> bool:
        was_outside = program.has_recorded_graphs and (hold.op.id <= 0 or hold.op.id in program.left_eager)
        return was_outside or hold.blocks

    pending, given = deque[Hold](holds.items), replace_each(program.instructions, held)
    starts = deque([*(_first_node(each) for each in given if each.role == GRAPH), inf])
    # What a mode's own graphs leave outside may have been moved, so it gives no place.
    is_in_order, instructions = program.has_recorded_graphs or len(starts) == 1, []
    for each in given:
        instructions += due(_first_node(each)) if is_in_order else []
        if each.role == GRAPH and each.body:
            starts.popleft()
            inner = [one for own in each.body.instructions for one in (*due(_first_node(own)), own)]
            each = replace(
                each, body=replace(each.body, instructions=inner + due(starts[0], is_in_graph=True))
            )
        instructions.append(each)
        if each.role == GRAPH and not is_in_order:
            instructions += due(starts[0])
    instructions += due(inf)
    streams = [*program.streams, *(hold.stream for hold in holds.items if hold.stream is not None)]
    return replace(
        program,
        instructions=instructions,
        streams=list(dict.fromkeys(streams)),
        early_streams=program.early_streams | holds.early_streams,
    )


def _first_node(instruction: Instruction) -> int:
    """A view is made wherever it is needed, so it has none. A collective is held before its own wait."""
    if instruction.op in instruction.awaited:
        return instruction.op.id + 1
    inner = instruction.body.walk() if instruction.body else [instruction]
    return min((each.op.id for each in inner if each.role != VIEW and not each.body), default=0)
