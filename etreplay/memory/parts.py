"""What a result says of memory: the estimated peak, what it consists of, and its largest tensors."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from etreplay.core.recorded import MemoryKind, layout_text
from etreplay.memory.plan import counted_inputs, hold_memory, plan_memory
from etreplay.program.instructions import OpInfo, Var
from etreplay.program.model import Program
from etreplay.results.model import LiveTensor, Memory, OpRow, PeakParts

_MOST_TENSORS = 20


def estimate_memory(program: Program, rows: Iterable[OpRow] = ()) -> Memory:
    """The peak by the recorded shapes. This also fills in what the rows say of memory."""
    target = program.placement.target
    plan = plan_memory(hold_memory(program), counted_inputs(program))
    owners = _owners(program)
    by_kind: Counter[str] = Counter()
    by_module: Counter[str] = Counter()
    by_node: Counter[int | None] = Counter()
    for var, op in plan.at_peak:
        by_node[op.id if op else None] += var.storage.nbytes
        by_kind[var.storage.kind] += var.storage.nbytes
        if module := owners.get(_block(var)):
            by_module[module] += var.storage.nbytes
    for row in rows:
        row.live_bytes, row.at_peak_bytes = plan.live.get(row.node), by_node[row.node]
        row.kept_bytes = None if program.allocations is None else plan.kept[row.node]
    largest = sorted(plan.at_peak, key=lambda pair: -pair[0].storage.nbytes)[:_MOST_TENSORS]
    return Memory(
        estimated_peak_bytes=plan.peak[target],
        input_bytes=sum(storage.nbytes for storage in program.input_storages if storage.device == target),
        lower_bound=program.allocations is None,
        parts=PeakParts(*(by_kind[kind] for kind in get_args(MemoryKind))),
        largest=[
            _live_tensor(var, op, program.rank, owners.get(_block(var)))
            for var, op in largest
            if var.storage.nbytes
        ],
        by_module=dict(by_module),
    )


def _owners(program: Program) -> dict[object, str]:
    """By block of memory, the module whose op made it. A parameter belongs to the first that uses it."""
    owners: dict[object, str] = {}
    for each in program.instructions:
        if (module := each.op.site.module_path) is None:
            continue
        used = [var for var in each.reads if var.storage.kind in ("parameters", "gradients")]
        for var in used if each.returns_only_aliases else (*used, *each.defines):
            owners.setdefault(_block(var), module)
    return owners


def _block(var: Var) -> object:
    return var.storage.allocation or var.storage


def with_measured_peak(memory: Memory, peak_bytes: int, is_compiled: bool) -> Memory:
    """What kernels allocate for their own use is "other". Only a compiler knows what its regions hold."""
    if is_compiled or memory.parts is None:
        return replace(memory, peak_bytes=peak_bytes, parts=None, largest=[], by_module={})
    other_bytes = max(memory.parts.other_bytes + peak_bytes - (memory.estimated_peak_bytes or 0), 0)
    return replace(memory, peak_bytes=peak_bytes, parts=replace(memory.parts, other_bytes=other_bytes))


def _live_tensor(var: Var, op: OpInfo | None, rank: int, module: str | None) -> LiveTensor:
    ref, numel = var.ref, var.storage.nbytes // max(var.ref.itemsize, 1)
    if ref.numel != numel:  # Ops see only parts of it, as of DDP's buckets.
        ref = ref._replace(shape=(numel,))
    shape = layout_text(ref) if ref.device else None  # No op shows one that is only held.
    tensor = LiveTensor(rank, var.storage.nbytes, var.storage.kind, shape, module=module)
    return replace(tensor, node=op.id, name=op.name) if op and op.id else tensor
