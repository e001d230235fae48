"""Making the host wait for a non-blocking copy before it uses that copy's memory.

The original must have waited too, but no trace shows a synchronisation.
"""

from __future__ import annotations

import torch

from etreplay.operators import traits
from etreplay.program.model import CALL, GLUE, Instruction, Program, Storage, Var
from etreplay.program.variables import Variables
from etreplay.program.work import has_no_effect, results_of, returns_only_aliases


def mark_copy(on_gpu: torch.Tensor, on_host: torch.Tensor) -> torch.cuda.Event | None:
    """`on_host` is only there to keep this after the copy. A dry run's fake tensors get no event."""
    return torch.cuda.current_stream(on_gpu.device).record_event() if type(on_gpu) is torch.Tensor else None


def await_copy(event: torch.cuda.Event | None) -> None:
    if event is not None:
        event.synchronize()


def await_copies(program: Program, variables: Variables) -> None:
    if program.placement.target.type != "cuda":
        return
    in_flight: dict[Storage, Instruction] = {}
    before: dict[Instruction, list[Instruction]] = {}
    marks: dict[Instruction, Instruction] = {}
    for instruction in program.instructions:
        if _is_async_copy(instruction):
            in_flight.update({var.storage: instruction for var in _on("cpu", instruction)})
            continue
        for var in instruction.reads if in_flight else ():
            copy = in_flight.get(var.storage)
            if copy and _conflicts(copy, instruction, var):
                del in_flight[var.storage]
                mark = marks[copy] = marks.get(copy) or _mark(copy, variables.handle())
                wait = Instruction(instruction.op, GLUE, await_copy, list(mark.results))
                wait.reads, wait.writes = [*mark.results, var], [var]
                before.setdefault(instruction, []).append(wait)
    program.instructions = [
        each for own in program.instructions for each in (*before.get(own, ()), own, marks.get(own)) if each
    ]


def _on(device_type: str, instruction: Instruction) -> list[Var]:
    touched = (*instruction.reads, *results_of(instruction))
    return [var for var in touched if var.storage.device.type == device_type]


def _is_async_copy(instruction: Instruction) -> bool:
    op = instruction.op
    if instruction.role != CALL or op.name not in traits.TRANSFERS or not op.call().get("non_blocking"):
        return False
    return bool(_on("cpu", instruction) and _on("cuda", instruction))


def _conflicts(copy: Instruction, user: Instruction, var: Var) -> bool:
    if var in user.writes:
        return True
    is_download = any(each.storage is var.storage for each in (*copy.writes, *results_of(copy)))
    return is_download and not (returns_only_aliases(user) or has_no_effect(user))


def _mark(copy: Instruction, event: Var) -> Instruction:
    sides = [_on("cuda", copy)[0], _on("cpu", copy)[0]]
    return Instruction(copy.op, GLUE, mark_copy, list(sides), results=[event], reads=sides)
