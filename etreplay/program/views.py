"""Views and their roots, for the passes that reorder a program or cut it into blocks.

A view is made from its root wherever it is needed. So only one tensor per storage passes between blocks, and
no compiler has to preserve aliasing among its outputs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from etreplay.core.recorded import byte_range
from etreplay.operators import traits
from etreplay.program.instructions import CALL, ISSUE, VIEW, Block, Instruction, Storage, Var


class Views:
    """Of instructions whose views have been marked."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.others = [each for each in instructions if each.role != VIEW]  # Those that do work, in order.
        self._makers: dict[Var, Instruction] = {}
        self._roots: dict[Var, Var] = {}
        for each in instructions:
            if each.role == VIEW:
                self.add(each)

    def add(self, view: Instruction) -> None:
        roots = {var.storage: self.root(var) for var in reversed(view.reads)}
        for var in view.defines:
            self._makers[var], self._roots[var] = view, roots[var.storage]

    def root(self, var: Var) -> Var:
        """The tensor that it is a view of, or else itself."""
        return self._roots.get(var, var)

    def insert_into(self, others: Iterable[Instruction]) -> list[Instruction]:
        """These instructions, each after the views that it needs."""
        instructions: list[Instruction] = []
        made: set[Instruction] = set()
        for each in others:
            pending = [each]
            while pending:
                views = (self._makers.get(var) for var in pending[-1].reads)
                if missing := [view for view in views if view is not None and view not in made]:
                    pending += reversed(missing)
                elif (ready := pending.pop()) not in made:
                    made.add(ready)
                    instructions.append(ready)
        return instructions

    def unread(self) -> dict[Var, Instruction]:
        """The results whose final contents nothing reads, each with the instruction that wrote it last."""
        unread = UnreadWrites()
        for each in self.others:
            unread.add(each, counts=each.role != ISSUE and each.op.name not in traits.ALLOCATES)
        writes = (write for own in unread.writes.values() for write in own.items())
        return {self.root(var): writer for var, writer in writes if not var.storage.is_input}

    def form_blocks(
        self, pieces: Sequence[list[Instruction] | Instruction], role: str, kept: Iterable[Var]
    ) -> list[Instruction]:
        """Each list becomes a block, which returns what later pieces read and what it makes of `kept`."""
        needed, formed = set(kept), []
        number = sum(isinstance(piece, list) for piece in pieces)
        for piece in reversed(pieces):
            body = self.insert_into(piece if isinstance(piece, list) else [piece])
            made = dict.fromkeys(var for each in body for var in each.defines)
            inputs = list(dict.fromkeys(var for each in body for var in each.reads if var not in made))
            if isinstance(piece, list):
                block = Block(f"{role}_{number}", inputs, body, [var for var in made if var in needed])
                written = {self.root(var) for each in piece for var in each.writes}
                piece, number = _call_of(block, role, piece[0], written), number - 1
            formed.append(piece)
            needed.update(inputs)
        return self.insert_into(reversed(formed))


def _call_of(block: Block, role: str, first: Instruction, written: set[Var]) -> Instruction:
    inputs, writes = list(block.inputs), [var for var in block.inputs if var in written]
    return Instruction(
        first.op, role, _not_linked, [inputs], {}, [list(block.outputs)], inputs, writes, body=block
    )


def _not_linked(inputs: list) -> list:
    raise RuntimeError("a block runs only once a runner has compiled or captured it")


class UnreadWrites:
    """What the instructions so far have written, and none has read since."""

    def __init__(self) -> None:
        self.writes: dict[Storage, dict[Var, Instruction]] = defaultdict(dict)

    def overlapping(self, var: Var) -> list[Var]:
        return [written for written in self.writes[var.storage] if overlap(written, var)]

    def add(self, instruction: Instruction, counts: bool) -> None:
        """`counts` is false if what it writes is no work worth keeping."""
        for var in instruction.contents_read:
            for written in self.overlapping(var):
                del self.writes[var.storage][written]
        for var in (*instruction.defines, *instruction.writes) if counts else ():
            self.writes[var.storage][var] = instruction


def overlap(first: Var, second: Var) -> bool:
    if first.storage is not second.storage:
        return False
    one, other = byte_range(first.ref), byte_range(second.ref)
    return max(one.start, other.start) < min(one.stop, other.stop)


def resized(instructions: Sequence[Instruction]) -> set[Var]:
    """The tensor objects whose sizes or storage change in a way that no view can stand in for."""
    found: set[Var] = set()
    for each in reversed(instructions):
        operator = each.op.operator
        if each.role != CALL or not operator.written or not each.defines:
            continue
        if operator.name not in traits.VIEWS_IN_PLACE or found.intersection(each.defines):
            changed = each.reads[:1] if operator.reshapes_in_place else each.writes
            found.update(var for var in changed if var.reshaped)
    return found
