"""The pass that turns a step into a whole step: the host spends its recorded time, and makes its waits."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from etreplay.measure.host_time.gaps import END, Wait
from etreplay.measure.host_time.original import op_before
from etreplay.operators.resolve import Operator
from etreplay.program.holds import AS_GIVEN, Stretch, spin
from etreplay.program.inputs import placeholder
from etreplay.program.instructions import CALL, GRAPH, HELPER, VIEW, WAIT, Instruction, OpInfo, helper
from etreplay.program.model import Program

_NO_OP = OpInfo(0, "", Operator("", "", ()))
_SHORTEST_US = 20.0  # Less is put off to a later op, since each call of `spin` has a cost of its own.
_MOST_CREDIT_US = 200.0  # Negative host work is set against later gaps, but no more than this.
_MODEL_CALL_US = 1000.0  # Python takes up to this long to enter or leave a model. No label marks that time.


class HostWork(NamedTuple):
    """What the original's host did since the previous op, beyond what a replay does there."""

    node: int  # The op that it comes before, or END.
    us: float  # Negative where the replay's own call costs more, as when C++ made the original's.
    # These two are as profiled, with no correction. A region or a graph keeps the first in place of `us`.
    loading_us: float = 0.0  # Inside a DataLoader.
    optimizer_us: float = 0.0  # Inside an optimizer's `step` or `zero_grad`.
    waits: tuple[Wait, ...] = ()
    profiled_us: float = 0.0  # In place of `us` before held work, which is all as the original had it.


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


def spend_host_time(
    program: Program, work: Sequence[HostWork], events: Events | None = None, stretch: Stretch = AS_GIVEN
) -> Program:
    """`work` is in the recorded order. Run this after a mode's passes, whose blocks drop what lies within."""
    placed: dict[Instruction | None, list[HostWork]] = defaultdict(list)
    for place, each in _kept(program, work):
        placed[place].append(each)
    instructions, owed_us, waits = [], 0.0, Waits(program, events or Events())
    for place in (*program.instructions, None):
        op = place.op if place else next((each.op for each in program.instructions[-1:]), _NO_OP)
        for each in placed.get(place, ()):
            owed_us += each.us
            for wait in each.waits:
                if waiting := waits.making(wait, op):
                    if (before_us := owed_us - wait.after_us) >= _SHORTEST_US:
                        instructions.append(helper(op, spin, round(before_us, 1), stretch))
                        owed_us -= before_us
                    instructions.append(waiting)
            owed_us = max(owed_us, -_MOST_CREDIT_US)
        if owed_us >= _SHORTEST_US:
            instructions.append(helper(op, spin, round(owed_us, 1), stretch))
            owed_us = 0.0
        instructions += [place, *waits.after(place)] if place else []
    return replace(program, instructions=instructions)


def host_time_us(program: Program) -> float:
    """The host time that `spend_host_time` has put into the program."""
    return sum(each.args[0] for each in program.instructions if each.function is spin)


def _kept(program: Program, work: Sequence[HostWork]) -> Iterator[tuple[Instruction | None, HostWork]]:
    """The work that the mode keeps, each with the instruction that it comes before; None for the end."""
    places: dict[int, Instruction] = {}
    blocks: list[range] = []  # The node ids from each block's first op to its last.
    for outer in program.instructions:
        inner = (
            [each for each in outer.body.walk() if each.op.id > 0 and not each.hold]
            if outer.body
            else [outer]
        )
        inner = list(filter(_has_gap_before, inner))
        for each in inner:
            places.setdefault(each.op.id, outer)
        if outer.body and (ids := [each.op.id for each in inner]):
            blocks.append(range(min(ids), max(ids) + 1))

    def is_the_models(node: int) -> bool:
        """Whether the gaps around the op are the model's own Python, and not such work as logging."""
        return bool(places[node].body) or places[node].op.phase in ("backward", "optimizer")

    held = {each.op.id for each in program.instructions if each.hold}
    held |= {END} if work[1:] and work[-2].node in held else set()
    previous, pending = END, []
    for item in work:
        pending.append(item._replace(us=item.profiled_us) if item.node in held else item)
        if (node := item.node) not in places and node != END:  # A view, or an op that does not run.
            continue
        is_inside = any(previous in block and node in block for block in blocks)
        if is_inside and is_the_models(previous) and is_the_models(node):
            pending = [HostWork(node, sum(gap.loading_us for gap in pending))]
        elif (neighbour := places.get(previous if node == END else node)) and neighbour.role == GRAPH:
            pending = pending if program.has_recorded_graphs else list(map(_outside_a_graph, pending))
        yield from ((places.get(node), gap) for gap in pending)
        previous, pending = node, []
    yield from ((None, gap) for gap in pending)


def _outside_a_graph(work: HostWork) -> HostWork:
    """The part of the host's work at a CUDA graph's edge that a real capture would leave."""
    unlabelled_us = work.us - work.loading_us - work.optimizer_us
    kept_us = work.loading_us + (unlabelled_us if unlabelled_us > _MODEL_CALL_US else 0.0)
    waits = tuple(wait._replace(after_us=min(wait.after_us, kept_us)) for wait in work.waits)
    return work._replace(us=kept_us, waits=waits)


def _has_gap_before(instruction: Instruction) -> bool:
    """What remains of a gap in which the host waited for a collective lies after that wait."""
    return (
        instruction.op.is_wait
        if instruction.role == WAIT
        else instruction.role != VIEW and not instruction.body
    )


class Waits:
    """The instructions for the waits of one program."""

    def __init__(self, program: Program, events: Events) -> None:
        self._program, self._events = program, events
        self._passed: set[int] = set()
        # An op makes its own waits if it runs, or if its kernels are held.
        self._absent = program.skipped.keys() - {each.op.id for each in program.holds.items if each.blocks}
        self._followed: dict[Instruction, list[int]] = defaultdict(list)
        last = _last_instructions(program) if events.ops and program.on_gpu else {}
        for op in sorted(events.ops):
            # An op that does not run here launches nothing, so the one before it stands in.
            latest = op if op > 0 or op in last else op_before(op)
            if earlier := [node for node in last if node == latest or 0 < node < latest]:
                self._followed[last[max(earlier)]].append(op)

    def after(self, instruction: Instruction) -> Iterator[Instruction]:
        """Ask for each of the program's instructions, in order."""
        for op in self._followed.get(instruction, ()):
            self._passed.add(op)
            yield helper(instruction.op, self._events.record_after, op)

    def making(self, wait: Wait, place: OpInfo) -> Instruction | None:
        program = self._program
        if not program.on_gpu or (wait.inside is not None and wait.inside not in self._absent):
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
