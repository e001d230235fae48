"""Checking that each op of a replay calls the innermost ops that it called in the recording."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from etreplay.operators import traits
from etreplay.program.model import CALL, Program
from etreplay.results.model import Mismatch
from etreplay.runtime.profiling import Profile
from etreplay.torch_private import dispatcher

_HOST_READ = "aten::_local_scalar_dense"
_NO_KERNEL = traits.ALLOCATES | traits.aten(
    """resize_ resize_as_ as_strided_ detach_ squeeze_ unsqueeze_ t_ transpose_ set_ _unsafe_view result_type
    can_cast is_same_size is_pinned _has_compatible_shallow_copy_type _fused_sdp_choice _nnpack_available
    broadcast_tensors unsafe_split unsafe_chunk view_as type_as item is_nonzero"""
)


def check_leaf_ops(program: Program, profile: Profile) -> list[Mismatch]:
    mismatches = []
    own_calls = {op.id for op in program.graph.ops}
    for instruction, call in profile.steps[-1].items():
        op = instruction.op
        if instruction.role != CALL or op in program.substituted or not op.node.schema:
            continue
        if not op.node.children and not program.graph.trace.schema[:1].isdigit():
            continue
        recorded = _leaves([op.node], lambda node: [c for c in node.children if c.id not in own_calls])
        replayed = _leaves(profile.inner[call], profile.inner.__getitem__)
        if _HOST_READ in recorded and len(recorded) > 1 and not instruction.exact:
            continue  # It looks at its made-up data to decide what to call.
        # Inside a kernel, how often an inner op runs can depend on the data and on the thread count.
        counts_are_fixed = "_foreach_" in op.name
        if recorded.keys() != replayed.keys() or (counts_are_fixed and recorded != replayed):
            rank = program.graph.trace.rank or 0
            mismatches.append(
                Mismatch(rank, op.id, op.name, "leaf_ops", _listed(recorded), _listed(replayed))
            )
    return mismatches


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
    return bool(dispatcher.overloads_of(name)) and not dispatcher.is_view(name) and name not in _NO_KERNEL


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in sorted(counts.items())) or "none"
