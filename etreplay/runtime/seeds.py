"""Efficient attention's random state, which lies on the CPU, but on the GPU while a graph is captured.

Its backward takes the address on trust, and crashes if the state was made under the other regime: as an input
of the step, or on the other side of a graph's edge.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from etreplay.program.blocks import Group
from etreplay.program.model import Instruction
from etreplay.program.work import host_seeds


def with_movable_seeds(group: Group) -> Group:
    return list(map(_moving, group)) if isinstance(group, list) else _moving(group)


def _moving(step: Instruction) -> Instruction:
    positions = [step.args.index(var) for var in host_seeds(step)]
    if not positions:
        return step
    on_gpu: dict[int, torch.Tensor] = {}  # Made while warming up, since a capture cannot upload.

    def call(*args: Any, **kwargs: Any) -> Any:
        moved, capturing = list(args), torch.cuda.is_current_stream_capturing()
        for position in positions:
            state = args[position]
            if not capturing and position not in on_gpu:
                on_gpu[position] = state.to(args[0].device)
            moved[position] = state.cpu() if not capturing else state if state.is_cuda else on_gpu[position]
        return step.function(*moved, **kwargs)

    return replace(step, function=call, overload=None)
