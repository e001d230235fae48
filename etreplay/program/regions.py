"""Which steps are compiled together, and why the others are not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from etreplay.graph.model import KERNEL
from etreplay.operators import traits
from etreplay.program.blocks import Group
from etreplay.program.model import CALL, ISSUE, WAIT, Instruction, Storage, Var
from etreplay.program.transfers import await_copy, mark_copy
from etreplay.program.work import (
    Unread,
    Work,
    byte_range,
    contents_read,
    draws_random_numbers,
    host_seeds,
    is_host_read,
    is_plain,
    overlap,
    overwrites,
    results_of,
    returns_only_aliases,
)

# Inductor's time per op grows with the size of its graph.
_MOST_STEPS = 3000
_FUSED_OPTIMIZERS = traits.aten("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")
_COSTS_NOTHING = traits.ALLOCATES | traits.FILLS_WITH_CONSTANT


@dataclass
class Cut:
    groups: list[Group] = field(default_factory=list)
    breaks: dict[Instruction, str] = field(default_factory=dict)  # Where a block ends, and why.


def why_not_compiled(work: Work, step: Instruction) -> str | None:
    """What can be told without tracing it."""
    op, touched = step.op, (*step.reads, *results_of(step))
    if step.role in (ISSUE, WAIT):
        return "collectives and their waits run between regions"
    if step.function in (mark_copy, await_copy):
        return "the host waits for a non-blocking copy"
    if op.name in traits.TRANSFERS and any(var.storage.pinned for var in step.writes):
        return "compiled code would copy into its pinned memory by way of a pageable buffer"
    on_host = all(var.storage.device.type == "cpu" for var in touched)
    if on_host and work.program.placement.target.type == "cuda" and draws_random_numbers(step):
        return "it makes random data on the host, which is no part of a model that runs on a GPU"
    if op.kind == KERNEL:
        return "it is a compiled kernel already"
    if op.name in _FUSED_OPTIMIZERS:
        return "it is one fused kernel already"
    if not all(map(is_plain, touched)):
        return "it uses a sparse, quantised or opaque tensor"
    if work.resized.intersection(step.reads) and (op.operator.written or returns_only_aliases(step)):
        return "it changes or views a tensor that is resized in place"
    if returns_only_aliases(step) and step.overload is not None and not step.writes:
        return "it makes a view that a compiler could not follow"
    if not (step.writes or results_of(step) or is_host_read(step)):
        return "it has no result, so a compiler would delete it"
    return None


def cut_regions(
    work: Work, steps: Sequence[Instruction], eager: Mapping[Instruction, str], captured: bool = False
) -> Cut:
    """`eager` has the steps that must stay outside, with the reasons. `captured`: for a CUDA graph."""
    cut, region = Cut(), _Region(work)
    in_flight: dict[Var, list[Var]] = {}
    for step in steps:
        if step.role == ISSUE:
            in_flight[step.results[0]] = step.reads
        elif step.role == WAIT:
            in_flight.pop(step.args[0], None)
        reason = eager.get(step)
        if reason is None and is_host_read(step):
            region.host_reads.append(step)
            continue
        reason = reason or _unsafe(work, step, in_flight)
        boundary = reason or region.refuses(step)
        if captured and not reason and any(boundary or not region.makes(var) for var in host_seeds(step)):
            boundary = reason = (
                "its random state comes from outside its region, and moves to the GPU under capture"
            )
        if boundary:
            cut.breaks[step] = boundary
            cut.groups += region.groups()
            region = _Region(work)
        if reason:
            cut.groups.append(step)
        else:
            region.add(step)
    cut.groups += region.groups()
    return cut


def _unsafe(work: Work, step: Instruction, in_flight: dict[Var, list[Var]]) -> str | None:
    """Compiled code may write all of a root back, where the op changed only a part."""
    written = [work.root(var) for var in step.writes]
    if any(overlap(root, var) for buffers in in_flight.values() for var in buffers for root in written):
        return "it writes next to memory that a collective is using"
    roots: dict[Storage, set[Var]] = defaultdict(set)
    for var in step.reads if written else ():
        roots[var.storage].add(work.root(var))
    if any(other is not root and overlap(root, other) for root in written for other in roots[root.storage]):
        return "it writes to memory that two of its arguments share"
    return None


class _Region:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._steps: list[Instruction] = []
        self._roots: dict[Storage, dict[Var, bool]] = defaultdict(dict)  # With whether it is written.
        self._unread = Unread()
        self.host_reads: list[Instruction] = []  # They wait until the region has run.

    def groups(self) -> list[Group]:
        return [self._steps, *self.host_reads] if self._steps else [*self.host_reads]

    def makes(self, var: Var) -> bool:
        return any(var.storage is made.storage for step in self._steps for made in results_of(step))

    def refuses(self, step: Instruction) -> str | None:
        if len(self._steps) >= _MOST_STEPS:
            return f"a region holds at most {_MOST_STEPS:,} ops"
        for var in step.reads:
            root, writes = self._work.root(var), var in step.writes
            for other, written in self._roots[root.storage].items():
                if other is not root and (writes or written) and overlap(root, other):
                    return "it uses memory that the region before it changes through another tensor"
        if overwrites(step):
            for old in (old for var in step.writes for old in self._unread.of(var) if _covers(var, old)):
                if not any(overlap(old, var) for var in contents_read(step)):
                    return "it overwrites a result that nothing has read, which a compiler would delete"
        return None

    def add(self, step: Instruction) -> None:
        self._steps.append(step)
        for var in (*step.reads, *results_of(step)):
            roots, root = self._roots[var.storage], self._work.root(var)
            roots[root] = roots.get(root, False) or var in step.writes
        self._unread.add(step, counts=step.role == CALL and step.op.name not in _COSTS_NOTHING)


def _covers(new: Var, old: Var) -> bool:
    outer, inner = byte_range(new), byte_range(old)
    return outer.start <= inner.start and inner.stop <= outer.stop and new.ref.numel >= old.ref.numel > 0
