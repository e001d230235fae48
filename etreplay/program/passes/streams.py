"""Putting each instruction on the CUDA stream of the original, with events that keep the streams in order.

Streams are numbered from 0, which is the busiest one of the original and the caller's own.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from etreplay.core.hazards import Hazards
from etreplay.core.recorded import leaves
from etreplay.operators import traits
from etreplay.program.holds import Holds
from etreplay.program.instructions import (
    CALL,
    GRAPH,
    HOLD,
    ISSUE,
    WAIT,
    Expected,
    Hold,
    Instruction,
    Storage,
    Var,
    helper,
)
from etreplay.program.library import Streams
from etreplay.program.model import Program


def assign_streams(program: Program) -> Program:
    if len(replayed_streams(program)) < 2:
        return keep_one_stream(program)
    early = [number for number, stream in enumerate(program.streams) if stream in program.early_streams]
    return _with_summary(replace(program, instructions=_on_streams(program, program.instructions, early)))


def assign_streams_in_graphs(program: Program) -> Program:
    """Each graph forks and joins by itself, as a capture must."""
    if len(replayed_streams(program)) < 2:
        return keep_one_stream(program)
    return _with_summary(replace(program, instructions=_in_graphs(program)))


def keep_one_stream(program: Program) -> Program:
    """The plan says how that compares with the original. Only held work keeps its streams."""
    if not program.on_gpu:
        return program
    if program.holds.items and len(replayed_streams(program)) > 1:
        if any(each.role == GRAPH for each in program.instructions):
            return replace(program, instructions=_in_graphs(program, only_holds=True))
        return replace(program, instructions=_on_streams(program, program.instructions, only_holds=True))
    recorded = len(program.streams)
    if not recorded:
        line = "The original's streams are unknown without its Kineto file, so one stream runs all ops"
    elif recorded == 1:
        line = "One stream, as in the original"
    else:
        is_compiled = "regions" in program.plan
        cause = "compiled regions run on one" if is_compiled else "each GPU uses its default stream here"
        line = f"The original ran on {recorded} streams, but {cause}"
    return program.with_plan(line, streams=1, recorded_streams=recorded or None, events=0)


def replayed_streams(program: Program) -> Sequence[int]:
    """The recorded streams that the replay has too. With several GPUs, each keeps its default stream."""
    gpus = [device for device in program.placement.devices if device.type == "cuda"]
    return program.streams if len(gpus) == 1 else ()


def unjoined_streams(program: Program) -> list[torch.cuda.Stream]:
    """The streams that may still have the step's work when the caller's stream has finished it."""
    owners = {getattr(each.function, "__self__", None) for each in program.instructions[:1]}
    return [side for each in owners if type(each) is Streams and 0 in each.early for side in each.sides()]


def _with_summary(program: Program) -> Program:
    count = len(program.streams)
    events = sum(getattr(each.function, "__func__", None) is Streams.record for each in program.walk())
    line = f"{count} streams, as in the original, with {events:,} event(s) between them"
    return program.with_plan(line, streams=count, recorded_streams=count, events=events)


def _in_graphs(program: Program, only_holds: bool = False) -> list[Instruction]:
    return [
        replace(
            each,
            body=replace(
                each.body, instructions=_on_streams(program, each.body.instructions, (), only_holds)
            ),
        )
        if each.body
        else each
        for each in program.instructions
    ]


def _on_streams(
    program: Program, instructions: Sequence[Instruction], early: Sequence[int] = (), only_holds: bool = False
) -> Sequence[Instruction]:
    if not instructions:
        return instructions
    numbers = _stream_numbers(instructions, program.streams)
    if only_holds:
        numbers = [
            number and number * bool(each.hold) for each, number in zip(instructions, numbers, strict=True)
        ]
    waits = _event_waits(instructions, numbers, len(program.streams), program.holds)
    events = {earlier for own in waits.values() for earlier in own}  # An event is named by its position.
    streams, current = Streams(program.placement.target, len(program.streams), early), 0
    users: dict[Storage, set[int]] = defaultdict(set)  # The streams that the allocator knows to use it.
    placed = [helper(instructions[0].op, streams.fork)]
    for position, (each, number) in enumerate(zip(instructions, numbers, strict=True)):
        if number is None:
            placed.append(each)
            continue
        if number != current:
            placed.append(helper(each.op, streams.switch, current := number))
        placed += [helper(each.op, streams.wait, number, event) for event in waits.get(position, ())]
        for var in _on_gpu(each.reads):
            if number not in users[var.storage] and not var.storage.is_input and var.is_plain:
                placed.append(helper(each.op, streams.hold, number, var))
            users[var.storage].add(number)
        for var in each.defines:
            users[var.storage].add(number)
        placed.append(each)
        if position in events:
            placed.append(helper(each.op, streams.record, number, position))
    return [*placed, helper(instructions[-1].op, streams.join)]


def _event_waits(
    instructions: Sequence[Instruction], numbers: list[int | None], count: int, holds: Holds
) -> dict[int, list[int]]:
    """For each position, the earlier positions on other streams that it must wait for."""
    hazards: Hazards[tuple[int, int]] = Hazards()  # Its users are (position, stream).
    waits: dict[int, list[int]] = {}
    # For each stream, the last position on every stream that is known to come before its next instruction.
    clocks = [[-1] * count for _ in range(count)]
    clock_at: dict[int, list[int]] = {}
    launches: dict[int, tuple[int, int]] = {}  # By node id.
    ends: dict[Hold | int, tuple[int, int]] = {}  # The same for the holds, and for all ops beside them.

    def follow(position: int, stream: int, earlier: int, other: int) -> None:
        if clocks[stream][other] < earlier:
            waits.setdefault(position, []).append(earlier)
            clocks[stream] = list(map(max, clocks[stream], clock_at[earlier]))

    for position, (each, stream) in enumerate(zip(instructions, numbers, strict=True)):
        if stream is None:
            continue
        reads, writes = (
            [var.storage for var in _on_gpu(own)] for own in (each.reads, [*each.writes, *each.defines])
        )
        for earlier in sorted(hazards.add((position, stream), reads, writes), reverse=True):
            follow(position, stream, *earlier)
        if each.role in (CALL, ISSUE) and each.op.stream is not None:
            # Any one of them explains the original's wait, so a hazard with one leaves nothing to add.
            holders = [launches.get(node) for node in each.op.held_by]
            if holders and all(holder and clocks[stream][holder[1]] < holder[0] for holder in holders):
                follow(position, stream, *min(filter(None, holders)))
            launches[each.op.id] = position, stream
        for own in _work_of(each) if holds.follows else ():
            for earlier in filter(None, map(ends.get, holds.follows.get(own, ()))):
                follow(position, stream, *earlier)
            ends[own] = position, stream
        ends.update(dict.fromkeys((op.id for op in each.awaited), (position, stream)))
        clocks[stream][stream] = position
        clock_at[position] = clocks[stream].copy()
    return waits


def _work_of(instruction: Instruction) -> list[Hold | int]:
    inner = instruction.body.walk() if instruction.body else [instruction]
    return [each.hold or each.op.id for each in inner if each.role in (CALL, ISSUE, HOLD)]


def _stream_numbers(instructions: Sequence[Instruction], recorded: Sequence[int]) -> list[int | None]:
    """The stream of each instruction, or None if it launches nothing and any stream will do."""
    by_recorded: dict[int | None, int] = {stream: number for number, stream in enumerate(recorded)}
    numbers: list[int | None] = []
    last_writer: dict[Storage, int] = {}
    for each in instructions:
        number = by_recorded.get((each.hold or each.op).stream, 0) if each.role != WAIT else 0
        if each.role == ISSUE and each.op.stream is None:  # It starts after what the current stream holds.
            number = next((last_writer[var.storage] for var in each.reads if var.storage in last_writer), 0)
        elif _ends_blocking_call(each):
            number = numbers[-1] or 0
        if _needs_stream(each):
            last_writer.update({var.storage: number for var in (*each.writes, *each.defines)})
        numbers.append(number if _needs_stream(each) else None)
    # Allocations and waits launch nothing. They belong with the next user of their memory.
    next_user: dict[Storage, int] = {}
    for position in reversed(range(len(instructions))):
        each, own = instructions[position], numbers[position]
        if own is None:
            continue
        allocates = each.role == CALL and each.op.name in traits.ALLOCATES
        if allocates or (each.role == WAIT and not _ends_blocking_call(each)):
            memory = (var.storage for var in (*each.writes, *each.defines))
            own = numbers[position] = next((next_user[one] for one in memory if one in next_user), 0)
        next_user.update({var.storage: own for var in each.reads})
    return numbers


def _ends_blocking_call(instruction: Instruction) -> bool:
    """The wait that directly follows a synchronous collective, and holds up that call's stream alone."""
    calls = (op.collective for op in instruction.awaited)
    return any(call and not call.is_async for call in calls)


def _needs_stream(instruction: Instruction) -> bool:
    op = instruction.op
    if instruction.hold:
        return instruction.hold.stream is not None
    if instruction.role == ISSUE and op.stream is not None:
        return True  # A barrier too, which has no tensors.
    if instruction.role == CALL and op.name == traits.RECORD_STREAM:
        return False  # Its schema says that it writes, but it only tells the allocator.
    if instruction.has_no_effect and not any(each.is_new for each in leaves(list(op.results), Expected)):
        return False
    if instruction.overload is not None and not instruction.writes and instruction.returns_only_aliases:
        return False
    return bool(_on_gpu([*instruction.reads, *instruction.defines]))


def _on_gpu(variables: Sequence[Var]) -> list[Var]:
    return [var for var in variables if var.on_gpu]
