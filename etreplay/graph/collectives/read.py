"""Reading a collective from its nodes, whichever backend and torch version wrote them."""

from typing import Any, NamedTuple

from etreplay.core.collectives import IN_PLACE, POINT_TO_POINT, Collective, kind_of
from etreplay.core.recorded import Group, TensorRef, leaves
from etreplay.operators import traits
from etreplay.operators.resolve import Operator
from etreplay.operators.rules import Call, DeclaredCollective
from etreplay.trace import limits
from etreplay.trace.model import PARAM_COMMS, Node, Trace

# The form of each c10d op, and the name that NCCL's record gives it.
_FORMS = {
    "allreduce_": ("all_reduce", "allreduce"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "allreduce_coalesced"),
    "broadcast_": ("broadcast", "broadcast"),
    "reduce_": ("reduce", "reduce"),
    "allgather_": ("all_gather", "all_gather"),
    "_allgather_base_": ("all_gather_base", "_allgather_base"),
    "allgather_into_tensor_coalesced_": ("all_gather_coalesced", "allgather_into_tensor_coalesced"),
    "allgather_coalesced_": ("all_gather_lists", "allgather_coalesced"),
    "reduce_scatter_": ("reduce_scatter", "reduce_scatter"),
    "_reduce_scatter_base_": ("reduce_scatter_base", "_reduce_scatter_base"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_coalesced", "reduce_scatter_tensor_coalesced"),
    "alltoall_": ("all_to_all", "all_to_all"),
    "alltoall_base_": ("all_to_all_base", "all_to_allv"),
    "gather_": ("gather", "gather"),
    "scatter_": ("scatter", "scatter"),
    "send": ("send", "send"),
    "recv_": ("recv", "recv"),
    "recv_any_source_": ("recv", "recv_any_source"),
    "barrier": ("barrier", "barrier"),
    "monitored_barrier_": ("barrier", "monitored_barrier"),
}
_FORM_OF_RECORD = {recorded.replace("_", ""): form for form, recorded in _FORMS.values()}
RECORD_NAMES = frozenset(recorded for _, recorded in _FORMS.values())
_ROOTED = ("broadcast", "reduce", "gather", "scatter", *POINT_TO_POINT)


class Record(NamedTuple):
    """A record_param_comms node."""

    name: str
    sequence: Any
    group_name: str | None
    rank: int | None
    splits: tuple[tuple[int, ...], tuple[int, ...]]  # Input, then output.
    group_size: int | None
    members: tuple[int, ...] | None


def read_record(node: Node) -> Record | None:
    """The arguments vary by release, but always lie around the only top-level string."""
    inputs = node.inputs
    at = next((index for index, value in enumerate(inputs) if isinstance(value, str)), 0)
    if at < 3 or len(inputs) < at + 3:
        return None
    sequence, group, rank = inputs[at - 3 : at]
    numbers = [value for value in inputs[at + 3 :] if type(value) is int]
    size = numbers[-1] if numbers and 0 < numbers[-1] <= limits.WORLD_SIZE else None
    members = None
    if size and len(numbers) == 3 and numbers[0] >= 0 and (numbers[1] > 0 or size == 1):
        members = tuple(numbers[0] + index * numbers[1] for index in range(size))
    return Record(
        inputs[at],
        tuple(leaves(sequence, int)) + tuple(leaves(sequence, bool))
        if type(sequence) is list
        else str(sequence),
        str(group[0]) or None if type(group) is list and group else None,
        rank if type(rank) is int else None,
        (_integers(inputs[at + 1]), _integers(inputs[at + 2])),
        size,
        members,
    )


def from_c10d(node: Node, operator: Operator, trace: Trace) -> Collective | None:
    form = _FORMS.get(node.name.removeprefix(traits.C10D), (None,))[0]
    if form is None or len(node.inputs) < 2:
        return None
    kind = kind_of(form)
    first, second = (_tensors(argument) for argument in node.inputs[:2])
    inputs, outputs = (
        _sides(kind, first) if kind in (*IN_PLACE, *POINT_TO_POINT, "barrier") else (second, first)
    )
    named = dict(zip(operator.names, node.inputs, strict=False))
    records = [
        record for child in node.children if child.name == PARAM_COMMS and (record := read_record(child))
    ]
    record = next((record for record in records if record.name not in ("wait", "init")), None)
    outer = _functional_arguments(node)
    peer = next(
        (named[key] for key in ("root_rank", "dst", "src", "dstRank", "srcRank") if key in named), None
    )
    is_async = named.get("async_op", True) is not False and all(r.name != "wait" for r in records)
    collective = Collective(
        node.id,
        node.name,
        form,
        inputs,
        outputs,
        reduce_op=node.attr("reduce_op") or outer.get("reduce_op"),
        peer=peer if type(peer) is int else None,
        tag=named["tag"] if type(named.get("tag")) is int else 0,
        input_splits=_integers(named.get("input_split_sizes")),
        output_splits=_integers(named.get("output_split_sizes")),
        is_async=is_async and kind != "barrier",
        on_callers_stream=named.get("async_op") is False,
        barrier_device=first[0].device if first and kind == "barrier" else "",
    )
    group_name = node.attr("pg_name") or outer.get("group_name")
    return _with_groups(collective, trace, record, group_name)


def from_record(node: Node, record: Record, trace: Trace) -> Collective | None:
    """The collective of a record with no c10d op around it, as when NCCL was called directly."""
    form = _FORM_OF_RECORD.get(record.name.replace("_", "").lower())
    if form is None:
        return None
    kind = kind_of(form)
    inputs, outputs = _tensors(node.inputs[0]), _tensors(node.outputs)
    if kind in (*IN_PLACE, *POINT_TO_POINT, "barrier"):
        inputs, outputs = _sides(kind, inputs or outputs)
    if kind == "all_to_all" and len(inputs) == 1:
        form = "all_to_all_base"
    collective = Collective(node.id, node.name, form, inputs, outputs)
    collective.peer = record.rank if kind in _ROOTED else None
    collective.is_async = kind != "barrier" and node.inputs[-1] is not False
    collective.on_callers_stream = node.inputs[-1] is False
    if form == "all_to_all_base":
        collective.input_splits, collective.output_splits = record.splits
    return _with_groups(collective, trace, record, None)


def from_sizes(node: Node, trace: Trace, slot: int) -> Collective | None:
    """The collective of a Chakra node that has only its input's bytes. Each `slot` has its own buffers."""
    role = node.attr("chakra_type")
    kind = role if role in POINT_TO_POINT else node.attr("comm_type")
    nbytes, peer = node.attr("comm_size") or 0, node.attr("comm_dst" if kind == "send" else "comm_src")
    if kind in POINT_TO_POINT and peer is None:
        return None
    groups = _candidates(trace, None if kind in POINT_TO_POINT else node.attr("pg_name"), None)[:1]
    ranks = len(groups[0].ranks)
    is_root = groups[0].ranks[0] == (trace.rank or 0)
    parts = ranks if kind in ("reduce_scatter", "all_to_all", "scatter") else 1
    dtype, itemsize = ("float32", 4) if nbytes % (4 * parts) == 0 else ("uint8", 1)
    part = nbytes // itemsize // parts
    # Negative ids cannot collide with recorded ones, and tensors of one size share a buffer.
    refs = [
        [
            TensorRef(-key - (slot << 64), -key - (slot << 64), 0, count, itemsize, "", dtype, (count,), (1,))
            for key, count in sized
        ]
        for sized in _sized_tensors(kind, part, ranks, is_root, itemsize)
    ]
    if not refs:
        return None
    form = f"{kind}_base" if kind in ("all_gather", "reduce_scatter", "all_to_all") else kind
    collective = Collective(node.id, node.name, form, refs[0], refs[1], groups)
    collective.tag, collective.is_async = node.attr("comm_tag") or 0, kind in POINT_TO_POINT
    if kind in _ROOTED:
        collective.peer = peer if kind in POINT_TO_POINT else 0
    return collective


def _sized_tensors(
    kind: str, part: int, ranks: int, is_root: bool, itemsize: int
) -> list[list[tuple[int, int]]]:
    def tensor(count: int, side: int) -> tuple[int, int]:
        return (count * 8 + itemsize) * 2 + side, count

    one, whole = part, part * ranks
    on_root = [one] * ranks if is_root else []
    counts = {
        "all_gather": ([one], [whole]),
        "reduce_scatter": ([whole], [one]),
        "all_to_all": ([whole], [whole]),
        "gather": ([one], on_root),
        "scatter": (on_root, [one]),
        "send": ([one], []),
        "recv": ([], [one]),
        "barrier": ([], []),
    }
    if kind in IN_PLACE:
        return [[tensor(one, 0)]] * 2
    return [[tensor(count, side) for count in sizes] for side, sizes in enumerate(counts.get(kind, ()))]


def from_declared(node: Node, operator: Operator, declared: DeclaredCollective, trace: Trace) -> Collective:
    call = Call(operator.name, dict(zip(operator.names, node.inputs, strict=False)), node.outputs)
    inputs = _tensors(call[declared.input])[:1]
    outputs = (_tensors(call[declared.output] if declared.output else node.outputs) or inputs)[:1]
    group = declared.group(call) if declared.group else range(trace.world_size)
    if isinstance(group, str):
        groups = _candidates(trace, group, None)
    else:
        members = tuple(sorted(set(group)))
        known = [candidate for candidate in _candidates(trace, None, None) if candidate.ranks == members]
        groups = (known[0] if known else Group("custom", "", members, ""),)
    form = declared.kind if declared.kind == "all_reduce" else f"{declared.kind}_base"
    collective = Collective(node.id, node.name, form, inputs, outputs, groups, declared.reduce_op)
    collective.is_async, collective.replaces_custom_op = False, True
    return _with_groups(collective, trace, None, None) if len(groups) > 1 else collective


def _with_groups(collective: Collective, trace: Trace, record: Record | None, name: Any) -> Collective:
    if record:
        collective.work = record.group_name, record.sequence
        name = name or record.group_name
    size = (record.group_size if record else None) or _implied_size(collective)
    groups = _candidates(trace, name if isinstance(name, str) else None, record.members if record else None)
    fitting = tuple(
        group for group in groups if len(group.ranks) == (size or len(group.ranks)) > (collective.peer or 0)
    )
    collective.groups = fitting or groups
    if not fitting and size and size > trace.world_size and not trace.groups:
        collective.groups = (Group("0", "default_pg", tuple(range(size)), ""),)
    return collective


def _candidates(trace: Trace, name: str | None, members: tuple[int, ...] | None) -> tuple[Group, ...]:
    named = [group for group in trace.groups if group.name == name]
    if named:
        return (named[0],)
    if members:
        return (Group(name or "", "", members, ""),)
    # Groups with the same members cannot be told apart, nor need they be.
    distinct = {group.ranks: group for group in reversed(trace.groups)}
    everyone = Group("0", "default_pg", tuple(range(trace.world_size)), "") if not distinct else None
    return (
        (everyone,) if everyone else tuple(sorted(distinct.values(), key=lambda g: (-len(g.ranks), g.ranks)))
    )


def _implied_size(collective: Collective) -> int | None:
    """The size of the group, where the tensors give it away."""
    inputs, outputs = collective.inputs, collective.outputs
    if collective.form == "all_to_all_base":
        return len(collective.input_splits) or len(collective.output_splits) or None
    if collective.form in ("all_gather", "reduce_scatter", "all_to_all"):
        return max(len(inputs), len(outputs))
    if collective.kind in ("all_gather", "reduce_scatter", "gather", "scatter") and inputs and outputs:
        small, large = sorted(sum(ref.numel * ref.itemsize for ref in side) for side in (inputs, outputs))
        return large // small if small and large // small <= limits.WORLD_SIZE else None
    return None


def _functional_arguments(node: Node) -> dict[str, str]:
    """A functional collective above the c10d op names the group and the reduction."""
    outer = node.parent
    if outer is None or not outer.name.startswith(traits.FUNCTIONAL):
        return {}
    strings = [value for value in outer.inputs if isinstance(value, str)]
    keys = [key for key in ("reduce_op", "group_name") if f" {key}" in outer.schema]
    return dict(zip(keys, strings, strict=False))


def _sides(kind: str, tensors: list[TensorRef]) -> tuple[list[TensorRef], list[TensorRef]]:
    return [] if kind in ("recv", "barrier") else tensors, [] if kind in ("send", "barrier") else tensors


def _tensors(argument: Any) -> list[TensorRef]:
    return leaves([argument], TensorRef)


def _integers(argument: Any) -> tuple[int, ...]:
    return tuple(leaves([argument], int))
