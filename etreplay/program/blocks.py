"""Runs of steps that become one call: a compiled region, or a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from etreplay.program.model import Instruction, Var
from etreplay.program.work import Work, results_of, with_frees

BLOCK = "block"

# Steps that form a block, or one that runs by itself.
Group = list[Instruction] | Instruction


@dataclass(eq=False)
class Block:
    steps: list[Instruction]
    body: list[Instruction]  # The steps with their views and frees.
    inputs: list[Var]
    outputs: list[Var]
    written: list[Var]  # Among the inputs.

    def called_as(self, function: Callable[[list[Any]], Any]) -> Instruction:
        """The step that takes this block's place. `function` maps its inputs to its outputs."""
        return Instruction(
            self.steps[0].op,
            BLOCK,
            function,
            [self.inputs],
            results=[self.outputs],
            reads=self.inputs,
            writes=self.written,
        )


def wire(work: Work, groups: Sequence[Group], kept: Iterable[Var]) -> list[Block | Instruction]:
    """Each block returns what a later group reads, and what it makes of `kept`."""
    needed = set(kept)
    wired: list[Block | Instruction] = []
    for group in reversed(groups):
        body = work.with_views(group if isinstance(group, list) else [group])
        made = dict.fromkeys(var for instruction in body for var in results_of(instruction))
        inputs = list(dict.fromkeys(var for each in body for var in each.reads if var not in made))
        if isinstance(group, list):
            outputs = [var for var in made if var in needed]
            written = {work.root(var) for step in group for var in step.writes}
            body = with_frees(body, (*inputs, *outputs))
            wired.append(Block(group, body, inputs, outputs, [var for var in inputs if var in written]))
        else:
            wired.append(group)
        needed.update(inputs)
    return wired[::-1]
