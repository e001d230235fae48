"""Running instructions on the CUDA streams of their plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from etreplay.program.model import GLUE, Instruction, Program, Var
from etreplay.program.streams import plan_streams, replayed_streams
from etreplay.program.work import is_plain


class LaneCall(NamedTuple):
    """A method of `Lanes`, to be called beside an instruction."""

    near: Instruction
    method: str
    lane: int | None = None
    event: int | None = None  # Named by the position of the instruction that it follows.
    tensor: Var | None = None


def woven(instructions: Sequence[Instruction], streams: list[int]) -> Iterator[Instruction | LaneCall]:
    """The instructions, with the calls between them that switch and order streams."""
    plan, current = plan_streams(instructions, streams), 0
    events = plan.events
    yield LaneCall(instructions[0], "fork")
    for position, (instruction, lane) in enumerate(zip(instructions, plan.lanes, strict=True)):
        if lane is not None and lane != current:
            current = lane
            yield LaneCall(instruction, "switch", lane)
        for earlier in plan.waits.get(position, ()):
            yield LaneCall(instruction, "wait", current, earlier)
        for var in filter(is_plain, plan.borrowed.get(position, ())):
            yield LaneCall(instruction, "hold", current, tensor=var)
        yield instruction
        if position in events:
            yield LaneCall(instruction, "record", current, position)
    yield LaneCall(instructions[-1], "join")


def on_streams(program: Program, instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    streams = replayed_streams(program)
    if len(streams) < 2 or not instructions:
        return instructions
    lanes = Lanes(program.placement.target, len(streams))
    events: dict[int, torch.cuda.Event] = defaultdict(torch.cuda.Event)

    def bound(call: LaneCall) -> Instruction:
        fixed = [call.lane] * (call.lane is not None) + ([] if call.event is None else [events[call.event]])
        tensors = [call.tensor] if call.tensor else []
        function = partial(getattr(lanes, call.method), *fixed)
        return Instruction(call.near.op, GLUE, function, list(tensors), reads=tensors)

    return [bound(each) if isinstance(each, LaneCall) else each for each in woven(instructions, streams)]


class Lanes:
    def __init__(self, device: torch.device, count: int) -> None:
        self._device = device
        self._streams = [torch.cuda.current_stream(device)]
        self._streams += [torch.cuda.Stream(device) for _ in range(count - 1)]

    def fork(self) -> None:
        """Under capture the current stream is another one, and this draws the others into the capture."""
        main = self._streams[0] = torch.cuda.current_stream(self._device)
        for side in self._streams[1:]:
            side.wait_stream(main)

    def join(self) -> None:
        main = self._streams[0]
        torch.cuda.set_stream(main)
        for side in self._streams[1:]:
            main.wait_stream(side)

    def switch(self, lane: int) -> None:
        torch.cuda.set_stream(self._streams[lane])

    def record(self, lane: int, event: torch.cuda.Event) -> None:
        event.record(self._streams[lane])

    def wait(self, lane: int, event: torch.cuda.Event) -> None:
        self._streams[lane].wait_event(event)

    def hold(self, lane: int, tensor: torch.Tensor) -> None:
        """Or the allocator would reuse the memory as soon as its own stream was done with it."""
        tensor.record_stream(self._streams[lane])
