"""A step as a program: it runs, prints and exports without its trace or its graph."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from etreplay.core.errors import require
from etreplay.core.notice import Notice
from etreplay.core.recorded import Allocation
from etreplay.program.codegen import Code, generate, listing
from etreplay.program.holds import Holds
from etreplay.program.instructions import CALL, ISSUE, Block, Instruction, OpInfo, Storage
from etreplay.program.placement import Placement
from etreplay.results.model import Break, Plan

AFTER_A_WAIT = "the original's host waited for the GPU before it"


@dataclass(frozen=True, eq=False, kw_only=True)
class Program(Block):
    """The outermost block, and what its passes and its reports need. Mappings are by node id."""

    path: str  # Of the trace, for messages.
    rank: int
    placement: Placement
    streams: Sequence[int] = ()  # The original's CUDA streams, the busiest first.
    early_streams: frozenset[int] = frozenset()  # Those that do not wait for the others' previous step.
    allocations: Sequence[Allocation] | None = None  # The original's on the target device, if known.
    op_count: int = 0  # How many recorded ops it runs.
    skipped: Mapping[int, str] = field(default_factory=dict)  # With the reason.
    substituted: Mapping[int, str] = field(default_factory=dict)  # With what runs in its place.
    took_number: frozenset[int] = frozenset()  # Ops whose `maybe_number` became a Python number.
    lost_numbers: int = 0  # Python numbers that the trace did not keep, and that were made up.
    not_compiled: Mapping[int, str] = field(default_factory=dict)  # Ops that a run showed must stay eager.
    not_captured: Mapping[int, str] = field(default_factory=dict)  # Ops that a run showed to synchronise.
    left_eager: frozenset[int] = frozenset()  # Ops that the original did not compile, so that no mode should.
    compiles_jointly: bool = False  # The original's compiler chose what to save for backward, so ours should.
    host_waits: Sequence[int] = ()  # The ops before which the original's host waited for its GPU, in order.
    step_starts: Sequence[int] = ()  # If it is of several steps, the ids at which the later ones begin.
    has_recorded_graphs: bool = False  # Its graphs are to be the original's, each launched where that was.
    holds: Holds = field(default_factory=Holds)  # Only a whole step has any.
    plan: Plan = field(default_factory=lambda: Plan())  # What the passes have done so far.
    warnings: Sequence[Notice] = ()

    @cached_property
    def code(self) -> Code:
        """Compiling a long step takes seconds, and several measurements run the same one."""
        return generate(self)

    @cached_property
    def clocked_code(self) -> Code:
        """For `Code.calling`."""
        return generate(self, after_each=lambda: None)

    @property
    def input_storages(self) -> list[Storage]:
        return list(dict.fromkeys(var.storage for var in self.inputs))

    @property
    def on_gpu(self) -> bool:
        return self.placement.target.type == "cuda"

    def break_between(self, earlier: Instruction, later: Instruction) -> str | None:
        """Why no region or graph may hold both. A wait, and the host's work after it, would be lost."""
        for places, why in ((self.step_starts, "another step begins here"), (self.host_waits, AFTER_A_WAIT)):
            if bisect(places, earlier.op.id) < bisect(places, later.op.id):
                return why
        return None

    def describe(self, op: OpInfo) -> str:
        return f"{op} of {self.path}"

    def with_plan(self, line: str, breaks: Mapping[OpInfo, str] | None = None, **figures: Any) -> Program:
        """A copy whose plan tells what a pass did. An op that ends a region and a graph is listed once."""
        plan = self.plan | cast(Plan, figures) | Plan(summary=[*self.plan.get("summary", ()), line])
        if breaks is not None:
            rows = {row["node"]: row for row in self.plan.get("breaks", ())}
            rows |= {
                op.id: Break(node=op.id, name=op.name, reason=why)
                for op, why in breaks.items()
                if op.id not in self.left_eager
            }
            plan["breaks"] = [rows[node] for node in sorted(rows)]
        return replace(self, plan=plan)

    def __str__(self) -> str:
        return listing(self)

    def check(self) -> None:
        super().check()
        require(all(var.storage.is_input for var in self.inputs), self.name, "an input has a result's memory")
        for each in self.walk():
            require(each.op.id not in self.skipped or each.role != CALL, each.op, "it is skipped, but runs")


def count_ops(instructions: Iterable[Instruction]) -> int:
    """Recorded ops, and not their helpers or waits."""
    return len({each.op for each in instructions if each.role in (CALL, ISSUE)})
