"""From a graph to a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from etreplay.errors import InputError
from etreplay.graph import model as graphs
from etreplay.graph.collectives import POINT_TO_POINT
from etreplay.graph.model import Graph, Op, Value
from etreplay.operators.dtypes import DTYPES
from etreplay.program.arguments import UnusableError, check_dtypes
from etreplay.program.calls import Calls
from etreplay.program.kernels import Kernels
from etreplay.program.lifetimes import plan_frees, share_stand_ins
from etreplay.program.model import GLUE, ISSUE, WAIT, Communicator, Fixes, Instruction, Program, Var
from etreplay.program.placement import Placement
from etreplay.program.transfers import await_copies
from etreplay.program.uninitialised import filled_unseen, read_before_written
from etreplay.program.variables import Variables
from etreplay.results.collector import long_lived
from etreplay.results.notice import Notice

STAND_IN_COLLECTIVE = "a stand-in that does not communicate"
_LONGEST_RECORDED_LIST = 4097


@long_lived()
def build_program(
    graph: Graph, placement: Placement, fixes: Fixes | None = None, communicator: Communicator | None = None
) -> Program:
    """Without a communicator, collectives do nothing and made-up tensors take the place of their results."""
    return _Builder(Program(graph, placement), fixes or Fixes(), communicator).build()


def with_collectives(program: Program, fixes: Fixes | None = None) -> Program:
    """The program that a whole job would run, with its collectives' buffers, for planning alone."""
    if not any(op.collective for op in program.graph.ops):
        return program
    return build_program(program.graph, program.placement, fixes, NeverCalled())


class NeverCalled:
    def issuer(self, op: Op, ends_batch: bool) -> tuple[Callable[..., Any], None]:
        return lambda inputs, outputs: None, None


def refuse_outside_access(graph: Graph) -> None:
    for op in graph.ops:
        if op.operator.refused:
            raise InputError(
                f"{graph.trace.path}: node {op.id} ({op.operator.name}) is refused: {op.operator.problem}. "
                f"Replay the rest with --skip '{op.name}'."
            )


def wait_for(*works: Any) -> None:
    for work in works:
        work.wait()


class _Builder:
    def __init__(self, program: Program, fixes: Fixes, communicator: Communicator | None) -> None:
        self._program, self._communicator = program, communicator
        self._variables = Variables(program)
        self._calls = Calls(program, self._variables, fixes)
        self._kernels = Kernels(program, self._variables, self._calls.contents, fixes)
        self._issued: dict[Op, Instruction] = {}

    def build(self) -> Program:
        program, ops = self._program, self._program.graph.ops
        self._calls.unfilled = read_before_written(program.graph, self._runs)
        for op, following in zip(ops, [*ops[1:], None], strict=False):
            self._wait(op, list(op.waits))
            try:
                if op.kind == graphs.COLLECTIVE:
                    self._collective(op, following)
                elif op.kind == graphs.KERNEL:
                    self._kernels.add(op)
                elif op.kind != graphs.WAIT:
                    self._calls.add(op)
            except UnusableError as reason:
                program.skipped[op] = str(reason)
                program.substituted.pop(op, None)
                self._calls.leave_undone(op)
        if program.graph.final_waits:
            self._wait(program.graph.final_waits[-1], program.graph.final_waits)
        await_copies(program, self._variables)
        plan_frees(program)
        share_stand_ins(program)
        program.warnings += _limits(program) + filled_unseen(program.graph)
        return program

    def _runs(self, op: Op) -> bool:
        if op.kind == graphs.COLLECTIVE:
            return self._communicator is not None
        return (self._kernels if op.kind == graphs.KERNEL else self._calls).can_run(op)

    def _collective(self, op: Op, following: Op | None) -> None:
        program, collective = self._program, op.collective
        assert collective is not None
        check_dtypes(op)
        if self._communicator is None:
            program.substituted[op] = STAND_IN_COLLECTIVE
            self._calls.leave_undone(op)
            return
        inputs, outputs = ([self._variables.get(value, op) for value in side] for side in op.args)
        outputs += [self._allocate(op, value) for value in op.results]
        function, substitute = self._communicator.issuer(op, not _continues_batch(op, following))
        if substitute or collective.stands_in:
            program.substituted[op] = substitute or f"torch.distributed's {collective.kind}"
        issue = Instruction(op, ISSUE, function, [inputs, outputs], results=[self._variables.handle()])
        issue.reads, issue.writes = inputs + outputs, outputs
        for var in outputs:
            var.storage.written = True
            self._calls.contents.forget(var.storage)
        program.instructions.append(issue)
        self._issued[op] = issue
        if not collective.is_async:
            self._wait(op, [op])

    def _allocate(self, op: Op, value: Value) -> Var:
        var = self._variables.define(value, None)
        options = {"dtype": DTYPES[value.dtype], "device": var.storage.device}
        overload = torch.ops.aten.empty.memory_format
        self._program.instructions.append(
            Instruction(op, GLUE, torch.empty, [list(value.shape)], options, [var], overload)
        )
        return var

    def _wait(self, op: Op, collectives: list[Op]) -> None:
        issues = [self._issued.pop(collective) for collective in collectives if collective in self._issued]
        if issues:
            handles = [issue.results[0] for issue in issues]
            function: Callable[..., None] = wait_for
            wait = Instruction(op, WAIT, function, handles, awaited=[issue.op for issue in issues])
            wait.reads = handles + [var for issue in issues for var in issue.reads]
            wait.writes = [var for issue in issues for var in issue.writes]
            self._program.instructions.append(wait)


def _continues_batch(op: Op, following: Op | None) -> bool:
    if following is None or following.waits or not (op.collective and op.collective.is_async):
        return False
    return all(each.collective and each.collective.kind in POINT_TO_POINT for each in (op, following))


def _limits(program: Program) -> list[Notice]:
    notices = []
    ops = program.graph.ops
    long = [op for op in ops if len(op.reads) >= _LONGEST_RECORDED_LIST]
    if cut := [
        op for op in long if any(type(a) is list and len(a) == _LONGEST_RECORDED_LIST for a in op.args)
    ]:
        message = (
            f"The observer cut a list of tensors short in {program.describe(cut[0])}, so it does less work."
        )
        notices.append(Notice("list_cut_short", message))
    if any(not var.ref.storage and 0 not in var.ref.shape for var in program.inputs):
        message = (
            "The trace gives no layout for some inputs (sparse, MKLDNN or nested); sparse ones stand in."
        )
        notices.append(Notice("unknown_layout", message))
    if program.placement.merged and program.placement.target.type == "cuda":
        notices.append(
            Notice("fewer_gpus", "The trace used more GPUs than this process has; some share one.")
        )
    return notices
