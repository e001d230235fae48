"""One rank's step as a Chakra protobuf trace.

As in the output of Chakra's own converter, a call is a CPU node, and its kernels or its transfer are a
second node that depends on it. Unlike there, `data_deps` follow the tensors and the host's waits, and the
order of issue is in `ctrl_deps`, after the parent.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import orjson

from etreplay.core.collectives import POINT_TO_POINT, Terms
from etreplay.core.dtypes import DTYPES, is_inexact
from etreplay.core.recorded import Group, Opaque, TensorRef, leaves
from etreplay.export.timings import Times
from etreplay.graph.collectives.schedule import sides
from etreplay.graph.model import (
    COLLECTIVE,
    COMPUTE,
    WAIT,
    Buffer,
    Graph,
    Number,
    Op,
    StorageOf,
    Value,
    total_bytes,
)
from etreplay.operators import traits
from etreplay.operators.resolve import Operators
from etreplay.program.lowering.arguments import UnusableError
from etreplay.program.lowering.needs import needs_of
from etreplay.results.model import OpRow
from etreplay.trace.chakra.proto import COMM_TYPES, NodeType, frame, messages
from etreplay.trace.et.arguments import Encoded, encode
from etreplay.trace.find.listing import chakra_header, file_source
from etreplay.trace.model import GROUP_TABLE, Node, Trace, inner_ops

_VERSION = "1.0.0"
_ROOT, _TABLE = 1, 2
_ROOT_NAME = "[pytorch|profiler|execution_trace|process]"
_TYPES = {"send": NodeType.COMM_SEND_NODE, "recv": NodeType.COMM_RECV_NODE}
# Chakra's feeder reads each of these from one field only. Other whole numbers are int64.
_FIELDS = {
    **dict.fromkeys(("comm_src", "comm_dst", "comm_tag"), "int32_val"),
    "tensor_size": "uint64_val",
}
_FIELD_OF_TYPE = {bool: "bool_val", int: "int64_val", str: "string_val"}
# ASTRA-sim throws on these, so they get the type whose traffic is nearest. `kind` keeps their own.
_SIMULATED_AS = {
    "barrier": "all_reduce",
    "reduce": "reduce_scatter",
    "gather": "all_gather",
    "scatter": "reduce_scatter",
}
_LEAST_BYTES = 4  # It never finishes a collective of no bytes.
_LEAST_PAUSE_US = 50.0  # Less of the host's work is put off to a later node.
_LARGEST = 2**63 - 1
_FIRST_NUMBER_ID = 1 << 48  # Past any id that the observer gives out.


def is_export(path: Path) -> bool:
    source = file_source(path)
    return source is not None and "durations" in (chakra_header(source.head()) or {})


def numbered_groups(groups: Sequence[Group], world_size: int) -> tuple[Group, list[Group]]:
    """The default group, and `groups` under the numbers that simulators expect, with "0" for the default."""
    world = Group("0", "default_pg", tuple(range(world_size)), "")
    default = next((position for position, group in enumerate(groups) if group.ranks == world.ranks), None)
    return world, [
        world if position == default else Group(str(position + 1), "", group.ranks, "")
        for position, group in enumerate(groups)
    ]


def transfer_bytes(op: Op, members: int) -> int:
    assert op.collective is not None
    inputs, outputs = map(total_bytes, sides(op))
    if op.collective.kind in POINT_TO_POINT:
        return inputs or outputs
    # Off the root, a scatter has no input.
    return max(outputs * members if op.collective.kind == "scatter" else inputs or outputs, _LEAST_BYTES)


class ChakraWriter:
    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        rows: dict[int, OpRow],
        times: dict[int, Times],
        groups: Mapping[int, Group],
        sizes: Mapping[int, int],
        terms: Mapping[int, Terms],
    ) -> None:
        """`groups` and `sizes` have each collective's, by node id. Node 0 of `times` is the step's end."""
        self._sizes, self._terms = sizes, terms
        self._graph, self._rows, self._times, self._groups = graph, rows, times, groups
        self._arguments, self._operators = ArgumentWriter(), Operators()
        nodes = trace.nodes
        self._shift = max(0, _TABLE + 1 - graph.ops[0].id) if graph.ops else 0
        self._spare_ids = count(max(node.id for node in nodes) + self._shift + _TABLE + 1)
        # A trace of sizes alone stays one: readers tell it by there being no arguments anywhere.
        self._has_calls = any(op.node.schema for op in graph.ops)
        self._done: dict[Op, int] = {}  # The node after which each op's results exist.
        self._finished: dict[int, int] = {}  # The same, by the op's id.
        self._latest: int | None = None  # The host's last node.
        self._owed_us = 0.0

    def frames(self, world: Group, source: str) -> Iterator[bytes]:
        metadata = messages().GlobalMetadata(version=_VERSION)
        # It names no observer's schema, which would promise every call inside an op too.
        _set(metadata, {"durations": source})
        yield frame(metadata)
        if self._has_calls:
            yield frame(self._node(_ROOT, _ROOT_NAME, None, [], []))
        if self._has_calls and (len(world.ranks) > 1 or self._groups):
            yield frame(self._table(world))
        for op in self._graph.ops:
            pauses, awaited = self._pauses(self._times[op.id])
            yield from map(frame, [*pauses, *self._nodes_of(op, awaited)])
            self._finished[op.id] = self._done[op]
        yield from map(frame, self._pauses(self._times.get(0, Times()))[0])

    def _pauses(self, times: Times) -> tuple[list[Any], list[int]]:
        """Nodes for the host's work before an op, and the nodes that the op must still wait for."""
        nodes, awaited = [], list[int]()
        for pause in times.before if self._has_calls else ():
            awaited += sorted(self._finished[id] for id in pause.awaited if id in self._finished)
            self._owed_us += pause.work_us
            if self._owed_us >= _LEAST_PAUSE_US:
                nodes.append(
                    self._in_order(self._node(next(self._spare_ids), "host work", _ROOT, None, None))
                )
                nodes[-1].data_deps.extend(dict.fromkeys([*nodes[-1].ctrl_deps[1:], *awaited]))
                _time(nodes[-1], None, self._owed_us)
                awaited, self._owed_us = [], 0.0
        return nodes, awaited

    def _in_order(self, node: Any) -> Any:
        node.ctrl_deps.extend([self._latest] if self._latest and self._has_calls else [])
        self._latest = node.id
        return node

    def _table(self, world: Group) -> Any:
        groups = dict.fromkeys((world, *self._groups.values()))
        table = [
            {"pg_name": g.name, "pg_desc": g.description, "ranks": g.ranks, "group_size": len(g.ranks)}
            for g in groups
        ]
        node = self._node(_TABLE, GROUP_TABLE, _ROOT, [orjson.dumps(table).decode()], [])
        node.type = NodeType.METADATA_NODE
        return node

    def _nodes_of(self, op: Op, awaited: list[int]) -> list[Any]:
        self._arguments.start(op)
        times, row, id = self._times[op.id], self._rows[op.id], op.id + self._shift
        earlier = list(dict.fromkeys((*op.after, *op.waits)))
        finished = sorted({self._done[each] for each in earlier if each in self._done})
        if op.kind == COLLECTIVE and not op.node.name.startswith(traits.C10D):
            self._done[op] = id
            return [self._transfer(op, id, _ROOT if self._has_calls else None, finished, None)]
        call = self._in_order(self._call(op, id))
        # A simulator does the waiting.
        _time(call, times.start_us, 0.0 if op.kind == WAIT else times.host_us)
        nodes = [call, *self._inner_calls(op, id)]
        if op.kind == COLLECTIVE:
            work = self._transfer(op, next(self._spare_ids), id, [id, *finished], sides(op))
        elif times.device_us and op.kind != WAIT and self._has_calls:
            work = self._node(next(self._spare_ids), op.name, id, None, None)
            work.data_deps.extend([id, *finished])
            _set(work, {"is_cpu_op": False, "stream": op.stream or 0})
            _time(work, times.start_us, times.device_us)
        else:
            work = call
        # The host launches a kernel without waiting for the kernels before it.
        only_launches = work is not call or op.only_aliases or op.name in traits.ALLOCATES
        is_ahead = only_launches and op.uses_gpu and not op.operator.reads_on_host
        launched = sorted({each.id + self._shift for each in earlier if each in self._done})
        call.data_deps.extend(dict.fromkeys([*(launched if is_ahead else finished), *awaited]))
        if op.kind not in (COLLECTIVE, WAIT):
            # Its roofline model needs both of every kernel.
            _set(work, {"num_ops": row.flops or 0, "tensor_size": row.bytes or 0})
        self._done[op] = work.id
        return nodes if work is call else [*nodes, work]

    def _call(self, op: Op, id: int) -> Any:
        source, parent = op.node, _ROOT if self._has_calls else None
        if op.kind == WAIT:
            awaited = [value for each in op.waits for value in each.writes][:1]
            node = self._node(id, traits.WAIT_TENSOR if awaited else "wait", parent, awaited, awaited)
            _set(node, {"op_schema": f"{traits.WAIT_TENSOR}(Tensor tensor) -> Tensor" if awaited else ""})
        elif op.kind == COLLECTIVE:
            assert op.collective is not None
            names = self._operators[source.schema].names
            inputs = [
                op.collective.is_async if name == "async_op" else value
                for name, value in zip([*names, *[""] * len(source.inputs)], source.inputs, strict=False)
            ]
            node = self._node(id, op.name, parent, inputs, source.outputs)
            group = self._groups[op.id].name
            _set(node, {"op_schema": source.schema, "pg_name": group, "reduce_op": op.collective.reduce_op})
        else:
            has_call = self._has_calls
            node = self._node(
                id, op.name, parent, op.args if has_call else None, op.results if has_call else None
            )
            _set(node, {"op_schema": source.schema, "tensor_range": ranges_text(op)})
            _set(node, {name: source.attr(name) for name in ("kernel_backend", "kernel_file")})
        attrs = {"rf_id": source.record_id, "seq_id": source.sequence, "scope": 0, "tid": 1}
        _set(node, attrs | {"fw_parent": 0, "fw_tid": 0, "stream": 0, "phase": op.context.phase})
        return node

    def _inner_calls(self, op: Op, id: int) -> list[Any]:
        """Nodes for an op's inner calls, if only they show what its indices or masks must hold."""
        if op.kind != COMPUTE or not op.operator.handle or not self._inherits_needs(op):
            return []
        found, pending = [], [(inner, id) for inner in inner_ops(op.node)[::-1]]
        while pending:
            inner, parent = pending.pop()
            found.append(self._node(inner.id + self._shift, inner.name, parent, inner.inputs, inner.outputs))
            _set(found[-1], {"op_schema": inner.schema})
            pending += [(each, found[-1].id) for each in inner_ops(inner)[::-1]]
        return found

    def _inherits_needs(self, op: Op) -> bool:
        if not op.node.children or all(is_inexact(value.dtype) for value in op.reads):
            return False
        bare = replace(op, node=Node(op.id, op.name))
        try:
            return len(needs_of(op, self._operators)) > len(needs_of(bare, self._operators))
        except UnusableError:
            return False

    def _transfer(self, op: Op, id: int, parent: int | None, deps: list[int], tensors: Any) -> Any:
        collective, group, rank = op.collective, self._groups[op.id], self._graph.rank
        assert collective is not None
        node = self._node(id, collective.kind, parent, *(tensors or (None, None)))
        node.type = _TYPES.get(collective.kind, NodeType.COMM_COLL_NODE)
        node.data_deps.extend(deps)
        attrs: dict[str, Any] = {"is_cpu_op": False, "comm_size": self._sizes[op.id], "pg_name": group.name}
        if collective.kind in POINT_TO_POINT:
            peer = dict[Any, int](enumerate(group.ranks)).get(collective.peer)
            if peer is None and op.id in self._terms:  # It took any source, and a simulator needs one.
                peer = self._terms[op.id].source
            ends = (rank, peer) if collective.kind == "send" else (peer, rank)
            attrs |= {"comm_src": ends[0], "comm_dst": ends[1], "comm_tag": collective.tag % 2**31}
        else:
            kind = _SIMULATED_AS.get(collective.kind, collective.kind)
            # It lets a broadcast take its duration, and cannot simulate any other call of one rank.
            kind = "broadcast" if len(group.ranks) == 1 else kind
            attrs["comm_type"] = COMM_TYPES.index(kind)
            attrs["kind"] = collective.kind if kind != collective.kind else None
        _set(node, attrs | {"stream": op.stream or 0})
        _time(node, self._times[op.id].start_us, self._times[op.id].device_us)
        return node

    def _node(self, id: int, name: str, parent: int | None, inputs: Any, outputs: Any) -> Any:
        node = messages().Node(id=id, name=_encodable(name), type=NodeType.COMP_NODE)
        node.ctrl_deps.extend([parent] if parent else [])
        _set(node, {"is_cpu_op": True})
        for side, arguments, attr in (
            (node.inputs, inputs, "strides"),
            (node.outputs, outputs, "output_strides"),
        ):
            if arguments is not None:
                written = self._arguments.write(list(arguments))
                side.values, side.shapes, side.types = map(ascii, written[:3])
                _set(node, {attr: ascii(written.strides)})
        return node


def _set(message: Any, attrs: dict[str, Any]) -> None:
    """Set a message's attributes, except those whose value is None."""
    present = {attribute.name: attribute for attribute in message.attr}
    for name, value in attrs.items():
        if type(value) in _FIELD_OF_TYPE and not (type(value) is int and not -1 <= value <= _LARGEST):
            attribute = present.get(name) or message.attr.add(name=name)
            field = _FIELDS.get(name, _FIELD_OF_TYPE[type(value)])
            setattr(attribute, field, _encodable(value) if type(value) is str else value)


def _time(node: Any, start_us: float | None, duration_us: float | None) -> None:
    node.start_time_micros, node.duration_micros = (
        min(max(round(us or 0.0), 0), _LARGEST) for us in (start_us, duration_us)
    )


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class ArgumentWriter:
    """Each life of a storage gets an id of its own, where the observer's are recycled addresses."""

    def __init__(self) -> None:
        self._ids = count(_FIRST_NUMBER_ID)
        self._buffers: dict[Buffer, int] = {}
        self._addresses: dict[int, int] = {}  # Of the current op, for the arguments that are as recorded.

    def start(self, op: Op) -> None:
        values = (*op.reads, *leaves(op.results, Value))
        self._addresses = {value.ref.storage: self._storage(value) for value in values}

    def write(self, arguments: list[Any]) -> Encoded:
        return encode(self._as_recorded(arguments))

    def _storage(self, value: Value) -> int:
        return value.ref.storage and self._buffers.setdefault(value.buffer, len(self._buffers) + 1)

    def _as_recorded(self, item: Any) -> Any:
        if type(item) is list:
            return list(map(self._as_recorded, item))
        if type(item) is Value:
            return item.ref._replace(storage=self._storage(item))
        if type(item) is TensorRef:
            return item._replace(
                storage=item.storage and self._addresses.setdefault(item.storage, next(self._ids))
            )
        if type(item) is Number and (item.value is None or isinstance(item.value, complex)):
            id = next(self._ids)
            return TensorRef(id, id, 0, 1, DTYPES[item.kind].itemsize, "cpu", item.kind, (), ())
        if type(item) is Number:
            return {"bool": bool, "int64": int, "float64": float}[item.kind](item.value)
        return Opaque("Storage") if type(item) is StorageOf else item


def ranges_text(op: Op) -> str | None:
    """The attribute tensor_range, whose keys count the tensors among the inputs as they are written here."""
    ranges, position = {}, count()

    def visit(items: list[Any]) -> None:
        for item in items:
            if type(item) is list:
                visit(item)
            elif type(item) is Value:
                index, facts = next(position), (op.saved or {}).get(item)
                if facts and facts.range:
                    ranges[str(index)] = facts.range
            elif type(item) is Number and (item.value is None or isinstance(item.value, complex)):
                next(position)

    visit(op.args if op.saved else [])
    return orjson.dumps(ranges).decode() if ranges else None
