"""Running instructions on the CUDA streams of their plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from etreplay.program.model import GLUE, Instruction, Program, Var
from etreplay.program.streams import plan_streams, replayed_streams
from etreplay.program.work import is_plain


def on_streams(program: Program, instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    """The instructions, with the calls between them that switch and order streams."""
    streams = replayed_streams(program)
    if len(streams) < 2 or not instructions:
        return instructions
    plan = plan_streams(instructions, streams)
    lanes = Lanes(program.placement.target, len(streams))
    events = {position: torch.cuda.Event() for position in plan.events}
    woven: list[Instruction] = []

    def add(near: Instruction, function: Callable[..., Any], *tensors: Var) -> None:
        woven.append(Instruction(near.op, GLUE, function, list(tensors), reads=list(tensors)))

    add(instructions[0], lanes.fork)
    current = 0
    for position, (instruction, lane) in enumerate(zip(instructions, plan.lanes, strict=True)):
        if lane is not None and lane != current:
            add(instruction, partial(lanes.switch, lane))
            current = lane
        for earlier in plan.waits.get(position, ()):
            add(instruction, partial(lanes.wait, current, events[earlier]))
        for var in filter(is_plain, plan.borrowed.get(position, ())):
            add(instruction, partial(lanes.hold, current), var)
        woven.append(instruction)
        if position in events:
            add(instruction, partial(lanes.record, current, events[position]))
    add(instructions[-1], lanes.join)
    return woven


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
