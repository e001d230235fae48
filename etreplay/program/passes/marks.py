"""The pass that lets a clock tell the parts of a step apart."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from etreplay.program.instructions import CALL, helper
from etreplay.program.model import Program


def with_marks(program: Program, starts: Sequence[int], mark: Callable[[], object]) -> Program | None:
    """It calls `mark` as it begins, before each of these ops, and as it ends.

    None if a region or a graph holds ops from both sides of one.
    """
    if not program.instructions:
        return None
    instructions, part = [helper(program.instructions[0].op, mark)], 0
    for each in program.instructions:
        inner = [call for call in each.body.walk() if call.role == CALL] if each.body else []
        parts = {bisect_right(starts, one.op.id) for one in inner or [each]}
        if len(parts) > 1:
            return None
        while part < min(parts):
            instructions.append(helper(each.op, mark))
            part += 1
        instructions.append(each)
    instructions += [helper(instructions[-1].op, mark) for _ in range(part, len(starts) + 1)]
    return replace(program, instructions=instructions)
