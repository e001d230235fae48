"""Running a program one instruction at a time, where each must be watched, or its failure caught."""

from collections.abc import Sequence
from typing import Any

from etreplay.core.recorded import map_leaves
from etreplay.program.instructions import Instruction, Var


class Interpreter:
    def __init__(self, inputs: Sequence[Var] = (), tensors: Sequence[Any] = ()) -> None:
        self.values: dict[Var, Any] = dict(zip(inputs, tensors, strict=True))

    def call(self, instruction: Instruction) -> list[Any]:
        """Returns one item for each of the instruction's results."""
        kwargs = {name: self.lookup([value])[0] for name, value in instruction.kwargs.items()}
        returned = instruction.function(*self.lookup(instruction.args), **kwargs)
        if len(instruction.results) == 1:
            return [returned]
        return list(returned) if instruction.results else []

    def finish(self, instruction: Instruction, returned: list[Any]) -> None:
        self._bind(instruction.results, returned)
        for var in instruction.frees:
            del self.values[var]

    def run(self, instruction: Instruction) -> None:
        self.finish(instruction, self.call(instruction))

    def lookup(self, arguments: list[Any]) -> list[Any]:
        return map_leaves(arguments, Var, self.values.__getitem__)

    def _bind(self, target: Any, value: Any) -> None:
        if type(target) is Var:
            self.values[target] = value
        elif type(target) is list and any(item is not None for item in target):
            for inner_target, inner_value in zip(target, value, strict=True):
                self._bind(inner_target, inner_value)
