"""Turning a recorded launch of a Triton kernel into an instruction."""

from typing import Any

from etreplay.graph.model import Op, Value
from etreplay.graph.triton import KernelSource
from etreplay.operators.domains import Between, Saved
from etreplay.program.instructions import CALL, Instruction, Var
from etreplay.program.lowering.arguments import UnusableError, check_dtypes
from etreplay.program.lowering.builder import Builder, Fixes, note_range
from etreplay.program.lowering.contents import Contents
from etreplay.recorded import strides_of
from etreplay.torch_private.triton import TritonKernel

_INDEX_DTYPES = ("int32", "int64")


class TritonCalls:
    def __init__(self, builder: Builder, contents: Contents, fixes: Fixes, gpu: str | None) -> None:
        """`gpu` is the one that the recorded configurations were tuned on."""
        self._builder, self._contents, self._fixes, self._gpu = builder, contents, fixes, gpu
        self._loaded: dict[tuple[KernelSource, str], TritonKernel] = {}

    def can_run(self, op: Op) -> bool:
        return self._problem(op) is None

    def add(self, op: Op) -> None:
        if problem := self._problem(op):
            raise UnusableError(problem)
        check_dtypes(op)
        source = op.triton
        assert source is not None
        # What follows these is the stream's handle in the recorded process.
        recorded = op.args[: source.arguments]
        if not all(isinstance(each, Value | int | float) for each in recorded):
            raise UnusableError("it is a Triton kernel with an argument that the trace did not keep")
        args = [self._argument(op, each, source) for each in recorded]
        reads = list(dict.fromkeys(each for each in args if type(each) is Var))
        writes = [args[position] for position in op.operator.written]
        for var in writes:
            var.storage.written = True
            self._contents.forget(var.storage)
        call = self._builder.info(op), CALL, self._kernel(op, source), args
        self._builder.instructions.append(
            Instruction(*call, reads=reads, writes=writes, needs_valid_data=source.index_limit is not None)
        )

    def _kernel(self, op: Op, source: KernelSource) -> TritonKernel:
        config = op.node.attr("triton_config")
        tuned = {self._gpu: config} if self._gpu and config else {}
        return self._loaded.setdefault(
            (source, str(config)), TritonKernel(source.function, source.text, tuned)
        )

    def _problem(self, op: Op) -> str | None:
        if problem := op.operator.problem or self._fixes.failed.get(op.id):
            return problem
        on_gpu = self._builder.placement.target.type == "cuda"
        return None if on_gpu else "it is a Triton kernel, which needs a GPU"

    def _argument(self, op: Op, value: Any, source: KernelSource) -> Any:
        if type(value) is not Value:
            return float(value) if isinstance(value, float) else value
        var, recorded = self._builder.get(value, op), (op.saved or {}).get(value)
        note_range(var, recorded)
        if value in op.writes or value.dtype not in _INDEX_DTYPES:
            return var
        if recorded and recorded.data and value.strides == strides_of(value.ref._replace(strides=None)):
            return self._builder.prepared(value, Saved(recorded.data), None)
        if source.index_limit is None:
            return var
        # Which integers it uses as indices is not known, so all of them get the narrowest bound.
        domain = (
            Between(*recorded.range) if recorded and recorded.range else Between(0, source.index_limit - 1)
        )
        return var if self._contents.satisfy(var, domain) else self._builder.prepared(value, domain, recorded)
