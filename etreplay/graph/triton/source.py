"""Nodes that stand for a compiled kernel rather than an operator. Their source is parsed here, never run."""

import ast
import hmac
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from etreplay.core import trust
from etreplay.core.dtypes import is_integral
from etreplay.core.recorded import TensorRef, extent
from etreplay.graph.triton.accesses import Tensor, accesses
from etreplay.graph.triton.bounds import ANY
from etreplay.graph.triton.flow import KernelFlow, kernel_flow
from etreplay.operators.resolve import Operator
from etreplay.trace.model import NOT_COPIED, Node, Trace

_LONGEST_SOURCE = 4 << 20
# Inductor's names for the buffers that a kernel writes.
_WRITTEN = ("out_ptr", "in_out_ptr", "ws_ptr", "semaphores_ptr")
_FIXED_GRID_ARGUMENTS = 3
_LAUNCHER = "_launch"  # The function that ends the recorder's copy of a hand-written kernel.


@dataclass(frozen=True, eq=False)
class KernelSource:
    text: str
    function: str
    parameters: tuple[str, ...]  # Those given at launch; block sizes are not.
    written: frozenset[str]
    extra_arguments: int = 0  # The launch takes these after the parameters.
    has_fixed_grid: bool = False  # Then those are its grid.
    flow: KernelFlow = field(default_factory=KernelFlow)
    is_copy: bool = False  # The recorder made it, of a kernel that Inductor had no part in.
    by_hand: ast.Module | None = None  # It ends in a function that launches the kernel.
    # For one launch of such a kernel: the ranges that keep it within its tensors, or why none do.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    problem: str | None = None

    @property
    def arguments(self) -> int:
        return len(self.parameters) + self.extra_arguments


class Kernels:
    """Those of one trace."""

    def __init__(self, trace: Trace, trusts_all: bool) -> None:
        self._resource, self._trusts_all = lru_cache(trace.resource), trusts_all

    def of(self, node: Node) -> tuple[Operator, KernelSource | None]:
        """The operator has no `problem` if the kernel may be launched."""
        source = self._source(node)
        if isinstance(source, str):  # Any of its arguments may be one that it writes.
            return Operator(node.name, "", (), problem=source, written=tuple(range(len(node.inputs)))), None
        written = tuple(
            position
            for position, (name, argument) in enumerate(zip(source.parameters, node.inputs, strict=False))
            if name in source.written and type(argument) is TensorRef
        )
        problem = source.problem or (None if self._trusts_all else _why_untrusted(node, source))
        return Operator(node.name, "", (), problem=problem, written=written), source

    def _source(self, node: Node) -> KernelSource | str:
        """Or else the reason why it cannot be launched."""
        name = PurePosixPath(str(node.attr("kernel_file") or "")).name
        if not name or not node.inputs:
            return "it is a Triton kernel recorded without its arguments; record with record_shapes=True"
        if name == NOT_COPIED:
            return "it is a Triton kernel that takes or names an object which the recorder cannot copy"
        if (content := self._resource(name)) is None:
            return "it is a Triton kernel, and the trace's resources folder lacks its source"
        if isinstance(source := _parse(content, node.name), str):
            return source
        if len(node.inputs) < source.arguments:
            return "it is a Triton kernel whose source takes more arguments than the trace holds"
        if source.by_hand is None:
            return source
        saved = tuple(bool(type(each) is TensorRef and each.data) for each in node.inputs)
        tuned = (node.attr("triton_config") or {}).items()
        config = tuple((name, value) for name, value in tuned if isinstance(value, int | str))
        return _for_launch(source, tuple(map(_argument, node.inputs)), saved, _grid(node, source), config)


def _grid(node: Node, source: KernelSource) -> tuple[int, ...]:
    """Inductor computes the grid of a kernel that it tunes, and then it may be of any size."""
    if source.is_copy:
        return tuple(node.attr("grid") or ())
    given = node.inputs[len(source.parameters) : source.arguments]
    is_known = source.has_fixed_grid and all(type(each) is int for each in given)
    return tuple(given) if is_known else (2**31,) * _FIXED_GRID_ARGUMENTS


def _why_untrusted(node: Node, source: KernelSource) -> str | None:
    """The text that is checked here is the one that gets loaded."""
    advice = f"{trust.UNTRUSTED}; it is Python, so run it with --trust-kernels only if you trust the trace"
    if not (given := node.attr("signature")):
        return advice
    try:
        own = trust.signature(trust.read_key(), source.text.encode(), node.name, node.inputs, node.attrs)
    except FileNotFoundError:
        return advice
    except OSError as error:
        return f"{trust.UNTRUSTED}, since {trust.key_file()} cannot be used: {error.strerror}"
    return None if hmac.compare_digest(own.encode(), given.encode(errors="replace")) else advice


def _argument(value: Any) -> Tensor | float:
    """A negative index is a mark that a kernel skips, such as -100, so a replay has none."""
    if type(value) is not TensorRef:
        return value if isinstance(value, int) else 0.0
    low, high = (0, 1) if value.dtype == "bool" else value.range or (0, 0)
    is_whole = value.dtype == "bool" or is_integral(value.dtype)
    return Tensor(extent(value) - value.offset, (min(max(low, 0), high), high) if is_whole else ANY)


@lru_cache(maxsize=4096)
def _for_launch(
    source: KernelSource,
    arguments: tuple[Any, ...],
    saved: tuple[bool, ...],
    grid: tuple[int, ...],
    config: tuple[tuple[str, Any], ...],
) -> KernelSource:
    assert source.by_hand is not None
    given = dict(config) | dict(zip(source.parameters, arguments, strict=False))
    found = accesses(source.by_hand, given, grid)
    exact = {name for name, has_data in zip(source.parameters, saved, strict=False) if has_data}
    exact -= found.written
    doubt = next((text for sources, text in found.doubts.items() if not (sources and sources <= exact)), None)
    ranges = {name: given[name].range for name in found.steering if given[name].range is not ANY}
    problem = doubt and f"it is a Triton kernel, and {doubt}"
    if doubt and all(sources and sources <= ranges.keys() - found.written for sources in found.doubts):
        problem = f"{problem}; record with --save-data"
    return replace(source, written=frozenset(found.written), ranges=ranges, problem=problem)


@lru_cache(maxsize=1024)
def _parse(content: bytes, name: str) -> KernelSource | str:
    unreadable = "it is a Triton kernel whose source file holds no kernel from Inductor or the recorder"
    if len(content) > _LONGEST_SOURCE:
        return unreadable
    try:
        text = content.decode()
        module = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return unreadable
    match module.body[-1:]:
        case [ast.FunctionDef(launcher, ast.arguments(args=[*given, _]))] if launcher == _LAUNCHER:
            parameters = tuple(each.arg for each in given)
            return KernelSource(text, name, parameters, frozenset(), is_copy=True, by_hand=module)
    kernels = {
        function.name: (function, meta)
        for function in module.body
        if isinstance(function, ast.FunctionDef) and (meta := _entries(_setting(function, "inductor_meta")))
    }
    if not kernels:
        return unreadable
    function, meta = kernels.get(name) or list(kernels.values())[-1]
    if "grid_type" not in meta:
        return "it is a Triton kernel from torch 2.6 or older, which later versions cannot launch"
    extras = meta.get("extra_launcher_args")
    is_fixed = getattr(meta["grid_type"], "value", None) == "FixedGrid"
    extra = len(extras.elts) if isinstance(extras, ast.List) else _FIXED_GRID_ARGUMENTS * is_fixed
    parameters = tuple(each.arg for each in function.args.args if not _is_constant(each))
    if _setting(function, "custom_kernel"):
        _add_launcher(module, function)
        return KernelSource(text, function.name, parameters, frozenset(), extra, is_fixed, by_hand=module)
    mutated = {each.value for each in _walk(meta.get("mutated_arg_names")) if isinstance(each, ast.Constant)}
    # A template may name its arguments freely, and then any of them may be written.
    is_free = not any(each.startswith(_WRITTEN) for each in parameters)
    written = frozenset(
        each for each in parameters if is_free or each.startswith(_WRITTEN) or each in mutated
    )
    try:
        flow = kernel_flow(function, parameters)
    except RecursionError:
        return unreadable
    flow.scattered.update(map(str, mutated - {each for each in parameters if each.startswith("in_out_ptr")}))
    return KernelSource(text, function.name, parameters, written, extra, is_fixed, flow)


def _add_launcher(module: ast.Module, function: ast.FunctionDef) -> None:
    """For a user's kernel within compiled code, as a copy has one."""
    constants = _entries(_entries(_setting(function, "triton_meta")).get("constants"))
    keywords = [ast.keyword(a.arg, constants.get(a.arg, ast.Name(a.arg))) for a in function.args.args]
    launcher = copy(function)
    launcher.name, launcher.body = _LAUNCHER, [ast.Expr(ast.Call(ast.Name(function.name), [], keywords))]
    module.body.append(launcher)


def _setting(function: ast.FunctionDef, name: str) -> ast.expr | None:
    """One that a decorator is given."""
    calls = (each for each in function.decorator_list if isinstance(each, ast.Call))
    return next((each.value for call in calls for each in call.keywords if each.arg == name), None)


def _entries(literal: ast.expr | None) -> dict[object, ast.expr]:
    pairs = zip(literal.keys, literal.values, strict=True) if isinstance(literal, ast.Dict) else ()
    return {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}


def _is_constant(parameter: ast.arg) -> bool:
    return getattr(parameter.annotation, "attr", None) == "constexpr"


def _walk(tree: ast.AST | None) -> list[ast.AST]:
    return list(ast.walk(tree)) if tree else []
