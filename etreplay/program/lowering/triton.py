"""Turning a recorded launch of a Triton kernel into an instruction."""

from functools import partial
from typing import Any

from etreplay.core.dtypes import is_integral
from etreplay.core.recorded import strides_of
from etreplay.graph.model import Op, Value
from etreplay.graph.triton.flow import Change, IndexUse
from etreplay.graph.triton.source import KernelSource
from etreplay.operators.domains import Between, Domain, Made, Saved, intersect
from etreplay.operators.plausible_values import POSITIVE
from etreplay.operators.traits import BLOCK_COUNTS, BLOCK_LISTS
from etreplay.operators.valid_inputs import below
from etreplay.program.instructions import CALL, Instruction, Var
from etreplay.program.lowering.arguments import UnusableError, check_dtypes
from etreplay.program.lowering.builder import Builder, Fixes, note_range
from etreplay.program.lowering.contents import UNKNOWN, Contents
from etreplay.results.model import NEEDS_GPU, WITHHELD
from etreplay.torch_private.triton import TritonKernel


class TritonCalls:
    def __init__(self, builder: Builder, contents: Contents, fixes: Fixes, gpu: str | None) -> None:
        """`gpu` is the one that the recorded configurations were tuned on."""
        self._builder, self._contents, self._fixes, self._gpu = builder, contents, fixes, gpu
        self._loaded: dict[tuple[str, str], TritonKernel] = {}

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
        given = dict(zip(source.parameters, recorded, strict=False))
        domains: dict[str, Domain | None]
        domains = {name: _index_domain(op, given, name, uses) for name, uses in source.flow.indices.items()}
        domains |= {name: Between(*own) for name, own in source.ranges.items()}
        domains |= _block_counts(op, given)
        named = {name: self._argument(op, value, domains.get(name)) for name, value in given.items()}
        args = [
            *named.values(),
            *([op.node.attr("grid") or [1]] if source.is_copy else recorded[len(named) :]),
        ]
        tensors = {name: var for name, var in named.items() if type(var) is Var}
        for name in source.flow.positive & tensors.keys():
            self._contents.satisfy(tensors[name], POSITIVE)
        writes = [args[position] for position in op.operator.written]
        for var in writes:
            var.storage.written = True
        self._note_contents(source, tensors)
        call = self._builder.info(op), CALL, self._kernel(op, source), args
        reads = list(dict.fromkeys(tensors.values()))
        self._builder.instructions.append(
            Instruction(*call, reads=reads, writes=writes, needs_valid_data=any(domains.values()))
        )

    def _note_contents(self, source: KernelSource, tensors: dict[str, Var]) -> None:
        """What later ops need of a cast or a copy can be asked of the tensors that it was made from."""
        contents, written = self._contents, []
        for name in source.written & tensors.keys():
            var, stored, content = tensors[name], source.flow.stores.get(name), UNKNOWN
            if stored and stored.change is Change.COPIED and stored.sources <= tensors.keys():
                content = contents.copy_of([tensors[each] for each in stored.sources], stored.constants, var)
            is_whole = name not in source.flow.scattered and var.covers_storage
            written.append((var, content, is_whole))
        for each in written:
            contents.write(*each)

    def _kernel(self, op: Op, source: KernelSource) -> TritonKernel:
        config = op.node.attr("triton_config")
        tuned = {self._gpu: config} if self._gpu and config else {}
        kernel = TritonKernel(source.function, source.text, None if source.is_copy else tuned)
        return self._loaded.setdefault((source.text, str(config)), kernel)

    def _problem(self, op: Op) -> str | None:
        on_gpu = self._builder.placement.target.type == "cuda"
        problem = op.operator.problem or self._fixes.failed.get(op.id) or (None if on_gpu else NEEDS_GPU)
        return None if problem and self._fixes.is_for_counting and problem.startswith(WITHHELD) else problem

    def _argument(self, op: Op, value: Any, domain: Domain | None) -> Any:
        if type(value) is not Value:
            return float(value) if isinstance(value, float) else value
        var, recorded = self._builder.get(value, op), (op.saved or {}).get(value)
        note_range(var, recorded)
        if recorded and recorded.data and _is_dense(value) and value not in op.writes:
            return self._builder.prepared(value, Saved(recorded.data), None)
        if domain is None or self._contents.satisfy(var, domain):
            return var
        return self._builder.prepared(value, domain, recorded)


def _is_dense(value: Value) -> bool:
    return value.strides == strides_of(value.ref._replace(strides=None))


def _block_counts(op: Op, given: dict[str, Any]) -> dict[str, Made]:
    """Flex attention visits as many blocks as it did, spread evenly over its rows."""
    found = {}
    for name, mean in (op.node.attr("mean_blocks") or {}).items():
        counts, listed = given.get(name), given.get(name.replace(BLOCK_COUNTS, BLOCK_LISTS))
        if type(counts) is Value and type(listed) is Value and _is_dense(counts) and type(mean) is float:
            mean = max(min(listed.numel // max(counts.numel, 1), mean), 0)
            found[name] = Made(partial(_evenly, mean, counts.numel))
    return found


def _evenly(mean: float, rows: int, generator: object) -> list[int]:
    return [int((row + 1) * mean) - int(row * mean) for row in range(rows)]


def _index_domain(op: Op, given: dict[str, Any], name: str, uses: set[IndexUse]) -> Between | None:
    """The valid values of a tensor from which a kernel takes addresses. None if any will do."""
    value = given[name]
    if type(value) is not Value or not is_integral(value.dtype):
        return None
    checked = [use for use in uses if use.limit is not None]
    if not checked and all(use.change is Change.CLAMPED for use in uses):
        return None
    limits = [int(text) if (text := use.limit or "").isdecimal() else given.get(text) for use in checked]
    if (
        checked
        and all(type(each) is int for each in limits)
        and max(use.change for use in checked) < Change.COMPUTED
    ):
        # Not the recorded range: that of labels reaches down to `ignore_index`, past invalid ones.
        return below(min(map(int, filter(None, limits)), default=1))
    recorded = (op.saved or {}).get(value)
    seen = intersect(Between(*recorded.range), Between(0)) if recorded and recorded.range else None
    return seen or Between(0, 0)
