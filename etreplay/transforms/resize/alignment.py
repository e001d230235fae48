"""Lining up one rank's recordings, call by call and argument by argument."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.core.recorded import Packed, TensorRef, layout_text
from etreplay.core.text import excerpt, printable
from etreplay.graph.build import build_graph, require_ops
from etreplay.graph.coverage import COMPILED_REGION
from etreplay.graph.model import KERNEL, Graph, Op
from etreplay.trace.model import PARAM_COMMS, Node, Trace
from etreplay.transforms.resize.polynomials import Series, varies

_SAME_PROGRAM = "Record one program each time, and change nothing but the size"
_SAME_OPS = (
    f"{_SAME_PROGRAM}. A step that loops over the size, or takes another path by it, cannot be resized"
)


class Tensors(tuple[TensorRef, ...]):
    """One tensor as each recording has it."""

    @property
    def dimensions(self) -> list[Series]:
        return list(zip(*(ref.shape for ref in self), strict=True))


class Numbers(tuple[Any, ...]):
    """A number that differs between the recordings."""


class _DifferenceError(Exception):
    pass


@dataclass
class AlignedCall:
    """One call in all the recordings. Its arguments hold Tensors, Numbers, and what is the same in all."""

    nodes: tuple[Node, ...]
    inputs: list[Any]
    outputs: list[Any]
    inner: list["AlignedCall"] = field(default_factory=list)  # Empty if the calls inside it do not line up.

    @property
    def node(self) -> Node:
        return self.nodes[-1]


@dataclass
class Alignment:
    """The last recording is the largest. The new trace is a copy of that one."""

    sizes: Series
    traces: list[Trace]
    graphs: list[Graph]
    opened: set[int]  # What `build_graph` was told to open in the last.
    calls: list[AlignedCall]  # One for each op.
    around: list[AlignedCall]  # The labels around the ops, and the ops that are replayed through them.

    @property
    def graph(self) -> Graph:
        return self.graphs[-1]

    @property
    def ops(self) -> Iterator[tuple[Op, AlignedCall]]:
        return zip(self.graph.ops, self.calls, strict=True)

    def difference(self, text: str, advice: str = _SAME_PROGRAM) -> InputError:
        paths = ", ".join(printable(trace.path) for trace in self.traces)
        return InputError(f"{paths}: {text}. {advice}.")


def align(traces: list[Trace], sizes: Series) -> Alignment:
    """Raises InputError at the first op that differs in anything but its numbers."""
    aligned = Alignment(sizes, traces, *_graphs(traces), [], [])
    seen: set[Node] = set()
    for ops in zip_longest(*(graph.ops for graph in aligned.graphs)):
        if _differ(ops):
            raise _other_ops(aligned, ops)
        nodes = tuple(op.node for op in ops)
        try:
            aligned.calls.append(_aligned_call(nodes))
        except _DifferenceError as error:
            text = f"they differ at {ops[-1].describe()}, which has {error}"
            raise aligned.difference(text, _SAME_OPS) from None
        _add_inner_calls(aligned.calls[-1])
        aligned.around += _ancestors(nodes, seen)
    return aligned


def _differ(ops: Sequence[Op | None]) -> bool:
    return varies([op and (op.name, op.operator.overload_name) for op in ops])


def _graphs(traces: list[Trace]) -> tuple[list[Graph], set[int]]:
    """A reused address can open a composite op in one recording by chance. It is then opened in all."""
    opened: list[set[int]] = [set() for _ in traces]
    graphs = list(map(_graph, traces, opened))
    while True:
        ops = next(filter(_differ, zip(*(graph.ops for graph in graphs), strict=False)), ())
        around = {schema for op in ops for schema in _schemas_around(op.node)}
        whole = [
            (at, op.id)
            for at, op in enumerate(ops)
            if op.operator.composite and op.node.schema in around and op.id not in opened[at]
        ]
        if not whole:
            return graphs, opened[-1]
        for at, node in whole:
            opened[at].add(node)
            graphs[at] = _graph(traces[at], opened[at])


def _schemas_around(node: Node) -> Iterator[str]:
    while node.parent:
        node = node.parent
        yield node.schema


def _graph(trace: Trace, opened: set[int]) -> Graph:
    graph = build_graph(trace, Options(), opened)
    require_ops(graph)
    is_compiled = any(each.name == COMPILED_REGION for each in graph.missing)
    if is_compiled or any(op.kind == KERNEL for op in graph.ops):
        raise InputError(
            f"{printable(trace.path)}: it has compiled kernels, which were made for its own size. Record "
            "with `etreplay record --uncompiled`, and replay the resized recording with --mode pt2."
        )
    return graph


def _other_ops(aligned: Alignment, ops: Sequence[Op | None]) -> InputError:
    found = ", but ".join(
        f"size {size} has {op.describe() if op else 'no more'}"
        for size, op in zip(aligned.sizes, ops, strict=True)
    )
    text = f"their ops differ. After {len(aligned.calls):,} that match, {found}"
    if cut := [trace for trace in aligned.traces if not trace.knows.all_calls]:
        return aligned.difference(text, f"{printable(cut[0].path)} is cut short: record it again")
    if any(op and op.context.phase == "data" for op in ops):
        return aligned.difference(text, "The DataLoader reads each sample in the step: give it num_workers=1")
    return aligned.difference(text, _SAME_OPS)


def _aligned_call(nodes: tuple[Node, ...]) -> AlignedCall:
    inputs = _zipped([node.inputs for node in nodes], is_result=False)
    return AlignedCall(nodes, inputs, _zipped([node.outputs for node in nodes], is_result=True))


def _zipped(values: Sequence[Any], is_result: bool) -> Any:
    first, kinds = values[0], set(map(type, values))
    if kinds == {list} and not varies(list(map(len, values))):
        return [_zipped(items, is_result) for items in zip(*values, strict=True)]
    if kinds == {TensorRef} and not varies([(ref.dtype, len(ref.shape), ref.device[:3]) for ref in values]):
        return Tensors(values)
    if not varies(values) or (kinds == {Packed} and not varies([each[1:] for each in values])):
        return values[-1]
    if all(isinstance(value, int | float) for value in values) and (is_result or bool not in kinds):
        return Numbers(values)
    other = next(value for value in values if _text(value) != _text(first))
    raise _DifferenceError(f"{_text(first)} in one and {_text(other)} in another")


def _text(value: Any) -> str:
    if type(value) is TensorRef:
        return excerpt(f"{layout_text(value)} on {value.device}")
    return f"a list of {len(value)}" if type(value) is list else excerpt(repr(value))


def _add_inner_calls(outermost: AlignedCall) -> None:
    """A kernel may loop over the size, or choose its method by it. A replay does not need such calls."""
    pending = [outermost]
    while pending:
        call = pending.pop()
        children = [[each for each in node.children if _is_call(each)] for node in call.nodes]
        if not varies([[each.schema or each.name for each in own] for own in children]):
            try:
                call.inner = list(map(_aligned_call, zip(*children, strict=True)))
            except _DifferenceError:
                continue
            pending += call.inner


def _is_call(node: Node) -> bool:
    return bool(node.schema or node.children or node.name == PARAM_COMMS)


def _ancestors(nodes: tuple[Node, ...], seen: set[Node]) -> Iterator[AlignedCall]:
    """The nodes' ancestors that line up across the recordings, and are not yet in `seen`."""
    while len(parents := tuple(node.parent for node in nodes if node.parent)) == len(nodes):
        if parents[-1] in seen or varies([parent.schema for parent in parents]):
            return
        seen.add(parents[-1])
        nodes = parents
        with suppress(_DifferenceError):
            yield _aligned_call(parents)
