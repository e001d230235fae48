"""Which steps go into CUDA graphs, decided before anything is captured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from etreplay.graph.model import Op, Value, leaves
from etreplay.operators import traits
from etreplay.program.model import CALL, ISSUE, WAIT, Instruction, Var
from etreplay.program.regions import Cut
from etreplay.program.work import Work, draws_random_numbers, is_plain, results_of
from etreplay.trace.model import Node, TensorRef

_TAKES_MASKS = traits.aten("index index_put index_put_ _index_put_impl_ _unsafe_index_put")
_READS_BACK = traits.aten("item _local_scalar_dense is_nonzero equal nonzero")
# Their CUDA kernels bring a status or a size back to the host, although no tag says so.
_SYNCHRONISES = traits.aten(
    """_linalg_check_errors linalg_cholesky cholesky linalg_inv inverse linalg_solve linalg_lu_factor
    linalg_eig linalg_eigh _linalg_eigh linalg_svd _linalg_svd svd linalg_lstsq linalg_pinv linalg_matrix_exp
    histc coalesce _coalesce to_sparse _to_sparse ctc_loss _cudnn_ctc_loss masked_select_backward
    _cudnn_init_dropout_state"""
)
_BLOCKING_COPIES = ("Memcpy DtoH", "Pageable")


@dataclass
class Lifted:
    """The steps in a new order, with as many of the uncapturable ones as possible at either end."""

    before: list[Instruction]
    middle: list[Instruction]
    after: list[Instruction]

    @property
    def steps(self) -> list[Instruction]:
        return self.before + self.middle + self.after


def uncapturable(work: Work) -> dict[Instruction, str]:
    reasons: dict[Instruction, str] = {}
    for step in work.steps:
        if reason := _why_not_captured(step, work.program.placement.target):
            reasons[step] = reason
    return reasons


def lift(work: Work, outside: Mapping[Instruction, str]) -> Lifted:
    """Where either end would do, the last: there host work overlaps the graph, and does not delay it."""
    after, rest = _movable(work, work.steps[::-1], outside)
    before, middle = _movable(work, rest[::-1], outside)
    return Lifted(before, middle, after[::-1])


def cut_graphs(steps: Sequence[Instruction], outside: Mapping[Instruction, str]) -> Cut:
    """A capture must end with every stream joined, so a wait moves up into the graph of its collective."""
    cut = Cut()
    waits = {step.args[0]: step for step in steps if step.role == WAIT}
    graph: list[Instruction] = []
    in_flight: dict[Var, None] = {}
    moved: set[Instruction] = set()
    for step in steps:
        if step in moved:
            continue
        if step in outside:
            moved.update(waits[handle] for handle in in_flight)
            graph += [waits[handle] for handle in in_flight]
            cut.groups += [graph, step] if graph else [step]
            cut.breaks[step] = outside[step]
            graph, in_flight = [], {}
            continue
        graph.append(step)
        if step.role == ISSUE:
            in_flight[step.results[0]] = None
        elif step.role == WAIT:
            del in_flight[step.args[0]]
    cut.groups += [graph] if graph else []
    return cut


def _movable(
    work: Work, steps: Sequence[Instruction], outside: Mapping[Instruction, str]
) -> tuple[list[Instruction], list[Instruction]]:
    """Those of `outside` that have no hazard with a step that stays before them, and all the others."""
    moved, stayed = [], []
    read: set[object] = set()
    written: set[object] = set()
    for step in steps:
        reads: set[object] = {var.storage for each in work.with_views([step]) for var in each.reads}
        changed = (*step.writes, *results_of(step), *work.resized.intersection(step.reads))
        writes: set[object] = {var.storage for var in changed}
        if draws_random_numbers(step):
            writes |= {var.storage.device for var in changed}  # Stands for that device's generator.
        is_free = written.isdisjoint(reads | writes) and read.isdisjoint(writes)
        if step in outside and is_free and step.role not in (ISSUE, WAIT):
            moved.append(step)
        else:
            stayed.append(step)
            read |= reads
            written |= writes
    return moved, stayed


def _why_not_captured(step: Instruction, gpu: torch.device) -> str | None:
    if step.role in (ISSUE, WAIT):
        buffers = step.reads[step.role == WAIT :]
        on_gpu = buffers and all(var.storage.device == gpu for var in buffers)
        is_barrier = any(
            op.collective and op.collective.kind == "barrier" for op in step.awaited or [step.op]
        )
        return None if on_gpu and not is_barrier else "the host waits for this collective"
    touched = [*step.reads, *results_of(step)]
    if not all(map(is_plain, touched)):
        return "it uses a sparse, quantised or opaque tensor, whose memory is not fixed"
    elsewhere = [var for var in touched if var.storage.device != gpu]
    if any(var.storage.device.type == "cuda" for var in elsewhere):
        return "it uses another GPU"
    if elsewhere and len(elsewhere) == len(touched):
        return "it runs on the CPU"
    if not all(_is_launch_argument(step, var) for var in elsewhere):
        return "it copies between the GPU and host memory"
    return _why_it_synchronises(step.op) if step.role == CALL else None


def _is_launch_argument(step: Instruction, var: Var) -> bool:
    """A kernel takes a CPU scalar by value. Uncaptured attention returns its random state as such."""
    if var.ref.shape or var in step.writes or step.op.name in traits.TRANSFERS | _TAKES_MASKS:
        return False
    return var in step.reads or step.op.operator.random


def _why_it_synchronises(op: Op) -> str | None:
    if op.operator.reads_on_host:
        return "it reads a value back to the host"
    if _shape_depends_on_data(op):
        return "the shape of its result, or of a mask's selection, depends on data"
    copied = any(mark in kernel.name for kernel in op.kernels for mark in _BLOCKING_COPIES)
    if op.name in _SYNCHRONISES or copied or _reads_back_inside(op.node):
        return "it makes the host wait for the GPU"
    return None


def _shape_depends_on_data(op: Op) -> bool:
    call = op.call()
    if op.name in _TAKES_MASKS:
        return any(index.dtype in ("bool", "uint8") for index in leaves([call.get("indices")], Value))
    if op.name == "aten::one_hot":
        return call.get("num_classes", -1) < 0
    if op.name == "aten::repeat_interleave":
        return type(call.get("repeats")) is Value and call.get("output_size") is None
    return op.operator.dynamic_shape or (op.name == "aten::where" and len(op.args) == 1)


def _reads_back_inside(node: Node) -> bool:
    pending = list(node.children)
    while pending:
        inner = pending.pop()
        if inner.name in _READS_BACK and any(ref.device != "cpu" for ref in leaves(inner.inputs, TensorRef)):
            return True
        pending += inner.children
    return False
