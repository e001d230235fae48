"""Nodes that stand for a compiled kernel rather than an operator. Their source is parsed here, never run."""

import ast
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath

from etreplay.core.recorded import TensorRef
from etreplay.graph.triton_flow import KernelFlow, kernel_flow
from etreplay.operators.resolve import Operator
from etreplay.trace.model import Node, Trace

_LONGEST_SOURCE = 4 << 20
# Inductor's names for the buffers that a kernel writes.
_WRITTEN = ("out_ptr", "in_out_ptr", "ws_ptr", "semaphores_ptr")
_FIXED_GRID_ARGUMENTS = 3


@dataclass(frozen=True, eq=False)
class KernelSource:
    text: str
    function: str
    parameters: tuple[str, ...]  # Those given at launch; block sizes are not.
    written: frozenset[str]
    extra_arguments: int  # The launch takes these after the parameters.
    flow: KernelFlow

    @property
    def arguments(self) -> int:
        return len(self.parameters) + self.extra_arguments


def is_kernel(node: Node) -> bool:
    return node.attr("kernel_backend") == "triton" or node.name.startswith("triton_")


def kernel_source(node: Node, trace: Trace) -> KernelSource | str:
    """The source of a Triton kernel's node, or else the reason why it cannot be launched."""
    name = PurePosixPath(str(node.attr("kernel_file") or "")).name
    if not name or not node.inputs:
        return "it is a Triton kernel recorded without its arguments; record with record_shapes=True"
    content = trace.resource(name)
    if content is None:
        return "it is a Triton kernel, and the trace's resources folder lacks its source"
    source = _parse(content, node.name)
    if isinstance(source, KernelSource) and len(node.inputs) < source.arguments:
        return "it is a Triton kernel whose source takes more arguments than the trace holds"
    return source


def kernel_operator(node: Node, source: KernelSource | str, trusted: bool) -> Operator:
    """`problem` is None if it may be launched."""
    if isinstance(source, str):  # Any of its arguments may be one that it writes.
        return Operator(node.name, "", (), problem=source, written=tuple(range(len(node.inputs))))
    written = tuple(
        position
        for position, (name, argument) in enumerate(zip(source.parameters, node.inputs, strict=False))
        if name in source.written and type(argument) is TensorRef
    )
    consent = (
        "it is a Triton kernel, and loading it runs Python from the trace; allow that with --trust-kernels"
    )
    return Operator(node.name, "", (), problem=None if trusted else consent, written=written)


@lru_cache(maxsize=1024)
def _parse(content: bytes, name: str) -> KernelSource | str:
    unreadable = "it is a Triton kernel whose source file holds no kernel that Inductor generated"
    if len(content) > _LONGEST_SOURCE:
        return unreadable
    try:
        text = content.decode()
        module = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return unreadable
    kernels = {
        function.name: (function, meta)
        for function in module.body
        if isinstance(function, ast.FunctionDef) and (meta := _inductor_meta(function)) is not None
    }
    if not kernels:
        return unreadable
    function, meta = kernels.get(name) or list(kernels.values())[-1]
    if "grid_type" not in meta:
        return "it is a Triton kernel from torch 2.6 or older, which later versions cannot launch"
    parameters = tuple(each.arg for each in function.args.args if not _is_constant(each))
    mutated = {each.value for each in _walk(meta.get("mutated_arg_names")) if isinstance(each, ast.Constant)}
    # A kernel written by hand names its arguments freely, so any of them may be written.
    by_hand = not any(each.startswith(_WRITTEN) for each in parameters)
    written = frozenset(
        each for each in parameters if by_hand or each.startswith(_WRITTEN) or each in mutated
    )
    extras = meta.get("extra_launcher_args")
    fixed_grid = _FIXED_GRID_ARGUMENTS if getattr(meta["grid_type"], "value", None) == "FixedGrid" else 0
    extra = len(extras.elts) if isinstance(extras, ast.List) else fixed_grid
    try:
        flow = kernel_flow(function, parameters)
    except RecursionError:
        return unreadable
    flow.scattered.update(map(str, mutated - {each for each in parameters if each.startswith("in_out_ptr")}))
    return KernelSource(text, function.name, parameters, written, extra, flow)


def _inductor_meta(function: ast.FunctionDef) -> dict[object, ast.expr] | None:
    calls = (each for each in function.decorator_list if isinstance(each, ast.Call))
    for keyword in (keyword for call in calls for keyword in call.keywords):
        if keyword.arg == "inductor_meta" and isinstance(keyword.value, ast.Dict):
            pairs = zip(keyword.value.keys, keyword.value.values, strict=True)
            return {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}
    return None


def _is_constant(parameter: ast.arg) -> bool:
    return getattr(parameter.annotation, "attr", None) == "constexpr"


def _walk(tree: ast.AST | None) -> list[ast.AST]:
    return list(ast.walk(tree)) if tree else []
