"""A program in a form that can be cut anywhere, which the compiling and capturing modes need.

Views are no steps of their own here. Each piece makes the views that it uses from their roots, so that only
one tensor per storage passes between pieces and no compiler has to preserve aliasing among its outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from etreplay.graph.model import Value, extent, leaves
from etreplay.operators import traits
from etreplay.program.model import CALL, GLUE, ISSUE, WAIT, Instruction, Program, Storage, Var

aten = torch.ops.aten

_OUT_OF_PLACE = traits.aten("t_ transpose_ squeeze_ unsqueeze_ swapaxes_ swapdims_")
_BY_SHAPE = {
    aten.view_as.default: aten.view.default,
    aten.expand_as.default: aten.expand.default,
    aten.reshape_as.default: aten.reshape.default,
}
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout", "train", "training")


class Work:
    """`steps` is what computes, in order. `original` is the program as it was, with every result named."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._numbers = count()
        self._views: dict[Var, Instruction] = {}
        self._roots: dict[Var, Var] = {}
        self.original = [self._with_all_results(each) for each in program.instructions]
        self.resized = _resized(self.original)
        self.steps: list[Instruction] = []
        self._issues: dict[Var, Instruction] = {}
        last_write = {var.storage: index for index, each in enumerate(self.original) for var in each.writes}
        for index, instruction in enumerate(self.original):
            if is_host_read(instruction):
                changing = [var for var in instruction.reads if last_write.get(var.storage, -1) > index]
                instruction = self._reading_copies(instruction, changing)
            self._add(instruction)
        self.unread = self._unread()

    def root(self, var: Var) -> Var:
        return self._roots.get(var, var)

    def with_views(self, steps: Iterable[Instruction]) -> list[Instruction]:
        """The steps, each after the views that it needs."""
        instructions: list[Instruction] = []
        made: set[Instruction] = set()
        for step in steps:
            pending = [step]
            while pending:
                views = (self._views.get(var) for var in pending[-1].reads)
                missing = [view for view in views if view is not None and view not in made]
                if missing:
                    pending += reversed(missing)
                elif (ready := pending.pop()) not in made:
                    made.add(ready)
                    instructions.append(ready)
        return instructions

    def _add(self, instruction: Instruction) -> None:
        if instruction.role == ISSUE:
            self._issues[instruction.results[0]] = instruction
        if instruction.role == WAIT:
            self.steps += [self._wait_for_one(instruction, handle) for handle in instruction.args]
        elif view := self._as_view(instruction):
            roots = {var.storage: self.root(var) for var in reversed(view.reads)}
            for var in results_of(view):
                self._views[var], self._roots[var] = view, roots[var.storage]
        elif not has_no_effect(instruction):
            self.steps.append(instruction)

    def _wait_for_one(self, wait: Instruction, handle: Var) -> Instruction:
        issue = self._issues[handle]
        return replace(
            wait, args=[handle], reads=[handle, *issue.reads], writes=issue.writes, awaited=[issue.op]
        )

    def _as_view(self, instruction: Instruction) -> Instruction | None:
        overload, args = instruction.overload, instruction.args
        if overload is None or instruction.writes or not returns_only_aliases(instruction):
            return None
        if not overload.name().startswith("aten::") or self.resized.intersection(instruction.reads):
            return None
        if self.resized.intersection(results_of(instruction)) or not all(map(is_plain, instruction.reads)):
            return None
        if overload in _BY_SHAPE:
            overload, args = _BY_SHAPE[overload], [args[0], list(args[1].ref.shape)]
        elif instruction.role == CALL and instruction.op.name in _OUT_OF_PLACE:
            packet = getattr(aten, instruction.op.name.removeprefix("aten::").removesuffix("_"))
            overload = getattr(packet, instruction.op.operator.overload_name or "default")
        if overload is aten.as_strided.default:
            # Its offset counts from the start of the storage, which a compiler sees only through the root.
            root, view = self.root(args[0]), instruction.results[0]
            if root.ref.offset or root.ref.dtype != view.ref.dtype or extent(view.ref) > extent(root.ref):
                return None
            if len(args) > 3:
                args = [root, *args[1:]]
        function = instruction.function if overload is instruction.overload else overload
        reads = list(leaves([args, list(instruction.kwargs.values())], Var))
        return replace(instruction, function=function, overload=overload, args=args, reads=reads)

    def _with_all_results(self, instruction: Instruction) -> Instruction:
        """A result that the program leaves unbound is work all the same."""
        op = instruction.op

        def named(recorded: Any, target: Any) -> Any:
            if type(recorded) is list and type(target) is list:
                return [named(*pair) for pair in zip(recorded, target, strict=False)] + target[
                    len(recorded) :
                ]
            if target is None and type(recorded) is Value and recorded.buffer.producer is op:
                return self._variable(recorded.ref, self.program.placement(recorded.ref.device))
            return target

        if instruction.role != CALL or op.name in traits.ALLOCATES:
            return instruction
        return replace(instruction, results=named(op.results, instruction.results))

    def _reading_copies(self, instruction: Instruction, changing: list[Var]) -> Instruction:
        """No later op uses what a host read returns, so with a copy of its input it can run at any time."""
        copies = {var: self._variable(var.ref._replace(offset=0), var.storage.device) for var in changing}
        for var, copy in copies.items():
            clone = Instruction(
                instruction.op, GLUE, torch.clone, [var], {}, [copy], aten.clone.default, [var]
            )
            self.steps.append(clone)
        args = [copies.get(each, each) if type(each) is Var else each for each in instruction.args]
        return replace(instruction, args=args, reads=[copies.get(var, var) for var in instruction.reads])

    def _variable(self, ref: Any, device: torch.device) -> Var:
        storage = Storage(device, ref.dtype, is_input=False, nbytes=extent(ref) * ref.itemsize)
        return Var(f"u{next(self._numbers)}", storage, ref)

    def _unread(self) -> dict[Var, Instruction]:
        """The results whose final contents no step reads, each with the step that wrote it last."""
        unread = Unread()
        for step in self.steps:
            unread.add(step, counts=step.role != ISSUE and step.op.name not in traits.ALLOCATES)
        writes = (write for each in unread.writes.values() for write in each.items())
        return {self.root(var): step for var, step in writes if not var.storage.is_input}


class Unread:
    """What the steps so far have written, and none has read since."""

    def __init__(self) -> None:
        self.writes: dict[Storage, dict[Var, Instruction]] = defaultdict(dict)

    def of(self, var: Var) -> list[Var]:
        return [written for written in self.writes[var.storage] if overlap(written, var)]

    def add(self, step: Instruction, counts: bool) -> None:
        for var in contents_read(step):
            for written in self.of(var):
                del self.writes[var.storage][written]
        for var in (*results_of(step), *step.writes) if counts else ():
            self.writes[var.storage][var] = step


def results_of(instruction: Instruction) -> list[Var]:
    return list(leaves(instruction.results, Var))


def is_plain(var: Var) -> bool:
    """Dense and unquantised."""
    return bool(var.ref.storage or not var.ref.numel) and not var.ref.dtype.startswith("q")


def returns_only_aliases(instruction: Instruction) -> bool:
    results, storages = results_of(instruction), {var.storage for var in instruction.reads}
    return bool(results) and all(var.storage in storages for var in results)


def is_host_read(instruction: Instruction) -> bool:
    """Such as `item`: it turns a tensor's contents into a Python value, and does nothing else."""
    if instruction.role != CALL or not instruction.op.operator.reads_on_host:
        return False
    return not (instruction.writes or results_of(instruction))


def draws_random_numbers(instruction: Instruction) -> bool:
    op = instruction.op
    if instruction.role != CALL or not op.operator.random or returns_only_aliases(instruction):
        return False
    call = op.call()
    return not any(call.get(name, 1) in (0, False) for name in _DROPOUT_ARGUMENTS)


def host_seeds(instruction: Instruction) -> list[Var]:
    """The random state that efficient attention's backward takes from the CPU, outside a capture."""
    op = instruction.op
    if instruction.role != CALL or op.name not in traits.TAKES_SEED_FROM_HOST or not op.operator.live:
        return []
    named = zip(op.operator.live.parameters, instruction.args, strict=False)
    seeds = (var for parameter, var in named if parameter.name in traits.SEED_ARGUMENTS and type(var) is Var)
    return [var for var in seeds if var.ref.device == "cpu"]


def overwrites(instruction: Instruction) -> bool:
    """Whether it replaces what it writes to, without reading it."""
    op = instruction.op
    return instruction.role == CALL and (op.operator.has_out or op.name in traits.OVERWRITES_WHOLE)


def contents_read(instruction: Instruction) -> list[Var]:
    operands = list(leaves([instruction.args, list(instruction.kwargs.values())], Var))
    if instruction.role == CALL and instruction.op.name in traits.IGNORES_FIRST_CONTENTS:
        return operands[1:]
    if overwrites(instruction):
        for var in instruction.writes:
            if var in operands:
                operands.remove(var)
    return operands


def byte_range(var: Var) -> range:
    return range(var.ref.offset * var.ref.itemsize, extent(var.ref) * var.ref.itemsize)


def overlap(first: Var, second: Var) -> bool:
    if first.storage is not second.storage:
        return False
    one, other = byte_range(first), byte_range(second)
    return max(one.start, other.start) < min(one.stop, other.stop)


def with_frees(instructions: Sequence[Instruction], kept: Iterable[Var]) -> list[Instruction]:
    """Copies that drop each variable after its last use. A view may be defined more than once."""
    kept = set(kept)
    needed, planned = set(kept), []
    for instruction in reversed(instructions):
        results = results_of(instruction)
        frees = [var for var in dict.fromkeys((*instruction.reads, *results)) if var not in needed]
        planned.append(replace(instruction, frees=frees))
        needed.difference_update(results)
        needed.update(instruction.reads)
    return planned[::-1]


def _resized(instructions: Sequence[Instruction]) -> set[Var]:
    """The tensor objects whose sizes or storage change in a way that no view can stand in for."""
    resized: set[Var] = set()
    for instruction in reversed(instructions):
        operator, results = instruction.op.operator, results_of(instruction)
        if instruction.role != CALL or not operator.written:
            continue
        if operator.name not in _OUT_OF_PLACE or resized.intersection(results):
            changed = instruction.reads[:1] if operator.reshapes_in_place else instruction.writes
            resized.update(var for var in changed if var.reshaped and results)
    return resized


def has_no_effect(instruction: Instruction) -> bool:
    """A question about a tensor's layout, or a conversion that had nothing to convert."""
    op = instruction.op
    if instruction.role != CALL or instruction.writes or results_of(instruction) or op.operator.reads_on_host:
        return False
    return op.name.startswith("aten::") and bool(op.results)
