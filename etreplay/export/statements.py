"""Instructions as statements that people can read and that need no table of constants.

Text from a trace gets in only as a string literal, or as a comment of harmless characters.
"""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch

from etreplay.errors import InputError
from etreplay.export.bundle import Bundle, NotCopyableError
from etreplay.graph.model import leaves
from etreplay.program.binding import as_subscript
from etreplay.program.model import CALL, GLUE, WAIT, Instruction, Program, Var
from etreplay.torch_private import dispatcher
from etreplay.torch_private.naming import binding_path, overload_path

_UNSAFE = re.compile(r"[^\w .,:;()\[\]<>'`/+*=?#!-]", re.ASCII)
_COMMENT_LENGTH = 240
_METHOD = "torch.Tensor."


class Expression(str):
    """Source that stands as it is where a value is expected."""


def comment(text: str) -> str:
    """One line of ASCII. It must not be among a file's first two, where it could declare an encoding."""
    return f"# {_UNSAFE.sub('?', text)[:_COMMENT_LENGTH]}".rstrip()


class Statements:
    def __init__(self, program: Program, bundle: Bundle) -> None:
        self._program, self._bundle = program, bundle
        self.bindings: dict[str, str] = {}  # A name for each expression that is better looked up once.

    def lines(self, instruction: Instruction) -> list[str]:
        try:
            call = self._call(instruction)
        except NotCopyableError as reason:
            op = instruction.op
            raise InputError(
                f"{self._program.describe(op)} cannot be written into a script: {reason}. Make its "
                f"substitute a plain `def`, or leave the op out with --skip '{op.name}'."
            ) from None
        results, freed = instruction.results, [var.name for var in instruction.frees]
        bound = set(leaves(results, Var))
        if bound <= set(instruction.frees):
            freed = [var.name for var in instruction.frees if var not in bound]
        else:
            target = _target(results[0]) if len(results) == 1 else ", ".join(map(_target, results))
            call = f"{target} = {call}"
            freed += ["_"] * ("_" in target)
        return [f"{call}  {comment(self._note(instruction))}", *([f"del {', '.join(freed)}"] * bool(freed))]

    def _note(self, instruction: Instruction) -> str:
        op, role = instruction.op, instruction.role
        if role == WAIT:
            return f"wait for node {', '.join(str(each.id) for each in instruction.awaited)}"
        if role == GLUE:
            return f"for node {op.id}"
        made = [f"{var.ref.dtype}{list(var.ref.shape)}" for var in leaves(instruction.results, Var)]
        results = f" -> {', '.join(made[:4])}{', ...' * (len(made) > 4)}" if made and role == CALL else ""
        by = self._program.substituted.get(op)
        return f"node {op.id} {op.name}({op.shapes}){results}" + (f", substituted by {by}" if by else "")

    def _call(self, instruction: Instruction) -> str:
        args = instruction.args
        index = as_subscript(instruction.overload, args)
        if index is not None:
            return f"{args[0].name}[{', '.join(map(_index, index if type(index) is tuple else [index]))}]"
        arguments = list(map(self.value, args))
        for name, value in instruction.kwargs.items():
            # A substitute for an unknown op is called by the names in the trace.
            is_torchs = instruction.overload and name.isidentifier() and not keyword.iskeyword(name)
            arguments.append(
                f"{name}={self.value(value)}" if is_torchs else f"**{{{name!a}: {self.value(value)}}}"
            )
        function = self._function(instruction.function, instruction.overload)
        if function.startswith(_METHOD) and args and type(args[0]) is Var:
            function = f"{arguments.pop(0)}.{function.removeprefix(_METHOD)}"
        return f"{function}({', '.join(arguments)})"

    def _function(self, function: Callable[..., Any], overload: dispatcher.Overload | None) -> str:
        if overload is not None and function is dispatcher.builtin(overload):
            return self._bound(overload.name(), overload_path(overload, builtin=True))
        path = self.value(function)
        if path.startswith(_METHOD) or (path.count(".") <= 1 and "(" not in path):
            return path
        return self._bound(getattr(function, "__name__", "call"), path)

    def _bound(self, hint: str, expression: str, prefix: str = "op") -> str:
        if expression not in self.bindings:
            name = f"{prefix}_" + re.sub(r"\W+", "_", hint.removeprefix("aten::"), flags=re.ASCII).strip("_")
            taken = name in self.bindings.values()
            self.bindings[expression] = f"{name}_{len(self.bindings)}" if taken else name
        return self.bindings[expression]

    def value(self, value: Any) -> str:
        kind = type(value)
        if kind is Var:
            return value.name
        if kind is Expression:
            return value
        if kind is list or kind is tuple:
            items = ", ".join(map(self.value, value))
            is_tuple = kind is tuple or (value and type(value[0]) is int)  # A tuple is built only once.
            return f"({items}{',' * (len(value) == 1)})" if is_tuple else f"[{items}]"
        if value is None or kind in (bool, int, str, bytes):
            return ascii(value)
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
        if kind is complex:
            return f"complex({self.value(value.real)}, {self.value(value.imag)})"
        if kind is torch.device:
            return self._device(value)
        if kind is dict:
            return f"{{{', '.join(f'{self.value(key)}: {self.value(item)}' for key, item in value.items())}}}"
        if kind in (set, frozenset):
            return f"{kind.__name__}({self.value(sorted(value))})"
        if kind in (torch.dtype, torch.layout, torch.memory_format):
            return str(value)
        return self._object(value)

    def _device(self, device: torch.device) -> str:
        target = self._program.placement.target
        if device == target:
            return "device"
        return self._bound(str(device), f"torch.device({str(device)!a})", prefix="on")

    def _object(self, value: Any) -> str:
        if isinstance(value, dispatcher.Overload):
            return overload_path(value)
        if type(value) is partial:
            keywords = [f"**{{{name!a}: {self.value(item)}}}" for name, item in value.keywords.items()]
            return f"partial({', '.join([*map(self.value, (value.func, *value.args)), *keywords])})"
        if is_dataclass(value) and not isinstance(value, type):
            items = ", ".join(self.value(getattr(value, field.name)) for field in fields(value))
            return f"{self._bundle.path(type(value))}({items})"
        if isinstance(value, tuple):
            return f"{self._bundle.path(type(value))}({', '.join(map(self.value, value))})"
        if type(value) is FunctionType and "<locals>" in value.__qualname__:
            maker, captured = self._bundle.maker(value)
            if any(item is value for item in captured):
                raise NotCopyableError("it is an inner function that calls itself")
            return f"{maker}({', '.join(map(self.value, captured))})"
        return binding_path(value) or self._bundle.path(value)


def _target(result: Any) -> str:
    if type(result) is list and any(leaves(result, Var)):
        return f"[{', '.join(map(_target, result))}]"
    return result.name if type(result) is Var else "_"


def _index(index: Any) -> str:
    if index is ...:
        return "..."
    start, stop = ("" if bound is None else f"{bound:d}" for bound in (index.start, index.stop))
    return f"{start}:{stop}" + (f":{index.step:d}" if index.step != 1 else "")
