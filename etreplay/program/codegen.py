"""The one code generator. What it writes is what runs, and with comments what `print` and `export` give.

Text from a trace gets into the source only as a string literal, or as a comment of harmless characters.
Names come from torch's registry and from Python functions, never from the trace.
"""

import builtins
import keyword
import linecache
import math
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from traceback import walk_tb
from types import FunctionType, MethodType, TracebackType
from typing import Any

import torch

from etreplay.core.collector import long_lived
from etreplay.core.recorded import leaves
from etreplay.program.instructions import CALL, HELPER, HOLD, ISSUE, WAIT, Block, Instruction, Var
from etreplay.program.library import Streams
from etreplay.torch_private import dispatcher

_UNSAFE = re.compile(r"[^\w .,:;()\[\]<>'`/+*=?#!-]", re.ASCII)
_COMMENT_LENGTH = 240
_VARIABLE = re.compile(r"[a-z]+\d[\d_]*")  # The form of a Var's name.
_RESERVED = {"torch", "step", "inputs", "device", "network", "_", *dir(builtins), *keyword.kwlist}
_METHOD = "torch.Tensor."
_SLICE = torch.ops.aten.slice.Tensor
_INSTRUCTIONS = "__instructions__"  # A global of generated code, with the instruction of each line.
_CLOCK = "clock"
_file_numbers = count(1)

Line = tuple[str, Instruction | None]  # With the instruction that it belongs to.


@dataclass(frozen=True)
class Code:
    """`function(inputs)` runs a block, and returns its outputs as a list."""

    function: Callable[[Sequence[Any]], list[Any]]
    filename: str
    instructions: Sequence[Instruction | None]  # For each line.

    def calling(self, after_each: Callable[[], Any]) -> Callable[[Sequence[Any]], list[Any]]:
        """The function with another `after_each` than it was generated with."""
        return FunctionType(self.function.__code__, self.function.__globals__ | {_CLOCK: after_each})


def failed_instruction(traceback: TracebackType | None) -> Instruction | None:
    """The one that an exception came from, in the outermost generated function that it passed through."""
    for frame, line in walk_tb(traceback):
        if instructions := frame.f_globals.get(_INSTRUCTIONS):
            return instructions[line - 1]
    return None


@long_lived()
def generate(block: Block, after_each: Callable[[], Any] | None = None) -> Code:
    """Compile the block to a function. `after_each` is called at its start and after each instruction."""
    writer = Writer(with_comments=False)
    lines = writer.function(block, after_each)
    texts, filename = [f"{text}\n" for text, _ in lines], f"<etreplay {block.name} #{next(_file_numbers)}>"
    # torch's C++ imports modules through the builtins of the calling frame.
    namespace = {"__builtins__": vars(builtins), "torch": torch, **writer.constants}
    instructions = namespace[_INSTRUCTIONS] = [instruction for _, instruction in lines]
    exec(compile("".join(texts), filename, "exec"), namespace)
    function = namespace.pop(block.name)
    linecache.cache[filename] = (len(texts), None, texts, filename)  # So that tracebacks show the line.
    weakref.finalize(function.__code__, linecache.cache.pop, filename, None).atexit = False
    return Code(function, filename, instructions)


def listing(block: Block) -> str:
    """The block's source, after that of the blocks which it calls."""
    writer = Writer()
    blocks = [*(each.body for each in block.walk() if each.body), block]
    return "\n\n".join("".join(f"{text}\n" for text, _ in writer.function(each)) for each in blocks)


def comment(text: str) -> str:
    """One line of ASCII. It must not be among a file's first two, where it could declare an encoding."""
    return f"# {_UNSAFE.sub('?', text)[:_COMMENT_LENGTH]}".rstrip()


class Writer:
    """Turns instructions into lines. Objects that have no literal get a name, and are kept in `constants`."""

    def __init__(self, with_comments: bool = True) -> None:
        self._with_comments = with_comments
        self.constants: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        self._callees: dict[Callable[..., Any], str] = {}

    def function(self, block: Block, after_each: Callable[[], Any] | None = None) -> list[Line]:
        clock = f"{self._constant(after_each, _CLOCK)}()" if after_each else None
        inputs = [
            f"    {var.name},  {comment(_layout(var)) if self._with_comments else ''}" for var in block.inputs
        ]
        opening = ["[", *inputs, "] = inputs"] if inputs else []
        lines: list[Line] = [(f"def {block.name}(inputs):", None)]
        lines += [(f"    {text}", None) for text in (*opening, clock) if text]
        kept = set(block.outputs)
        for each in block.instructions:
            lines += [(f"    {text}", each) for text in (*self.statements(each, kept), clock) if text]
        return [*lines, (f"    return [{_names(block.outputs)}]", None)]

    def statements(self, instruction: Instruction, kept: Collection[Var] = ()) -> list[str]:
        call, defined = self._call(instruction), instruction.defines
        dropped = [var for var in instruction.frees if var not in kept]
        is_named = not set(defined).issubset(dropped)  # Python itself drops a result that gets no name.
        freed = [var.name for var in dropped if is_named or var not in defined]
        if is_named:
            target = ", ".join(map(_target, instruction.results))
            call = f"{target} = {call}"
            if len(instruction.results) != 1 or type(instruction.results[0]) is list:
                freed += ["_"] if re.search(r"\b_\b", target) else []
        if self._with_comments and (note := _note(instruction, defined)):
            call = f"{call}  # {note}"
        return [call, f"del {', '.join(freed)}"] if freed else [call]

    def value(self, value: Any) -> str:
        kind = type(value)
        if kind is Var:
            return value.name
        if kind is list:
            items = ", ".join(map(self.value, value))
            if value and type(value[0]) is int:  # Python builds a tuple of numbers only once.
                return f"({items},)" if len(value) == 1 else f"({items})"
            return f"[{items}]"
        if value is None or kind in (bool, int, str, bytes):
            return ascii(value)
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else re.sub("(?=inf|nan)", "torch.", str(value))
        if kind is complex:
            return f"complex({self.value(value.real)}, {self.value(value.imag)})"
        if kind in (torch.dtype, torch.layout, torch.memory_format):
            return str(value)
        if isinstance(value, dispatcher.Overload):
            return dispatcher.overload_path(value)
        return self._constant(value, str(value) if kind is torch.device else kind.__name__.lower())

    def _call(self, instruction: Instruction) -> str:
        args = instruction.args
        is_slice = instruction.overload is _SLICE and instruction.function is not _SLICE
        if is_slice and (index := _subscript(args)):
            return f"{args[0].name}[{index}]"
        arguments = list(map(self.value, args))
        for name, value in instruction.kwargs.items():
            # A substitute for an unknown op is called with the keywords of the trace.
            is_trusted = instruction.overload is not None or instruction.role == HELPER
            is_name = is_trusted and name.isidentifier() and not keyword.iskeyword(name)
            arguments.append(
                f"{name}={self.value(value)}" if is_name else f"**{{{name!a}: {self.value(value)}}}"
            )
        callee = self._callee(instruction)
        if callee.startswith(_METHOD) and args and type(args[0]) is Var:
            callee = f"{arguments.pop(0)}.{callee.removeprefix(_METHOD)}"
        return f"{callee}({', '.join(arguments)})"

    def _callee(self, instruction: Instruction) -> str:
        function, op = instruction.function, instruction.op
        if instruction.body:
            self.constants[instruction.body.name] = function
            return instruction.body.name
        if instruction.role == ISSUE and op.collective:
            return self._constant(function, f"{op.collective.kind}_{op.id:d}")
        if function not in self._callees:
            self._callees[function] = self._function_name(function, instruction.overload)
        return self._callees[function]

    def _function_name(self, function: Callable[..., Any], overload: dispatcher.Overload | None) -> str:
        if function is overload:
            return self.value(function)
        if type(function) is MethodType and type(function.__self__) is Streams:
            return f"{self.value(function.__self__)}.{function.__name__}"
        path = dispatcher.binding_path(function) or ""
        if path.count(".") == 1 or path.startswith(_METHOD):
            return path
        # Each dot of a longer path would be looked up again in every call.
        name = overload.name() if overload else getattr(function, "__name__", type(function).__name__)
        # The prefix keeps a user's name from hiding one that an exported script needs.
        is_ours = overload or (getattr(function, "__module__", None) or "").startswith("etreplay.program")
        return self._constant(function, name.replace("::", "_") if is_ours else f"substitute_{name}")

    def _constant(self, value: Any, hint: str) -> str:
        key = value if type(value) is torch.device else id(value)
        if key not in self._names:
            name = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")
            is_taken = name in self.constants or name in _RESERVED or _VARIABLE.fullmatch(name)
            if is_taken or not name[:1].isalpha():
                name = f"_{name}_{len(self.constants)}"
            self._names[key], self.constants[name] = name, value
        return self._names[key]


def _note(instruction: Instruction, defined: list[Var]) -> str:
    node = instruction.op.id
    if instruction.body or not node:
        return ""
    if instruction.role == WAIT:
        return f"for node {', '.join(str(op.id) for op in instruction.awaited)}"
    if instruction.role in (HELPER, HOLD):
        return f"for node {node:d}"
    parts = [f"node {node:d}"]
    if module := instruction.op.site.module_path:
        parts.append(comment(module)[2:])
    if instruction.role == CALL and instruction.overload is None:
        parts.append(f"in place of {comment(instruction.op.name)[2:]}")
    parts += [_layout(var) for var in defined[:4] if not var.is_handle]
    return ", ".join([*parts, "..."] if len(defined) > 4 else parts)


def _layout(var: Var) -> str:
    return "handle" if var.is_handle else _layout_text(var.ref.dtype, var.ref.shape)


@lru_cache(maxsize=4096)
def _layout_text(dtype: str, shape: tuple[int, ...]) -> str:
    return _UNSAFE.sub("?", f"{dtype}{list(shape)}")


def _names(variables: Iterable[Var]) -> str:
    return ", ".join(var.name for var in variables)


def _target(result: Any) -> str:
    if type(result) is list and any(leaves(result, Var)):
        return f"[{', '.join(map(_target, result))}]"
    return result.name if type(result) is Var else "_"


def _subscript(args: list[Any]) -> str | None:
    """The `index` for which `x[index]` is this call of aten::slice, which has no other fast binding."""
    defaults: list[Any] = [None, 0, None, None, 1]
    tensor, dim, start, end, step = args + defaults[len(args) :]
    if type(tensor) is not Var or not all(type(each or 0) is int for each in (dim, start, end, step)):
        return None
    shape = tensor.ref.shape
    if not shape or dim not in (0, len(shape) - 1) or step < 1:
        return None
    if slice(start, end, step).indices(shape[dim]) == (0, shape[dim], 1):
        return None  # A subscript may skip a slice that takes everything.
    bounds = (start, end) if step == 1 else (start, end, step)
    index = ":".join("" if bound is None else f"{bound:d}" for bound in bounds)
    return f"..., {index}" if dim else index
