"""Making the host wait for the GPU where the original's did, and for the same work."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from etreplay.measure.host_time.gaps import Wait
from etreplay.program.inputs import placeholder
from etreplay.program.instructions import CALL, HELPER, VIEW, Instruction, OpInfo, helper
from etreplay.program.model import Program


class Events:
    """Those that a whole step records, by the op that each follows. A step may wait for an earlier step's."""

    def __init__(self, waits: Sequence[Wait] = ()) -> None:
        self.ops = {wait.op for wait in waits if wait.op is not None}
        self.steps_back = max((wait.steps_back for wait in waits), default=0)
        self._recorded: dict[int, deque[torch.cuda.Event]] = defaultdict(
            lambda: deque(maxlen=self.steps_back + 1)
        )

    def record_after(self, op: int) -> None:
        self._recorded[op].append(torch.cuda.current_stream().record_event())

    def wait_for(self, op: int, newer: int) -> None:
        """`newer` events have been recorded there since. A loop's first steps have nothing to wait for."""
        if newer < len(self._recorded[op]):
            self._recorded[op][-1 - newer].synchronize()


class Waits:
    """The instructions for the waits of one program."""

    def __init__(self, program: Program, events: Events) -> None:
        self._program, self._events = program, events
        self._passed: set[int] = set()
        self._followed: dict[Instruction, list[int]] = defaultdict(list)
        last = _last_instructions(program) if events.ops and program.on_gpu else {}
        for op in sorted(events.ops):
            # An op that does not run here launches nothing, so the one before it stands in.
            if earlier := [node for node in last if node <= op]:
                self._followed[last[max(earlier)]].append(op)

    def after(self, instruction: Instruction) -> Iterator[Instruction]:
        """Ask for each of the program's instructions, in order."""
        for op in self._followed.get(instruction, ()):
            self._passed.add(op)
            yield helper(instruction.op, self._events.record_after, op)

    def making(self, wait: Wait, place: OpInfo) -> Instruction | None:
        program = self._program
        if not program.on_gpu or (wait.inside is not None and wait.inside not in program.skipped):
            return None
        if wait.scope == "device":
            return helper(place, wait_for_device)
        if wait.scope == "stream" and (len(program.streams) < 2 or wait.op is None):
            return helper(place, wait_for_stream)
        if wait.op is None:
            return None
        return helper(
            place, self._events.wait_for, wait.op, max(wait.steps_back - (wait.op not in self._passed), 0)
        )


def wait_for_device() -> None:
    torch.cuda.synchronize()


def wait_for_stream() -> None:
    torch.cuda.current_stream().synchronize()


def without_absent_waits(program: Program, profiled: set[int]) -> Program:
    """The traced step may have read its loss, as only every tenth does. The profiled ones tell."""

    def changed(each: Instruction) -> Instruction:
        is_read = each.role == CALL and each.op.synchronises and not each.writes and len(each.defines) < 2
        if not is_read or each.op.id in profiled or any(var.on_gpu for var in each.defines):
            return each
        made = [placeholder(var.ref, var.storage.device) for var in each.defines]
        return replace(each, function=lambda *_, **__: next(iter(made), None), overload=None)

    return (
        replace(program, instructions=list(map(changed, program.instructions))) if program.on_gpu else program
    )


def _last_instructions(program: Program) -> dict[int, Instruction]:
    """The last instruction of each op, by node id.

    For a collective that is its wait, since only then is its work in the order of the caller's stream.
    """
    last = {}
    for outer in program.instructions:
        for each in outer.body.walk() if outer.body else [outer]:
            if each.role not in (HELPER, VIEW):
                last.update({op.id: outer for op in each.awaited or [each.op]})
    return last
