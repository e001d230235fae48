"""Turning a recorded kernel launch into an instruction."""

from __future__ import annotations

from typing import Any

from etreplay.graph.kernels import KernelSource, kernel_source
from etreplay.graph.model import Op, Value
from etreplay.operators.domains import Between, Saved
from etreplay.program.arguments import UnusableError, check_dtypes
from etreplay.program.contents import Contents
from etreplay.program.model import CALL, Fixes, Instruction, Program, Var, strides_of
from etreplay.program.variables import Variables, note_range
from etreplay.torch_private.triton import TritonKernel

_INDEX_DTYPES = ("int32", "int64")


class Kernels:
    def __init__(self, program: Program, variables: Variables, contents: Contents, fixes: Fixes) -> None:
        self._program, self._variables, self._contents, self._fixes = program, variables, contents, fixes
        self._loaded: dict[tuple[KernelSource, str], TritonKernel] = {}

    def can_run(self, op: Op) -> bool:
        return self._problem(op) is None

    def add(self, op: Op) -> None:
        if problem := self._problem(op):
            raise UnusableError(problem)
        check_dtypes(op)
        source = kernel_source(op.node, self._program.graph.trace)
        assert isinstance(source, KernelSource)
        # What follows these is the stream's handle in the recorded process.
        recorded = op.args[: source.arguments]
        if not all(isinstance(each, Value | int | float) for each in recorded):
            raise UnusableError("it is a Triton kernel with an argument that the trace did not keep")
        args = [self._argument(op, each, source) for each in recorded]
        instruction = Instruction(
            op, CALL, self._kernel(op, source), args, guarded=source.index_limit is not None
        )
        instruction.reads = list(dict.fromkeys(each for each in args if type(each) is Var))
        instruction.writes = [args[position] for position in op.operator.written]
        for var in instruction.writes:
            var.storage.written = True
            self._contents.forget(var.storage)
        self._program.instructions.append(instruction)

    def _kernel(self, op: Op, source: KernelSource) -> TritonKernel:
        baseline, config = self._program.graph.trace.baseline, op.node.attr("triton_config")
        tuned = {baseline.device: config} if baseline and baseline.device and config else {}
        return self._loaded.setdefault(
            (source, str(config)), TritonKernel(source.function, source.text, tuned)
        )

    def _problem(self, op: Op) -> str | None:
        if problem := op.operator.problem or self._fixes.failed.get(op.id):
            return problem
        on_gpu = self._program.placement.target.type == "cuda"
        return None if on_gpu else "it is a Triton kernel, which needs a GPU"

    def _argument(self, op: Op, value: Any, source: KernelSource) -> Any:
        if type(value) is not Value:
            return float(value) if isinstance(value, float) else value
        var, recorded = self._variables.get(value, op), (op.facts or {}).get(value)
        note_range(var, recorded)
        if value in op.writes or value.dtype not in _INDEX_DTYPES:
            return var
        if recorded and recorded.data and value.strides == strides_of(value.ref._replace(strides=None)):
            return self._variables.prepared(value, Saved(recorded.data), None)
        if source.index_limit is None:
            return var
        # Which integers it uses as indices is not known, so all of them get the narrowest bound.
        domain = (
            Between(*recorded.range) if recorded and recorded.range else Between(0, source.index_limit - 1)
        )
        return (
            var if self._contents.satisfy(var, domain) else self._variables.prepared(value, domain, recorded)
        )
