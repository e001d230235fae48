"""Cutting a program into regions for torch.compile, with what cannot be compiled running between them."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch

from etreplay.core.recorded import byte_range, strides_of
from etreplay.core.text import first_line
from etreplay.operators import traits
from etreplay.operators.enums import TORCH_DTYPES
from etreplay.program import library
from etreplay.program.instructions import CALL, ISSUE, REGION, WAIT, Block, Instruction, Storage, Var
from etreplay.program.interpreter import Interpreter
from etreplay.program.model import Program, count_ops
from etreplay.program.passes.captures import LEFT_EAGER, breaks_by_op, host_seeds, uncapturable
from etreplay.program.passes.frees import survivors
from etreplay.program.views import UnreadWrites, Views, overlap, resized
from etreplay.torch_private.modes import fake_tensors, lacks_cuda, needs_real_data, quiet_failures

_MOST_OPS = 3000  # Inductor's time per op grows with the size of its graph.
_SEED_FROM_OUTSIDE = "its random state comes from outside its region, and moves to the GPU under capture"
_DYNAMIC_SHAPE = "the shape of its result depends on data"


def form_regions(program: Program) -> Program:
    return _with_regions(program, uncompilable(program), captured=False)


def form_capturable_regions(program: Program) -> Program:
    """Like `form_regions`, for regions that will go into CUDA graphs."""
    return _with_regions(program, uncompilable(program) | uncapturable(program), captured=True)


def change_regions(program: Program, change: Callable[[Block], Block]) -> Program:
    instructions = [
        replace(each, body=change(each.body)) if each.role == REGION and each.body else each
        for each in program.instructions
    ]
    return replace(program, instructions=instructions)


def _with_regions(program: Program, eager: Mapping[Instruction, str], captured: bool) -> Program:
    views = Views(program.instructions)
    pieces, breaks = _cut(program, views, eager, captured)
    unread = frozenset(views.unread())
    kept = [*unread, *program.outputs, *survivors(views.others)]
    instructions = [
        replace(each, body=replace(each.body, unread=unread.intersection(each.body.outputs)))
        if each.body
        else each
        for each in views.form_blocks(pieces, REGION, kept)
    ]
    outside = [piece for piece in pieces if isinstance(piece, Instruction)]
    regions, eager_ops = len(pieces) - len(outside), count_ops(outside)
    # Views count as compiled: they cost nothing.
    share = 1 - eager_ops / program.op_count if regions else 0.0
    line = f"{share:.1%} of ops compiled, in {regions:,} region(s); {eager_ops:,} op(s) run eagerly"
    if host_reads := count_ops(each for each in outside if each not in breaks):
        line += f", {host_reads:,} of them host reads that wait for their region's end"
    program = replace(program, instructions=instructions)
    return program.with_plan(line, breaks_by_op(breaks), regions=regions, compiled_share=share)


def _cut(
    program: Program, views: Views, eager: Mapping[Instruction, str], captured: bool
) -> tuple[list[list[Instruction] | Instruction], dict[Instruction, str]]:
    """The pieces, of which each list is a region, and why each instruction that ends a region does."""
    pieces: list[list[Instruction] | Instruction] = []
    breaks, region = {}, _Region(views)
    in_flight: dict[Var, Instruction] = {}
    for each in views.others:
        if each.role == ISSUE:
            in_flight[each.results[0]] = each
        elif each.role == WAIT:
            del in_flight[each.args[0]]
        if each.is_host_read and each not in eager:
            region.host_reads.append(each)
            continue
        stays_eager = eager.get(each) or _unsafe_write(views, each, in_flight)
        ends_region = stays_eager or region.refuses(each, program)
        seeds = host_seeds(each) if captured and not stays_eager else []
        if any(ends_region or not region.makes(var) for var in seeds):
            ends_region = stays_eager = _SEED_FROM_OUTSIDE
        if ends_region:
            breaks[each] = ends_region
        if ends_region or region.is_of_another_phase(each):
            pieces += region.pieces()
            region = _Region(views)
        if stays_eager:
            pieces.append(each)
        else:
            region.add(each)
    return pieces + region.pieces(), breaks


def _unsafe_write(views: Views, instruction: Instruction, in_flight: dict[Var, Instruction]) -> str | None:
    """Compiled code may write all of a root back, where the op changed only a part."""
    written = [views.root(var) for var in instruction.writes]
    if any(overlap(root, var) for issue in in_flight.values() for var in issue.reads for root in written):
        return "it writes next to memory that a collective is using"
    roots: dict[Storage, set[Var]] = defaultdict(set)
    for var in instruction.reads if written else ():
        roots[var.storage].add(views.root(var))
    if any(other is not root and overlap(root, other) for root in written for other in roots[root.storage]):
        return "it writes to memory that two of its arguments share"
    return None


class _Region:
    """The region that is being filled."""

    def __init__(self, views: Views) -> None:
        self._views = views
        self._instructions: list[Instruction] = []
        self._roots: dict[Storage, dict[Var, bool]] = defaultdict(dict)  # With whether it is written.
        self._unread = UnreadWrites()
        self.host_reads: list[Instruction] = []  # They wait until the region has run.

    def pieces(self) -> list[list[Instruction] | Instruction]:
        return [self._instructions, *self.host_reads] if self._instructions else [*self.host_reads]

    def makes(self, var: Var) -> bool:
        return any(var.storage is made.storage for each in self._instructions for made in each.defines)

    def is_of_another_phase(self, instruction: Instruction) -> bool:
        """torch.compile makes separate graphs of a model's forward pass, backward pass and optimizer."""
        phases = {each.op.phase for each in (*self._instructions[-1:], instruction)}
        return len(phases) > 1 and phases != {"data", "forward"}

    def refuses(self, instruction: Instruction, program: Program) -> str | None:
        """Why the instruction must start a new region, if it must."""
        if self._instructions and (why := program.break_between(self._instructions[0], instruction)):
            return why
        if self._instructions and program.holds.lie_between(self._instructions[0].op.id, instruction.op.id):
            return "held work on another stream starts or ends here"
        if len(self._instructions) >= _MOST_OPS:
            return f"a region holds at most {_MOST_OPS:,} ops"
        for var in instruction.reads:
            root, writes = self._views.root(var), var in instruction.writes
            for other, written in self._roots[root.storage].items():
                if other is not root and (writes or written) and overlap(root, other):
                    return "it uses memory that the region before it changes through another tensor"
        for var in instruction.writes if instruction.overwrites else ():
            for old in self._unread.overlapping(var):
                if _covers(var, old) and not any(overlap(old, read) for read in instruction.contents_read):
                    return "it overwrites a result that nothing has read, which a compiler would delete"
        return None

    def add(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)
        for var in (*instruction.reads, *instruction.defines):
            roots, root = self._roots[var.storage], self._views.root(var)
            roots[root] = roots.get(root, False) or var in instruction.writes
        is_work = instruction.role == CALL and instruction.op.name not in traits.COMPUTES_NOTHING
        self._unread.add(instruction, counts=is_work)


def _covers(new: Var, old: Var) -> bool:
    outer, inner = byte_range(new.ref), byte_range(old.ref)
    return outer.start <= inner.start and inner.stop <= outer.stop and new.ref.numel >= old.ref.numel > 0


def uncompilable(program: Program) -> dict[Instruction, str]:
    """The instructions that must stay outside of regions, with the reasons."""
    views = Views(program.instructions)
    changing, unread, reasons = resized(program.instructions), views.unread(), {}
    with fake_tensors(), quiet_failures(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for each in views.others:
            reason = _ruled_out(each, program, changing)
            if not (reason or each.is_host_read):
                reason = program.not_compiled.get(each.op.id) or _fails_to_trace(each, unread)
            if reason:
                reasons[each] = reason
    return reasons


def empty_like(var: Var) -> torch.Tensor:
    ref, dtype = var.ref, TORCH_DTYPES[var.ref.dtype]
    return torch.empty_strided(ref.shape, strides_of(ref), dtype=dtype, device=var.storage.device)


def _ruled_out(instruction: Instruction, program: Program, changing: set[Var]) -> str | None:
    op, touched = instruction.op, (*instruction.reads, *instruction.defines)
    if op.id in program.left_eager:
        return LEFT_EAGER
    if instruction.communicates:
        return "collectives and their waits run between regions"
    if instruction.function in (library.mark_copy, library.await_copy):
        return "the host waits for a non-blocking copy"
    if op.name in traits.TRANSFERS and any(var.storage.pinned for var in instruction.writes):
        return "compiled code would copy into its pinned memory by way of a pageable buffer"
    on_host = all(var.storage.device.type == "cpu" for var in touched)
    if on_host and program.on_gpu and instruction.draws_random_numbers:
        return "it makes random data on the host, which is no part of a model that runs on a GPU"
    if op.is_triton:
        return "it is a compiled kernel already"
    if op.name in traits.FUSED_OPTIMIZERS:
        return "it is one fused kernel already"
    if not all(var.is_plain for var in touched):
        return "it uses a sparse, quantised or opaque tensor"
    if changing.intersection(instruction.reads) and (op.operator.written or instruction.returns_only_aliases):
        return "it changes or views a tensor that is resized in place"
    if instruction.returns_only_aliases and instruction.overload is not None and not instruction.writes:
        return "it makes a view that a compiler could not follow"
    if not (instruction.writes or instruction.defines or instruction.is_host_read):
        return "it has no result, so a compiler would delete it"
    return None


def _fails_to_trace(instruction: Instruction, unread: Collection[Var]) -> str | None:
    operator = instruction.op.operator
    try:
        interpreter = Interpreter(instruction.reads, list(map(empty_like, instruction.reads)))
        written = (interpreter.values[var] for var in instruction.writes)
        if operator.has_out and not all(tensor.is_contiguous() for tensor in written):
            return "torch.compile takes only contiguous tensors for `out`"
        interpreter.run(instruction)
    except Exception as error:  # Whatever an operator raises costs that op alone.
        if lacks_cuda(error):  # A dry run without CUDA, which must go by what the trace shows.
            return _DYNAMIC_SHAPE if operator.dynamic_shape and instruction.op.synchronises else None
        if not needs_real_data(error):
            return f"torch cannot trace it: {first_line(error)}"
        if instruction.role == CALL and operator.dynamic_shape:
            return _DYNAMIC_SHAPE
        return "torch cannot trace it without real data"
    for var in instruction.defines:
        if var not in unread and getattr(interpreter.values[var], "shape", None) != var.ref.shape:
            return "torch traces it with another shape than it really returns"
    return None
