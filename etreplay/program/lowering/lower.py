"""From a graph to a program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from etreplay.core.collectives import POINT_TO_POINT, Collective
from etreplay.core.collector import long_lived
from etreplay.core.errors import checked
from etreplay.core.notice import Notice
from etreplay.core.recorded import extent, strides_of
from etreplay.graph import model as graphs
from etreplay.graph.allocations import kinds_of_buffers
from etreplay.graph.model import Graph, Op, Value
from etreplay.operators.enums import TORCH_DTYPES
from etreplay.program import library
from etreplay.program.instructions import ISSUE, WAIT, Instruction, Storage, Var
from etreplay.program.lowering.arguments import UnusableError, check_dtypes
from etreplay.program.lowering.builder import Builder, Fixes
from etreplay.program.lowering.calls import Calls
from etreplay.program.lowering.contents import read_before_written
from etreplay.program.lowering.triton import TritonCalls
from etreplay.program.model import Program, count_ops
from etreplay.program.passes import AFTER_LOWERING, run_passes
from etreplay.program.placement import Placement

STAND_IN_COLLECTIVE = "a stand-in that does not communicate"
_LONGEST_RECORDED_LIST = 4097

# Gives the function of (inputs, outputs) that starts a collective and returns something with `wait()`, and a
# description of what stands in if the backend lacks the recorded form. Its second argument is false for a
# send or receive that another one follows at once.
Issuer = Callable[[Collective, bool], tuple[Callable[..., Any], str | None]]


@long_lived()
def lower(
    graph: Graph, placement: Placement, fixes: Fixes | None = None, issuer: Issuer | None = None
) -> Program:
    """Without an issuer, collectives have stand-ins that make up their results."""
    program = _Lowering(graph, placement, fixes or Fixes(), issuer).program()
    return run_passes(checked(program), AFTER_LOWERING)


class _Lowering:
    def __init__(self, graph: Graph, placement: Placement, fixes: Fixes, issuer: Issuer | None) -> None:
        self._graph, self._issuer = graph, issuer or _stand_in
        self._builder = Builder(placement, kinds_of_buffers(graph))
        self._calls = Calls(self._builder, fixes, graph.inferred_dataflow)
        self._triton = TritonCalls(self._builder, self._calls.contents, fixes, graph.device)
        self._issued: dict[Op, Instruction] = {}
        self._skipped: dict[int, str] = {}

    def program(self) -> Program:
        graph, builder = self._graph, self._builder
        self._calls.unfilled = read_before_written(graph, self._runs)
        for op, following in zip(graph.ops, [*graph.ops[1:], None], strict=False):
            self._add(op, following)
        if graph.final_waits:
            self._wait(graph.final_waits[-1], graph.final_waits)
        # An input goes unread if a prepared one took its place.
        read = {var for instruction in builder.instructions for var in instruction.reads}
        inputs = [var for var in builder.inputs if var in read]
        _share_replacements(inputs, builder.instructions)
        return Program(
            "step",
            inputs,
            builder.instructions,
            path=str(graph.path),
            rank=graph.rank,
            placement=builder.placement,
            streams=graph.streams,
            early_streams=graph.early_streams,
            allocations=graph.memory.allocations if graph.memory else None,
            op_count=count_ops(builder.instructions),
            skipped=self._skipped,
            substituted=builder.substituted,
            took_number=frozenset(self._calls.took_number),
            lost_numbers=self._calls.lost_numbers,
            warnings=_limits(graph, inputs, builder.placement),
        )

    def _add(self, op: Op, following: Op | None) -> None:
        if op.waits:
            self._wait(op, op.waits)
        try:
            if op.collective:
                self._collective(op, op.collective, following)
            elif op.kind == graphs.KERNEL:
                self._allocate_blanks(op)
                self._triton.add(op)
            elif op.kind != graphs.WAIT:
                self._allocate_blanks(op)
                self._calls.add(op)
        except UnusableError as reason:
            self._skipped[op.id] = str(reason)
            self._builder.substituted.pop(op.id, None)
            self._calls.leave_undone(op)

    def _runs(self, op: Op) -> bool:
        if op.collective:
            return True
        return (self._triton if op.kind == graphs.KERNEL else self._calls).can_run(op)

    def _collective(self, op: Op, collective: Collective, following: Op | None) -> None:
        builder = self._builder
        check_dtypes(op)
        inputs, outputs = ([builder.get(value, op) for value in side] for side in op.args)
        outputs += [self._allocate(op, value) for value in op.results]
        function, substitute = self._issuer(collective, not _continues_batch(op, following))
        if substitute or collective.replaces_custom_op:
            builder.substituted[op.id] = substitute or f"torch.distributed's {collective.kind}"
        for var in outputs:
            var.storage.written = True
            self._calls.contents.forget(var.storage)
        call = builder.info(op), ISSUE, function, [inputs, outputs]
        self._issued[op] = Instruction(
            *call, results=[builder.handle()], reads=inputs + outputs, writes=outputs
        )
        builder.instructions.append(self._issued[op])
        if not collective.is_async:
            self._wait(op, [op])

    def _allocate_blanks(self, op: Op) -> None:
        """As compiled code did before the op. A buffer may be larger than the part that this op fills."""
        blanks = {
            each.buffer: each for each in op.writes if each.buffer.blank_elements and op.allocates(each)
        }
        for buffer, value in blanks.items() if blanks and self._runs(op) else ():
            if value.ref.offset or extent(value.ref) < buffer.blank_elements:
                size = buffer.blank_elements
                value = Value(
                    value.ref._replace(offset=0, numel=size, shape=(size,), strides=(1,)), buffer, op
                )
            self._allocate(op, value)

    def _allocate(self, op: Op, value: Value) -> Var:
        var = self._builder.define(value, None)
        options = {"dtype": TORCH_DTYPES[value.dtype], "device": var.storage.device}
        layout, overload = (
            (list(value.shape), list(strides_of(value.ref))),
            torch.ops.aten.empty_strided.default,
        )
        self._builder.add_helper(op, torch.empty_strided, *layout, result=var, overload=overload, **options)
        return var

    def _wait(self, op: Op, collectives: Sequence[Op]) -> None:
        if issues := [self._issued.pop(each) for each in collectives if each in self._issued]:
            handles = [issue.results[0] for issue in issues]
            wait = Instruction(
                self._builder.info(op),
                WAIT,
                library.wait_for,
                handles,
                reads=handles + [var for issue in issues for var in issue.reads],
                writes=[var for issue in issues for var in issue.writes],
                awaited=[issue.op for issue in issues],
            )
            self._builder.instructions.append(wait)


def _stand_in(collective: Collective, ends_batch: bool) -> tuple[Callable[..., Any], str | None]:
    return library.stand_in, STAND_IN_COLLECTIVE


def _continues_batch(op: Op, following: Op | None) -> bool:
    if following is None or following.waits or not (op.collective and op.collective.is_async):
        return False
    return all(each.collective and each.collective.kind in POINT_TO_POINT for each in (op, following))


def _share_replacements(inputs: list[Var], instructions: list[Instruction]) -> None:
    """Inputs outlive the results that they replace, so to save memory those that are alike share theirs."""
    first: dict[tuple, Storage] = {}
    shared: dict[Storage, Storage] = {}
    for each in (var.storage for var in inputs):
        if each.replaces_result and not each.written:
            memory = each.device, each.dtype, each.nbytes, each.pinned
            contents = each.need, each.preferred, each.recorded_range
            shared[each] = first.setdefault((memory, contents), each)
    if len(first) < len(shared):
        for var in (*inputs, *(var for instruction in instructions for var in instruction.defines)):
            var.storage = shared.get(var.storage, var.storage)


def _limits(graph: Graph, inputs: list[Var], placement: Placement) -> list[Notice]:
    notices = []
    long = (op for op in graph.ops if len(op.reads) >= _LONGEST_RECORDED_LIST)
    if cut := [op for op in long if _LONGEST_RECORDED_LIST in (len(a) for a in op.args if type(a) is list)]:
        message = (
            f"The observer cut a list of tensors short in {cut[0].describe()} of {graph.path}, "
            "so it does less work."
        )
        notices.append(Notice("list_cut_short", message))
    if any(not var.ref.storage and 0 not in var.ref.shape for var in inputs):
        message = (
            "The trace gives no layout for some inputs (sparse, MKLDNN or nested); sparse ones stand in."
        )
        notices.append(Notice("unknown_layout", message))
    if placement.merged and placement.target.type == "cuda":
        notices.append(
            Notice("fewer_gpus", "The trace used more GPUs than this process has; some share one.")
        )
    return notices
