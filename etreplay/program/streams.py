"""Which stream each instruction runs on, and the events that keep the streams in order.

Streams are numbered as lanes. Lane 0 is the caller's stream; the others start after it and join it last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from etreplay.graph.model import Op, Value, leaves
from etreplay.graph.streams import compute_stream, compute_streams
from etreplay.operators import traits
from etreplay.program.model import CALL, ISSUE, WAIT, Instruction, Program, Storage, Var
from etreplay.program.work import has_no_effect, results_of, returns_only_aliases


@dataclass
class StreamPlan:
    lanes: list[int | None] = field(default_factory=list)  # Per instruction; None if it needs no stream.
    waits: dict[int, list[int]] = field(default_factory=dict)  # Before a position: events after those.
    borrowed: dict[int, list[Var]] = field(default_factory=dict)  # Memory that another lane allocated.

    @property
    def events(self) -> set[int]:
        return {position for positions in self.waits.values() for position in positions}


def replayed_streams(program: Program) -> list[int]:
    """The recorded stream of each lane. With several GPUs, each keeps its default stream."""
    gpus = [device for device in program.placement.devices if device.type == "cuda"]
    return compute_streams(program.graph) if len(gpus) == 1 else []


def plan_streams(instructions: Sequence[Instruction], streams: Sequence[int]) -> StreamPlan:
    plan = StreamPlan(_lanes(instructions, streams))
    writer: dict[Storage, tuple[int, int]] = {}
    readers: dict[Storage, dict[int, int]] = defaultdict(dict)
    users: dict[Storage, set[int]] = {}
    # For each lane, the last position on every lane that is known to come before its next instruction.
    clocks = [[-1] * len(streams) for _ in streams]
    clock_at: dict[int, list[int]] = {}
    launches: dict[Op, tuple[int, int]] = {}

    def follow(position: int, lane: int, other: int, earlier: int) -> None:
        if clocks[lane][other] < earlier:
            plan.waits.setdefault(position, []).append(earlier)
            clocks[lane] = list(map(max, clocks[lane], clock_at[earlier]))

    for position, (instruction, lane) in enumerate(zip(instructions, plan.lanes, strict=True)):
        if lane is None:
            continue
        reads, made = _on_gpu(instruction.reads), _on_gpu(results_of(instruction))
        writes = _on_gpu(instruction.writes) + made
        hazards = [writer[var.storage] for var in reads if var.storage in writer]
        hazards += [use for var in writes for use in readers[var.storage].items()]
        for other, earlier in sorted(hazards, key=lambda hazard: -hazard[1]):
            follow(position, lane, other, earlier)
        if instruction.role in (CALL, ISSUE) and compute_stream(instruction.op) is not None:
            # Any one of them explains the original's wait, so a hazard with one leaves nothing to add.
            holders = [launches.get(op) for op in instruction.op.held_by]
            if holders and all(each and clocks[lane][each[0]] < each[1] for each in holders):
                follow(position, lane, *min(filter(None, holders), key=lambda launch: launch[1]))
            launches[instruction.op] = lane, position
        clocks[lane][lane] = position
        clock_at[position] = clocks[lane].copy()
        for var in reads:
            readers[var.storage][lane] = position
            known = users.setdefault(var.storage, set())
            if lane not in known and not var.storage.is_input:
                known.add(lane)
                plan.borrowed.setdefault(position, []).append(var)
        for var in writes:
            writer[var.storage], readers[var.storage] = (lane, position), {}
        for var in made:
            users.setdefault(var.storage, {lane})
    return plan


def _lanes(instructions: Sequence[Instruction], streams: Sequence[int]) -> list[int | None]:
    numbers = {stream: lane for lane, stream in enumerate(streams)}
    lanes: list[int | None] = []
    last_writer: dict[Storage, int] = {}
    for instruction in instructions:
        stream = compute_stream(instruction.op) if instruction.role != WAIT else None
        lane = numbers.get(stream, 0) if stream is not None else 0
        if instruction.role == ISSUE and stream is None:  # It starts after what the current stream holds.
            lane = next((last_writer[v.storage] for v in instruction.reads if v.storage in last_writer), 0)
        elif _ends_blocking_call(instruction):
            lane = lanes[-1] or 0
        if _needs_stream(instruction):
            last_writer.update({var.storage: lane for var in (*instruction.writes, *results_of(instruction))})
        lanes.append(lane if _needs_stream(instruction) else None)
    # Allocations and waits launch nothing. They belong with the next user of their memory.
    next_user: dict[Storage, int] = {}
    for position in reversed(range(len(instructions))):
        instruction, own = instructions[position], lanes[position]
        if own is None:
            continue
        allocates = instruction.role == CALL and instruction.op.name in traits.ALLOCATES
        if allocates or (instruction.role == WAIT and not _ends_blocking_call(instruction)):
            memory = (*instruction.writes, *results_of(instruction))
            own = lanes[position] = next((next_user[v.storage] for v in memory if v.storage in next_user), 0)
        next_user.update({var.storage: own for var in instruction.reads})
    return lanes


def _ends_blocking_call(instruction: Instruction) -> bool:
    """The wait that directly follows a synchronous collective, and holds up that call's stream alone."""
    calls = (op.collective for op in instruction.awaited)
    return any(call and not call.is_async for call in calls)


def _needs_stream(instruction: Instruction) -> bool:
    if instruction.role == ISSUE and compute_stream(instruction.op) is not None:
        return True  # A barrier too, which has no tensors.
    if instruction.role == CALL and instruction.op.name == "aten::record_stream":
        return False  # Its schema says that it writes, but it only tells the allocator.
    made = (value.buffer.producer is instruction.op for value in leaves(instruction.op.results, Value))
    if has_no_effect(instruction) and not any(made):
        return False
    if instruction.overload is not None and not instruction.writes and returns_only_aliases(instruction):
        return False
    return bool(_on_gpu([*instruction.reads, *results_of(instruction)]))


def _on_gpu(variables: Sequence[Var]) -> list[Var]:
    return [var for var in variables if var.storage.device.type == "cuda"]
