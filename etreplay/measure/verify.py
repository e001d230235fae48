"""Checking that an eager replay does what the original did: the same innermost ops, kernels and streams."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from etreplay.core.collectives import POINT_TO_POINT, REDUCING
from etreplay.core.dtypes import is_integral
from etreplay.core.notice import Notice
from etreplay.core.recorded import Kernel
from etreplay.core.text import excerpt, first_few
from etreplay.graph.model import Graph, Op
from etreplay.operators import traits
from etreplay.program.instructions import CALL
from etreplay.program.model import Program
from etreplay.program.passes.streams import replayed_streams
from etreplay.results.model import Mismatch, OpRow, Verification
from etreplay.runtime.profiling import Profile, profile_program
from etreplay.runtime.runner import Runner
from etreplay.torch_private import dispatcher
from etreplay.trace.model import Trace

_MOST_LISTED = 3


class Verifier:
    def __init__(self, trace: Trace, graph: Graph, program: Program) -> None:
        self._trace, self._graph, self._program = trace, graph, program
        self._ops = {op.id: op for op in graph.ops}

    def verify(self, verification: Verification, runner: Runner, rows: Iterable[OpRow]) -> list[Notice]:
        """Add what a profiled step shows. Returns a warning if the kernels cannot be compared."""
        if not (self._program.placement.as_recorded and self._trace.knows.own_run):
            return []
        profile = profile_program(runner.program, runner.inputs)
        verification.checks.append("leaf ops")
        verification.mismatches += self._leaf_ops(profile)
        if not self._program.on_gpu:
            return []
        if cause := self._why_not_comparable():
            message = f"--verify did not compare the GPU's kernels with the original's: {cause}."
            return [Notice("kernels_not_compared", message)]
        verification.checks += ["kernels", "streams"]
        held = {(row.node, row.name) for row in rows if row.held_us}
        lost = [each for each in self._missing_kernels() if (each.node, each.name) not in held]
        verification.mismatches += self._kernels(profile) + lost + self._streams(profile)
        return []

    def other_kernels(self, profile: Profile) -> list[Notice]:
        """The check of kernels as a warning, for a run without --verify."""
        if self._why_not_comparable() or not (differing := self._kernels(profile)):
            return []
        message = (
            f"{len(differing):,} op(s) launched other kernels than in the original, first "
            f"{self._ops[differing[0].node or 0].describe()}. A global switch or a library's release may "
            "differ. In eager mode, --verify lists them."
        )
        return [Notice("other_kernels", message)]

    def _leaf_ops(self, profile: Profile) -> list[Mismatch]:
        mismatches = []
        for instruction, call in profile.steps[-1].items():
            op = self._ops[instruction.op.id]
            if instruction.role != CALL or op.id in self._program.substituted or not op.node.schema:
                continue
            if not (op.node.children or self._trace.knows.inner_calls):
                continue
            recorded = _leaves([op.node], lambda node: [c for c in node.children if c.id not in self._ops])
            replayed = _leaves(profile.inner[call], profile.inner.__getitem__)
            if traits.LOCAL_SCALAR in recorded and len(recorded) > 1 and not instruction.exact:
                continue  # It looks at its made-up data to decide what to call.
            # Inside a kernel, how often an inner op runs can depend on the data and on the thread count.
            counts_are_fixed = traits.ON_LISTS in op.name
            if recorded.keys() != replayed.keys() or (counts_are_fixed and recorded != replayed):
                mismatches.append(self._mismatch(op, "leaf_ops", _list_ops(recorded), _list_ops(replayed)))
        return mismatches

    def _why_not_comparable(self) -> str | None:
        """Libraries choose their kernels for the GPU, and every release has other ones."""
        gpu, recording, placement = self._graph.device, self._trace.recording, self._program.placement
        if not (placement.as_recorded and gpu and self._trace.knows.own_run):
            return "there is no Kineto profile of the original on a GPU"
        if gpu != torch.cuda.get_device_name(placement.target):
            return f"the original ran on another GPU, {excerpt(gpu)}"
        version = recording.environment.get("torch") if recording else None
        if version not in (None, torch.__version__):
            return f"the original ran on another torch, {excerpt(version)}"
        return None

    def _kernels(self, profile: Profile) -> list[Mismatch]:
        """Names, grids and the sizes of copies, op by op."""
        recorded = _recorded_kernels(self._graph)
        return [
            self._mismatch(op, "kernels", *_surpluses(recorded[op], replayed))
            for op, replayed in self._comparable(profile).items()
            if _counted(recorded[op]) != _counted(replayed)
        ]

    def _missing_kernels(self) -> list[Mismatch]:
        """The kernels that the original launched in the step, and that no op accounts for."""
        return [
            Mismatch(
                self._graph.rank, each.node, each.name, "kernels", *_surpluses(list(each.timing.kernels), [])
            )
            for each in self._graph.missing
            if each.timing and each.timing.kernels
        ]

    def _streams(self, profile: Profile) -> list[Mismatch]:
        """Ops that share a stream where the original's did not, or the reverse. Ids differ by process."""
        became: dict[int, int | None] = {}
        was: dict[int | None, int] = {}
        mismatches = []
        for op, kernels in self._comparable(profile).items() if replayed_streams(self._program) else ():
            stream, here = op.compute_stream, {kernel.stream for kernel in kernels}
            if stream is not None and len(here) == 1:  # More are a library's own.
                [replayed] = here
                first = became.setdefault(stream, replayed), was.setdefault(replayed, stream)
                if first != (replayed, stream):
                    other = f"that of stream {was[replayed]}" if was[replayed] != stream else "a new one"
                    mismatches.append(self._mismatch(op, "stream", f"stream {stream}", other))
        return mismatches

    def _comparable(self, profile: Profile) -> dict[Op, list[Kernel]]:
        """The replay's kernels for each op that has no reason to differ."""
        program = self._program
        inexact = {each.op.id for each in program.instructions if each.role == CALL and not each.exact}
        return {
            self._ops[node]: runs[-1]
            for node, runs in profile.kernels().items()
            if runs and node not in program.substituted and not _may_differ(self._ops[node], node in inexact)
        }

    def _mismatch(self, op: Op, what: str, recorded: str, replayed: str) -> Mismatch:
        return Mismatch(self._graph.rank, op.id, op.name, what, recorded, replayed)


def _leaves(roots: list[Any], children: Callable[[Any], list[Any]]) -> Counter[str]:
    """The innermost ops that do work, from a tree of recorded nodes or of profiled calls."""
    found: Counter[str] = Counter()
    pending: list[tuple[Any, list[str] | None]] = [(root, None) for root in roots]
    while pending:
        node, enclosing = pending.pop()
        if _does_work(node.name):
            if enclosing:
                found[enclosing.pop()] -= 1
            found[node.name] += 1
            enclosing = [node.name]
        pending += [(child, enclosing) for child in children(node)]
    return +found


@cache
def _does_work(name: str) -> bool:
    return (
        bool(dispatcher.overloads_of(name))
        and not dispatcher.is_view(name)
        and name not in traits.NO_KERNEL_OF_ITS_OWN
    )


def _list_ops(counts: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in sorted(counts.items())) or "none"


def _recorded_kernels(graph: Graph) -> dict[Op, list[Kernel]]:
    """An op that is replayed by itself takes its kernels from the op around it, which started earlier."""
    ops = sorted(graph.ops, key=lambda op: op.id)
    owners = {kernel.key: (op, kernel) for op in ops for kernel in op.kernels if kernel.stream is not None}
    recorded: dict[Op, list[Kernel]] = defaultdict(list)
    for op, kernel in owners.values():
        recorded[op].append(kernel)
    return recorded


def _may_differ(op: Op, has_made_up_data: bool) -> bool:
    timing = op.node.timing
    if timing is None or timing.device_us is None or timing.other_shapes:
        return True
    if op.collective:
        is_guessed = op.collective.kind in REDUCING and not op.collective.reduce_op
        return is_guessed or op.collective.kind in POINT_TO_POINT  # A batch of these is one kernel.
    if torch.backends.cudnn.benchmark and traits.CONVOLVES in op.name:
        return True  # cuDNN takes whichever kernel wins its race.
    # An op that reads a value back, and then launches more, may choose its work by that value.
    reads_back = any("DtoH" in kernel.name for kernel in op.kernels[:-1])
    # So may one that takes sizes in a tensor on the host, as packed sequences do.
    takes_sizes = op.name not in traits.TRANSFERS and any(
        value.ref.device == "cpu" and value.shape and is_integral(value.dtype) for value in op.reads
    )
    return has_made_up_data and (reads_back or takes_sizes or op.operator.dynamic_shape)


def _counted(kernels: Iterable[Kernel]) -> Counter[tuple[str, tuple[int, ...], int | None]]:
    return Counter((kernel.name, kernel.grid, kernel.nbytes) for kernel in kernels)


def _surpluses(recorded: list[Kernel], replayed: list[Kernel]) -> tuple[str, str]:
    """What each side launched and the other did not."""
    before, after = _counted(recorded), _counted(replayed)
    return _list_kernels(before - after), _list_kernels(after - before)


def _list_kernels(counts: Counter[tuple[str, tuple[int, ...], int | None]]) -> str:
    texts = []
    for (name, grid, nbytes), count in counts.most_common():
        size = f"grid {list(grid[:3])}, block {list(grid[3:])}" if grid else f"{nbytes} bytes"
        texts.append(f"{count}x {excerpt(name)} ({size})")
    return first_few(texts, _MOST_LISTED, "; ") or "nothing in its place"
