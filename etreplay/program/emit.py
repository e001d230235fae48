"""Instructions as a Python function.

No text from a trace reaches the source: numbers are written out, and every other object, strings included,
is looked up by a name made here.
"""

from __future__ import annotations

import builtins
import keyword
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from etreplay.graph.model import leaves
from etreplay.program.binding import as_subscript
from etreplay.program.model import Instruction, Var

FILENAME = "<etreplay step>"
_HEADER_LINES = 2


@dataclass
class Code:
    """`function(inputs)` runs the instructions and returns the outputs as a list."""

    function: Callable[[Sequence[Any]], list[Any]]
    source: str
    instructions: Sequence[Instruction]  # One for each line of the body.

    def culprit(self, traceback: TracebackType | None) -> Instruction | None:
        """The instruction that an exception came from."""
        while traceback is not None:
            if traceback.tb_frame.f_code is self.function.__code__:
                return self.at_line(traceback.tb_lineno)
            traceback = traceback.tb_next
        return None

    def at_line(self, number: int) -> Instruction | None:
        index = number - _HEADER_LINES - 1
        return self.instructions[index] if 0 <= index < len(self.instructions) else None


def emit(
    instructions: Sequence[Instruction],
    inputs: Sequence[Var],
    outputs: Sequence[Var] = (),
    after_each: Callable[[], Any] | None = None,
) -> Code:
    writer = _Writer(kept=set(outputs))
    suffix = f"; {writer.constant(after_each)}()" if after_each else ""
    lines = [
        "def step(inputs):",
        f"    [{', '.join(var.name for var in inputs)}] = inputs{suffix}",
        *(f"    {writer.statement(each)}{suffix}  # node {each.op.id:d}" for each in instructions),
        f"    return [{', '.join(var.name for var in outputs)}]",
    ]
    source = "\n".join(lines) + "\n"
    exec(compile(source, FILENAME, "exec"), writer.namespace)
    return Code(writer.namespace.pop("step"), source, instructions)


class _Writer:
    def __init__(self, kept: set[Var]) -> None:
        # torch's C++ imports modules through the builtins of the calling frame.
        self.namespace: dict[str, Any] = {"__builtins__": vars(builtins)}
        self._names: dict[int, str] = {}
        self._kept = kept

    def statement(self, instruction: Instruction) -> str:
        frees = [var for var in instruction.frees if var not in self._kept]
        results, call = instruction.results, self._call(instruction)
        bound = set(leaves(results, Var))
        if bound <= set(frees):
            names = [var.name for var in frees if var not in bound]
        else:
            target = self._target(results[0] if len(results) == 1 else results)
            call = f"{target} = {call}"
            names = [var.name for var in frees] + ["_"] * ("_" in target)
        return f"{call}; del {', '.join(names)}" if names else call

    def constant(self, value: Any) -> str:
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = f"{'f' if callable(value) else 'c'}{len(self._names)}"
            self.namespace[name] = value
        return name

    def _call(self, instruction: Instruction) -> str:
        index = as_subscript(instruction.overload, instruction.args)
        if index is not None:
            return f"{instruction.args[0].name}[{self.constant(index)}]"
        arguments = [self._expression(argument) for argument in instruction.args]
        if instruction.overload is None and instruction.kwargs:
            # The names may be the trace's own, where a substitute stands for an unknown op.
            pairs = (
                f"{self.constant(name)}: {self._expression(v)}" for name, v in instruction.kwargs.items()
            )
            arguments.append(f"**{{{', '.join(pairs)}}}")
        else:
            arguments += [self._keyword(name, value) for name, value in instruction.kwargs.items()]
        return f"{self.constant(instruction.function)}({', '.join(arguments)})"

    def _keyword(self, name: str, value: Any) -> str:
        if name.isidentifier() and not keyword.iskeyword(name):
            return f"{name}={self._expression(value)}"
        return f"**{{{self.constant(name)}: {self._expression(value)}}}"

    def _expression(self, value: Any) -> str:
        kind = type(value)
        if kind is Var:
            return value.name
        if kind is list:
            items = ", ".join(map(self._expression, value))
            return (
                f"({items},)" if value and type(value[0]) is int else f"[{items}]"
            )  # A tuple is built once.
        if value is None or kind is bool or kind is int or (kind is float and math.isfinite(value)):
            return repr(value)
        return self.constant(value)

    def _target(self, result: Any) -> str:
        if type(result) is list and any(leaves(result, Var)):
            return f"[{', '.join(map(self._target, result))}]"
        return result.name if type(result) is Var else "_"
