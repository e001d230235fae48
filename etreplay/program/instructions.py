"""The parts of a program: storages, variables, instructions and blocks of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from etreplay.core.collectives import Collective
from etreplay.core.errors import require
from etreplay.core.recorded import (
    NO_SITE,
    Allocation,
    CallSite,
    MemoryKind,
    Packed,
    TensorRef,
    describe_op,
    extent,
    leaves,
    map_leaves,
)
from etreplay.operators import traits
from etreplay.operators.domains import Between, Domain, Normal
from etreplay.operators.resolve import Operator
from etreplay.torch_private.dispatcher import Overload

# The roles of an instruction.
CALL = "call"  # A recorded op.
VIEW = "view"  # A recorded op that only makes a view, and that may therefore be moved and repeated.
HELPER = "helper"  # What the replay adds around an op, such as a stream switch or a copy of an argument.
ISSUE = "issue"  # It starts a collective, and returns a handle.
WAIT = "wait"  # It waits for handles.
HOLD = "hold"  # It takes the recorded time of work that does not run.
REGION = "region"  # A block that torch.compile compiles.
GRAPH = "graph"  # A block that is captured as a CUDA graph.

_NO_TENSOR = TensorRef(0, 0, 0, 0, 0, "cpu", "uint8", (0,), (1,))


@dataclass(eq=False, slots=True)
class Storage:
    """The memory behind one or more variables. Lowering fills it in, and nothing changes it later."""

    device: torch.device
    dtype: str
    is_input: bool = False  # It is allocated and filled before the step.
    nbytes: int = 0
    written: bool = False
    pinned: bool = False
    replaces_result: bool = False  # An input that takes the place of a result which the step cannot compute.
    need: Domain | None = None  # What an input must hold for its ops to be valid.
    preferred: Between | Normal | None = None  # What it should hold for them to stay finite.
    recorded_range: Between | None = None  # What it held in the original.
    allocation: Allocation | None = None  # The original's memory that it stands for, if that is known.
    kind: MemoryKind = "other"
    packed: Packed | None = None  # It is no tensor's memory, but an object with quantised weights.


@dataclass(eq=False, slots=True)
class Var:
    """A local variable: a tensor laid out as `ref` says, or the handle of something in flight."""

    name: str
    storage: Storage
    ref: TensorRef
    reshaped: bool = False  # An op changes its sizes or storage, so an input needs a new object each step.

    @staticmethod
    def new(name: str, ref: TensorRef, device: torch.device) -> Var:
        """A tensor with memory of its own."""
        return Var(name, Storage(device, ref.dtype, nbytes=extent(ref) * ref.itemsize), ref)

    @staticmethod
    def handle(name: str) -> Var:
        return Var.new(name, _NO_TENSOR, torch.device("cpu"))

    @property
    def is_handle(self) -> bool:
        return self.ref is _NO_TENSOR

    @property
    def covers_storage(self) -> bool:
        return self.ref.numel * self.ref.itemsize >= self.storage.nbytes

    @property
    def is_plain(self) -> bool:
        """Dense and unquantised."""
        return bool(self.ref.storage or not self.ref.numel) and not self.ref.dtype.startswith("q")

    @property
    def on_gpu(self) -> bool:
        return self.storage.device.type == "cuda"

    def __repr__(self) -> str:
        return self.name


class Expected(NamedTuple):
    """A tensor that an op returned in the original."""

    ref: TensorRef
    is_new: bool  # The op allocated it, so it is no view of an argument.
    is_saved_state: bool  # Only the op's backward reads it, and its size is up to the kernel.


@dataclass(eq=False, slots=True)
class OpInfo:
    """What a program keeps of a recorded op. All instructions that stem from one op share it."""

    id: int
    name: str
    operator: Operator
    results: Sequence[Any] = ()  # As recorded, with an Expected for each tensor.
    phase: str = "forward"
    collective: Collective | None = None
    is_wait: bool = False  # It is a wait that the trace recorded.
    is_triton: bool = False
    is_rounded: bool = False  # Of the number that it returned, the trace has only the power of two below.
    is_async_copy: bool = False  # It has non_blocking=True.
    is_dropout_mask: bool = False  # It draws the mask inside aten::dropout.
    draws_random_numbers: bool = False
    synchronises: str | None = None  # Why the host waits for the GPU in it, if the trace shows that.
    stream: int | None = None  # The recorded CUDA stream that it was called on.
    held_by: Sequence[int] = ()  # Its stream was seen to wait for one of these ops, on another stream.
    site: CallSite = NO_SITE

    def __repr__(self) -> str:
        return describe_op(self.id, self.name, self.site.module_path, self.site.source)


@dataclass(eq=False)
class Hold:
    """Kernels in a row on one stream, with the host's time around their launch. On a CPU, only the latter."""

    op: OpInfo  # Work without an op has an id below zero.
    after: int  # The id of the last op that began no later.
    before_us: float
    stream: int | None = None
    busy_us: float = 0.0
    blocks: bool = False  # The host waited for it.
    after_us: float = 0.0


@dataclass(eq=False, slots=True)
class Instruction:
    """`results = function(*args, **kwargs)`, and then `del frees`. Vars may lie within lists of arguments.

    A pass changes only a copy. It is not frozen because that makes building one several times slower.
    """

    op: OpInfo  # The op that it is, or that it helps.
    role: str
    function: Callable[..., Any]
    args: list[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)  # Per return: a Var, a list, or None to bind nothing.
    reads: Sequence[Var] = ()  # Every variable that it uses, those that it writes included.
    writes: Sequence[Var] = ()  # Those of `reads` whose contents it changes.
    frees: Sequence[Var] = ()
    overload: Overload | None = None  # What `function` dispatches to; None for any other Python function.
    awaited: Sequence[OpInfo] = ()  # For a wait: its collectives.
    body: Block | None = None  # For a region or a graph.
    needs_valid_data: bool = False  # It fails or crashes unless its inputs hold the right contents.
    exact: bool = False  # It depends on nothing that the trace lost, so it computes what the original did.
    hold: Hold | None = None

    @property
    def defines(self) -> list[Var]:
        return leaves(self.results, Var)

    @property
    def operands(self) -> list[Var]:
        """The variables among its arguments, as often as they occur."""
        return leaves([self.args, list(self.kwargs.values())], Var)

    def replacing(self, others: Mapping[Var, Var]) -> Instruction:
        """A copy that reads other variables in place of some that it reads, and does not write."""

        def swapped(tree: Iterable[Any]) -> list[Any]:
            return map_leaves(list(tree), Var, lambda var: others.get(var, var))

        kwargs = dict(zip(self.kwargs, swapped(self.kwargs.values()), strict=True))
        return replace(self, args=swapped(self.args), kwargs=kwargs, reads=swapped(self.reads))

    @property
    def communicates(self) -> bool:
        return self.role in (ISSUE, WAIT)

    @property
    def returns_only_aliases(self) -> bool:
        results, storages = self.defines, {var.storage for var in self.reads}
        return bool(results) and all(var.storage in storages for var in results)

    @property
    def is_host_read(self) -> bool:
        """Such as `item`: it turns a tensor's contents into a Python value, and does nothing else."""
        return self.role == CALL and self.op.operator.reads_on_host and not (self.writes or self.defines)

    @property
    def has_no_effect(self) -> bool:
        """A question about a tensor's layout, or a conversion that had nothing to convert."""
        op = self.op
        if self.role != CALL or self.writes or self.defines or op.operator.reads_on_host:
            return False
        return op.name.startswith(traits.ATEN) and bool(op.results)

    @property
    def draws_random_numbers(self) -> bool:
        return self.role == CALL and self.op.draws_random_numbers and not self.returns_only_aliases

    @property
    def overwrites(self) -> bool:
        """Whether it replaces what it writes to, without reading it."""
        return self.role == CALL and (self.op.operator.has_out or self.op.name in traits.OVERWRITES_WHOLE)

    @property
    def contents_read(self) -> list[Var]:
        """The operands whose values matter to it."""
        operands = self.operands
        if self.role == CALL and self.op.name in traits.IGNORES_FIRST_CONTENTS:
            return operands[1:]
        for var in self.writes if self.overwrites else ():
            if var in operands:
                operands.remove(var)
        return operands


def helper(
    op: OpInfo,
    function: Callable[..., Any],
    *args: Any,
    result: Var | None = None,
    overload: Overload | None = None,
    **kwargs: Any,
) -> Instruction:
    """An instruction that the replay adds for the sake of `op`."""
    results, reads = [result] if result else [], leaves(list(args), Var)
    return Instruction(op, HELPER, function, list(args), kwargs, results, reads, overload=overload)


@dataclass(frozen=True, eq=False)
class Block:
    """Instructions that form one function, from a list of inputs to a list of outputs."""

    name: str
    inputs: Sequence[Var]
    instructions: Sequence[Instruction]
    outputs: Sequence[Var] = ()
    unread: frozenset[Var] = frozenset()  # Outputs that exist only so that a compiler keeps their work.
    inductor_options: Mapping[str, Any] = field(default_factory=dict)

    def walk(self) -> Iterator[Instruction]:
        """Its instructions at every depth, each block's call before its body."""
        for instruction in self.instructions:
            yield instruction
            if instruction.body:
                yield from instruction.body.walk()

    def check(self) -> None:
        """Raises InvariantError unless each variable is alive wherever it is used."""
        alive = {var.name: var for var in self.inputs}
        require(len(alive) == len(self.inputs), self.name, "two inputs share a name")
        in_flight = set()
        for each in self.instructions:
            where = f"{self.name}, {each.role} of {each.op}"
            require(set(each.reads) >= {*each.operands, *each.writes}, where, "`reads` lacks a variable")
            for var in each.reads:
                require(alive.get(var.name) is var, where, f"{var} is not defined, or was freed")
            for var in each.defines:
                require(alive.setdefault(var.name, var) is var, where, f"two variables are called {var}")
            for var in each.frees:
                require(alive.pop(var.name, None) is var, where, f"{var} is freed, but is not alive")
            if each.role == ISSUE:
                in_flight.update(each.defines)
            elif each.role == WAIT:
                in_flight.difference_update(each.args)
            require((each.role in (REGION, GRAPH)) == bool(each.body), where, "its role and body disagree")
            if each.body:
                fits = each.args == [list(each.body.inputs)] and each.defines == list(each.body.outputs)
                require(fits, where, "it passes other variables than its body takes and returns")
                each.body.check()
        require(not in_flight, self.name, f"nothing waits for {in_flight}")
        require(all(alive.get(var.name) is var for var in self.outputs), self.name, "an output is not alive")


def replace_each(
    instructions: Sequence[Instruction], change: Callable[[Instruction], Instruction]
) -> list[Instruction]:
    """Apply `change` to the instructions at every depth, to a block's body before its call."""
    changed = []
    for each in instructions:
        if each.body:
            body = replace(each.body, instructions=replace_each(each.body.instructions, change))
            each = replace(each, body=body)
        changed.append(change(each))
    return changed
