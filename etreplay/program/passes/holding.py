"""Putting a program's held work among its instructions. Only a whole step has any."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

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

    def due(node: float) -> list[Instruction]:
        found = []
        while pending and pending[0].after < node:
            hold = pending.popleft()
            found.append(Instruction(hold.op, HOLD, holding(hold, holds.pace), [], hold=hold))
        return found

    def among(instructions: Sequence[Instruction]) -> list[Instruction]:
        return [one for each in instructions for one in (*due(_first_node(each)), each)]

    pending, instructions = deque[Hold](holds.items), replace_each(program.instructions, held)
    graphs = [each for each in instructions if each.role == GRAPH]
    if not graphs:
        instructions = [*among(instructions), *due(float("inf"))]
    # What runs outside the graphs may have been moved, so it gives no place.
    for graph, following in zip(graphs, [*graphs[1:], None], strict=False):
        assert graph.body is not None
        inner = [*among(graph.body.instructions), *due(_first_node(following) if following else float("inf"))]
        instructions[instructions.index(graph)] = replace(graph, body=replace(graph.body, instructions=inner))
    streams = [*program.streams, *(hold.stream for hold in holds.items if hold.stream is not None)]
    return replace(
        program,
        instructions=instructions,
        streams=list(dict.fromkeys(streams)),
        early_streams=program.early_streams | holds.early_streams,
    )


def _first_node(instruction: Instruction) -> int:
    """A view is made wherever it is needed, so it has none."""
    inner = instruction.body.walk() if instruction.body else [instruction]
    return min((each.op.id for each in inner if each.role != VIEW and not each.body), default=0)
