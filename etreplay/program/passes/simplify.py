"""Passes that bring a program into a form which can be reordered, and cut between any two instructions."""

from dataclasses import replace
from itertools import count
from typing import Any

import torch

from etreplay.core.recorded import extent
from etreplay.operators import traits
from etreplay.program.instructions import CALL, ISSUE, VIEW, WAIT, Expected, Instruction, Var, helper
from etreplay.program.model import Program
from etreplay.program.views import Views, resized

aten = torch.ops.aten
_BY_SHAPE = {
    aten.view_as.default: aten.view.default,
    aten.expand_as.default: aten.expand.default,
    aten.reshape_as.default: aten.reshape.default,
}


def bind_all_results(program: Program) -> Program:
    """Give a variable to each result that has none. It is work all the same, which a compiler must keep."""

    def bound(each: Instruction) -> Instruction:
        numbers = count()

        def bind(expected: Any, target: Any) -> Any:
            if type(expected) is list and type(target) is list:
                return [bind(*pair) for pair in zip(expected, target, strict=False)] + target[len(expected) :]
            if target is None and type(expected) is Expected and expected.is_new:
                name = f"unused{each.op.id}_{next(numbers)}"
                return Var.new(name, expected.ref, program.placement(expected.ref.device))
            return target

        if each.role != CALL or each.op.name in traits.ALLOCATES:
            return each
        return replace(each, results=bind(each.op.results, each.results))

    return replace(program, instructions=list(map(bound, program.instructions)))


def copy_for_host_reads(program: Program) -> Program:
    """No op uses what a host read returns, so with a copy of its input it can run at any later time."""
    last_write = {var.storage: at for at, each in enumerate(program.instructions) for var in each.writes}
    instructions = []
    for position, each in enumerate(program.instructions):
        copies = {
            var: Var.new(f"copy{each.op.id}_{index}", var.ref._replace(offset=0), var.storage.device)
            for index, var in enumerate(each.reads)
            if each.is_host_read and last_write.get(var.storage, -1) > position
        }
        for var, copy in copies.items():
            instructions.append(helper(each.op, torch.clone, var, result=copy, overload=aten.clone.default))
        instructions.append(each.replacing(copies) if copies else each)
    return replace(program, instructions=instructions)


def split_waits(program: Program) -> Program:
    """One wait for each collective, so that each can move into its collective's CUDA graph."""
    issues = {each.results[0]: each for each in program.instructions if each.role == ISSUE}
    instructions = []
    for each in program.instructions:
        if each.role != WAIT:
            instructions.append(each)
            continue
        for handle in each.args:
            issue = issues[handle]
            reads = [handle, *issue.reads]
            instructions.append(
                replace(each, args=[handle], reads=reads, writes=issue.writes, awaited=[issue.op])
            )
    return replace(program, instructions=instructions)


def mark_views(program: Program) -> Program:
    """Give the role VIEW to each instruction that can be repeated anywhere from its root."""
    views, changing = Views([]), resized(program.instructions)
    instructions = []
    for each in program.instructions:
        if view := _as_view(each, views, changing):
            views.add(view)
        instructions.append(view or each)
    return replace(program, instructions=instructions)


def remove_no_ops(program: Program) -> Program:
    return replace(program, instructions=[each for each in program.instructions if not each.has_no_effect])


def _as_view(instruction: Instruction, views: Views, changing: set[Var]) -> Instruction | None:
    overload, args = instruction.overload, instruction.args
    if overload is None or instruction.writes or not instruction.returns_only_aliases:
        return None
    if not overload.name().startswith(traits.ATEN) or not all(var.is_plain for var in instruction.reads):
        return None
    if changing.intersection([*instruction.reads, *instruction.defines]):
        return None
    if overload in _BY_SHAPE:
        overload, args = _BY_SHAPE[overload], [args[0], list(args[1].ref.shape)]
    elif instruction.role == CALL and instruction.op.name in traits.VIEWS_IN_PLACE:
        packet = getattr(aten, instruction.op.name.removeprefix(traits.ATEN).removesuffix("_"))
        overload = getattr(packet, instruction.op.operator.overload_name or "default")
    if overload is aten.as_strided.default:
        # Its offset counts from the start of the storage, which a compiler sees only through the root.
        root, view = views.root(args[0]), instruction.results[0]
        if root.ref.offset or root.ref.dtype != view.ref.dtype or extent(view.ref) > extent(root.ref):
            return None
        if len(args) > 3:
            args = [root, *args[1:]]
    function = instruction.function if overload is instruction.overload else overload
    instruction = replace(instruction, role=VIEW, function=function, overload=overload, args=args)
    return replace(instruction, reads=instruction.operands)
