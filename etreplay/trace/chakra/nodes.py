"""From Chakra's records, in any of its file formats, to nodes."""

import heapq
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from etreplay.core.errors import InputError
from etreplay.core.recorded import Kernel, Timing
from etreplay.trace import limits
from etreplay.trace.chakra.proto import COMM_TYPES, NodeType
from etreplay.trace.et.arguments import JsonDecoder, pack
from etreplay.trace.model import Node
from etreplay.trace.parsing.parsed import Damage, Parsed

_COMMUNICATION = {
    NodeType.COMM_COLL_NODE.value: "collective",
    NodeType.COMM_SEND_NODE.value: "send",
    NodeType.COMM_RECV_NODE.value: "recv",
}
_NODE_FIELDS = {"rf_id", "fw_parent", "seq_id", "scope", "tid", "fw_tid", "op_schema", "is_cpu_op", "stream"}
_COMM_LIMITS = {
    "comm_size": limits.TENSOR_ELEMENTS,
    "comm_src": limits.WORLD_SIZE - 1,
    "comm_dst": limits.WORLD_SIZE - 1,
    "comm_tag": (1 << 31) - 1,
}
_PART = re.compile(r"(.*)\((\d{1,9})\)", re.DOTALL)
_NO_ARGUMENTS = pack([], [], [])


@dataclass(slots=True)
class Record:
    id: int
    name: str
    type: int
    ctrl_deps: list[int]
    data_deps: list[int]
    start_us: float
    duration_us: float
    inputs: bytes
    outputs: bytes
    attrs: dict[str, Any]

    def number(self, name: str, absent: int) -> int:
        value = self.attrs.get(name)
        return value if type(value) is int else absent

    @property
    def on_gpu(self) -> bool:
        return self.attrs.get("is_cpu_op") in (False, 0)


def assemble(header: dict[str, Any], records: list[Record], damage: Damage) -> Parsed:
    pid = header.get("pid")
    parsed = Parsed(str(header.get("schema", "")), pid if type(pid) is int else None, from_chakra=True)
    records = _merge_parts(records)
    if any(record.attrs.get("op_schema") and record.inputs for record in records):
        _add_operators(parsed, records, damage)
    else:
        parsed.documents = [_nodes_without_arguments(records, damage)]
        parsed.is_flat = True
    return parsed


def _merge_parts(records: list[Record]) -> list[Record]:
    """Rejoin the ops that an early converter split at each kernel launch into name(0), name(1), ..."""
    firsts: dict[tuple[Any, ...], tuple[Record, int]] = {}
    merged_into: dict[int, int] = {}
    kept = []
    for record in records:
        part = _PART.fullmatch(record.name) if record.attrs.get("is_cpu_op") else None
        if part is None:
            kept.append(record)
            continue
        key = part[1], record.number("rf_id", 0), record.number("tid", 0)
        first, parts = firsts.get(key, (None, 0))
        if first and int(part[2]) == parts:
            first.name = part[1]
            first.duration_us += record.duration_us
            merged_into[record.id] = first.id
            firsts[key] = first, parts + 1
            continue
        if part[2] == "0":
            firsts[key] = record, 1
            if record.attrs.get("op_schema"):
                record.name = part[1]
        kept.append(record)
    if merged_into:
        for record in kept:
            record.ctrl_deps = [merged_into.get(dep, dep) for dep in record.ctrl_deps]
            record.data_deps = [merged_into.get(dep, dep) for dep in record.data_deps]
    return kept


def _add_operators(parsed: Parsed, records: list[Record], damage: Damage) -> None:
    decoder = JsonDecoder(damage).decode
    nodes = parsed.documents[0]
    launched = []
    for record in records:
        if record.type == NodeType.METADATA_NODE and not record.inputs:
            continue
        if record.on_gpu and (record.inputs or record.type not in _COMMUNICATION):
            launched.append((record, nodes[-1] if nodes else None))
            continue
        schema = record.attrs.get("op_schema")
        size_only = record.type in _COMMUNICATION and not record.inputs
        node = Node(
            record.id,
            record.name,
            record.ctrl_deps[0] if record.ctrl_deps else record.id,
            record.number("rf_id", 0),
            record.number("seq_id", -1),
            record.number("scope", 0),
            record.number("tid", 1),
            schema if isinstance(schema, str) and not size_only else "",
            _chakra_attrs(record, _COMMUNICATION[record.type], damage) if size_only else _plain_attrs(record),
            record.inputs or _NO_ARGUMENTS,
            record.outputs or _NO_ARGUMENTS,
            decoder,
        )
        if record.duration_us:
            node.timing = Timing(record.start_us, record.duration_us)
            parsed.timed = True
        nodes.append(node)
    by_id = {node.id: node for node in nodes}
    for record, latest in launched:
        # Where the launcher itself was left out, the kernel still depends on the op around it.
        named = [by_id[dep] for dep in (*record.ctrl_deps, *sorted(record.data_deps)[::-1]) if dep in by_id]
        if launcher := named[0] if named else latest:
            stream = record.number("stream", record.number("tid", 0))
            parsed.kernels.append(
                (launcher, Kernel(record.name, record.start_us, record.duration_us, stream))
            )
            parsed.timed = parsed.timed or record.duration_us > 0


def _plain_attrs(record: Record) -> dict[str, Any]:
    attrs = {name: value for name, value in record.attrs.items() if name not in _NODE_FIELDS and value != ""}
    attrs.pop("chakra_type", None)
    return attrs


def _chakra_attrs(record: Record, kind: str, damage: Damage) -> dict[str, Any]:
    attrs: dict[str, Any] = _plain_attrs(record) | {"chakra_type": kind, "data_deps": record.data_deps}
    attrs.pop("comm_type", None)
    if kind == "collective" and (comm_type := _comm_type(record)):
        attrs["comm_type"] = comm_type
    if "pg_name" in attrs:
        attrs["pg_name"] = str(attrs["pg_name"])
    for name, most in _COMM_LIMITS.items():
        if name in attrs and not (type(attrs[name]) is int and 0 <= attrs[name] <= most):
            raise InputError(
                f"{damage.label}: the {name} of node {record.id} is no whole number from 0 to the limit "
                f"of {most:,}. Generate the trace again."
            )
    return attrs


def _comm_type(record: Record) -> str | None:
    if record.attrs.get("kind") in COMM_TYPES:  # An export keeps it where simulators need another type.
        return record.attrs["kind"]
    if "comm_type" in record.attrs:
        number = record.number("comm_type", -1)
        return COMM_TYPES[number] if 0 <= number < len(COMM_TYPES) else None
    name = record.name.lower().replace("_", "")
    longest_first = sorted(COMM_TYPES, key=len, reverse=True)
    return next((kind for kind in longest_first if kind.replace("_", "") in name), None)


def _nodes_without_arguments(records: list[Record], damage: Damage) -> list[Node]:
    """Nodes of a trace without operator arguments, numbered so that each follows what it depends on."""
    records = [record for record in records if record.type != NodeType.METADATA_NODE]
    known = {record.id for record in records}
    if len(known) < len(records):
        damage.lose("several nodes share an id, so their dependencies are uncertain")
    for record in records:
        record.data_deps = sorted((known & {*record.data_deps, *record.ctrl_deps}) - {record.id})
    records = _topological_order(records, damage)
    in_order = all(a.id < b.id for a, b in pairwise(records))
    new_id = {record.id: record.id if in_order else index for index, record in enumerate(records)}
    # Converted traces type both a collective's call and its kernel as communication.
    kernels_communicate = any(record.on_gpu and record.type in _COMMUNICATION for record in records)
    nodes = []
    for index, record in enumerate(records):
        id = record.id if in_order else index
        record.data_deps = [new_id[dep] for dep in record.data_deps if new_id[dep] < id]
        is_call = kernels_communicate and record.attrs.get("is_cpu_op") and "comm_size" not in record.attrs
        kind = "compute" if is_call else _COMMUNICATION.get(record.type, "compute")
        nodes.append(Node(id, record.name, id, attrs=_chakra_attrs(record, kind, damage)))
    return nodes


def _topological_order(records: list[Record], damage: Damage) -> list[Record]:
    records = sorted(records, key=lambda record: record.id)
    waiting = [len(record.data_deps) for record in records]
    dependents = defaultdict(list)
    for index, record in enumerate(records):
        for dep in record.data_deps:
            dependents[dep].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    stuck = iter(range(len(records)))
    order: list[Record] = []
    while len(order) < len(records):
        if not ready:
            ready.append(next(index for index in stuck if waiting[index] > 0))
            waiting[ready[0]] = 0
            damage.note("mended_tree", "dependencies form a cycle, which was cut at its lowest id")
        order.append(records[heapq.heappop(ready)])
        for index in dependents.pop(order[-1].id, ()):
            waiting[index] -= 1
            if waiting[index] == 0:
                heapq.heappush(ready, index)
    return order
