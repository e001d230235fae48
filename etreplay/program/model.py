"""A step as straight-line code: one call per op, each tensor dropped after its last use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from etreplay.graph.model import Graph, Op
from etreplay.operators.domains import Between, Domain, Normal
from etreplay.program.placement import Placement
from etreplay.results.model import Mismatch
from etreplay.results.notice import Notice
from etreplay.torch_private.dispatcher import Overload
from etreplay.trace.model import TensorRef

# The roles of an instruction. Glue is what the recording did without a call, such as unpacking a saved view.
CALL, GLUE, ISSUE, WAIT = "call", "glue", "issue", "wait"


@dataclass(eq=False, slots=True)
class Storage:
    device: torch.device
    dtype: str
    is_input: bool  # It is allocated and filled before the step.
    nbytes: int = 0
    written: bool = False
    pinned: bool = False
    stands_in: bool = False  # An input that takes the place of an op's result.
    need: Domain | None = None  # For an input: what it must hold,
    wish: Between | Normal | None = None  # what it had better hold,
    recorded_range: Between | None = None  # and what it did hold.


@dataclass(eq=False, slots=True)
class Var:
    """A local variable: a tensor laid out as `ref` says, or the handle of a collective in flight."""

    name: str
    storage: Storage
    ref: TensorRef
    reshaped: bool = False  # An op changes its sizes or storage, so an input needs a new object each step.


@dataclass(eq=False, slots=True)
class Instruction:
    """`results = function(*args, **kwargs)`, with Vars anywhere within the lists of the arguments."""

    op: Op  # The op that it is, or that it prepares for.
    role: str
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)  # Per return: a Var, a list, or None to bind nothing.
    overload: Overload | None = None  # What `function` dispatches to; None for any other Python function.
    reads: list[Var] = field(default_factory=list)  # All that must be alive for it.
    writes: list[Var] = field(default_factory=list)
    frees: list[Var] = field(default_factory=list)
    awaited: list[Op] = field(default_factory=list)  # For a wait: its collectives.
    guarded: bool = False  # It is valid only for certain contents of its inputs.
    exact: bool = False  # It depends on nothing that the trace lost, so it computes what the original did.


@dataclass
class Fixes:
    """What a rehearsal found that the trace alone did not show, by node id."""

    failed: dict[int, str] = field(default_factory=dict)
    unusable_results: set[tuple[int, int]] = field(default_factory=set)  # With the tensor's position.
    restrided: set[int] = field(default_factory=set)  # Ops that need their inputs laid out as recorded.
    opened: set[int] = field(default_factory=set)  # Ops to replay through their children.
    mismatches: list[Mismatch] = field(default_factory=list)


class Communicator(Protocol):
    """How a program's collectives reach other ranks."""

    def issuer(self, op: Op, ends_batch: bool) -> tuple[Callable[..., Any], str | None]:
        """A function of (inputs, outputs) that starts the collective and returns something with `wait()`.

        With it comes a description of what stands in, if the backend lacks the recorded form. `ends_batch`
        is false for a send or receive that another one follows at once.
        """


@dataclass
class Program:
    graph: Graph
    placement: Placement
    inputs: list[Var] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    skipped: dict[Op, str] = field(default_factory=dict)  # With the reason.
    substituted: dict[Op, str] = field(default_factory=dict)  # With what runs in its place.
    lost_numbers: int = 0
    warnings: list[Notice] = field(default_factory=list)

    @property
    def input_storages(self) -> list[Storage]:
        return list(dict.fromkeys(var.storage for var in self.inputs))

    def describe(self, op: Op) -> str:
        return f"node {op.id} ({op.name}) of {self.graph.trace.path}"


def strides_of(ref: TensorRef) -> tuple[int, ...]:
    """The recorded strides, or contiguous ones where the trace has none."""
    if ref.strides is not None:
        return ref.strides
    strides, step = [], 1
    for size in reversed(ref.shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))
