"""Execution Traces as NCCL leaves them, written without a GPU, for jobs of any size."""

import json
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed

RELEASES = ("2.0", "2.2", "2.3", "2.4", "2.6", "2.12")  # Each changed the layout of record_param_comms.
_DTYPES = {
    "float32": ("float", 4),
    "float16": ("c10::Half", 2),
    "int16": ("short int", 2),
    "complex64": ("c10::complex<float>", 8),
    "float8_e4m3fn": ("c10::Float8_e4m3fn", 1),
}
_OBJECT = object()


class Tensor(NamedTuple):
    id: int
    shape: tuple[int, ...]
    dtype: str


class Work(NamedTuple):
    group: str
    sequence: int
    is_transfer: bool


class RankTrace:
    """`groups` maps names to members, the world first."""

    def __init__(self, rank: int, groups: dict[str, Sequence[int]], release: str = "2.12") -> None:
        self.rank, self._groups, self._release = rank, groups, RELEASES.index(release)
        self._ids = count(3)
        self._sequences = {(name, is_transfer): count(1) for name in groups for is_transfer in (False, True)}
        self._nodes: list[dict[str, Any]] = []
        table = [
            {
                "pg_name": name,
                "pg_desc": "undefined" if position else "default_pg",
                "backend_config": "cuda:nccl",
                "ranks": list(members) if position else [],
                "group_size": len(members),
            }
            for position, (name, members) in enumerate(groups.items())
        ]
        self._add("## process_group:init ##", [json.dumps(table)])

    def tensor(self, *shape: int, dtype: str = "float32") -> Tensor:
        return Tensor(next(self._ids), shape, dtype)

    def full(self, value: float, *shape: int, dtype: str = "float32") -> Tensor:
        made, number = self.tensor(*shape, dtype=dtype), {"float32": 6, "float16": 5}[dtype]
        self.op("aten::full", [list(shape), value, number, None, None, None], [made])
        return made

    def total(self, tensor: Tensor, expected: float) -> None:
        """`tensor.sum().item()`, recorded as having returned `expected`."""
        self.op("aten::sum", [tensor, None], [result := self.tensor(dtype=tensor.dtype)])
        self.op("aten::item", [result], [float(expected)])

    def op(self, name: str, inputs: list[Any], outputs: list[Any], schema: str | None = None) -> int:
        return self._add(name, inputs, outputs, schema or _schema(name))

    def all_reduce(self, tensor: Tensor, group: str = "0") -> Work:
        return self.call("allreduce_", "allreduce", [[tensor], _OBJECT, _OBJECT, None, True, -1], group)

    def send(self, tensor: Tensor, peer: int, group: str = "0") -> Work:
        return self.call("send", "send", [[tensor], _OBJECT, peer, 0], group, peer)

    def recv(self, tensor: Tensor, peer: int | None, group: str = "0") -> Work:
        if peer is None:
            return self.call("recv_any_source_", "recv", [[tensor], _OBJECT, 0], group)
        return self.call("recv_", "recv", [[tensor], _OBJECT, peer, 0], group, peer)

    def exchange(self, name: str, output: Any, input: Any, *more: Any, group: str = "0") -> Work:
        """A call that takes its outputs, its inputs and the group first."""
        reduction = [_OBJECT] if "reduce" in name else []
        return self.call(name, name.rstrip("_"), [output, input, _OBJECT, *reduction, *more, True, -1], group)

    def call(self, name: str, recorded: str, inputs: list[Any], group: str, peer: int | None = None) -> Work:
        is_transfer = recorded in ("send", "recv")
        work = Work(group, next(self._sequences[group, is_transfer and self._release >= 4]), is_transfer)
        outer, inner = next(self._ids), next(self._ids)
        rank = self._groups[group].index(self.rank) if peer is None else peer
        self._add(f"nccl:{recorded}", [inputs[0]], parent=inner)
        record = [inputs[0], *self._record(work, recorded, rank)]
        self._add("record_param_comms", record, [inputs[0]], id=inner, parent=outer)
        self._add(f"c10d::{name}", inputs, [_OBJECT], _schema(f"c10d::{name}"), outer)
        return work

    def wait(self, work: Work) -> None:
        self._add("record_param_comms", self._record(work, "wait", self.rank))

    def save(self, folder: Path) -> None:
        marker = "[pytorch|profiler|execution_trace|{}]".format
        self._add(marker("thread"), [], id=2, parent=1)
        self._add(marker("process"), [], id=1, parent=1)
        trace = {
            "schema": "1.1.1-chakra.0.0.4",
            "pid": 1000 + self.rank,
            "nodes": self._nodes,
            "finish_ts": 1,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"rank{self.rank}.et.json").write_text(json.dumps(trace))

    def _record(self, work: Work, name: str, rank: int) -> list[Any]:
        members, release, is_wait = self._groups[work.group], self._release, name == "wait"
        sequence = (work.sequence, work.is_transfer) if release >= 4 else work.sequence
        named = ("", "") if is_wait and release == 3 else (work.group, "undefined")
        group = named if release >= 3 else 0 if is_wait else 94_000 + int(work.group)
        stride = members[1] - members[0] if len(members) > 1 else 0
        start, stride, size = (-1, -1, 1) if is_wait else (members[0], stride, len(members))
        tail = [[], [size], [start, stride, size]][min(release, 2)] + [True] * (release >= 5)
        return [sequence, group, rank, name, [], [], *tail]

    def _add(
        self, name: str, inputs: list[Any], outputs: Any = (), schema: str = "", id: int = 0, parent: int = 2
    ) -> int:
        id = id or next(self._ids)
        numbers = {"rf_id": id, "fw_parent": 0, "seq_id": -1, "scope": 0, "tid": 1, "fw_tid": 0}
        attrs = [{"name": key, "type": "int64", "value": value} for key, value in numbers.items()]
        attrs.append({"name": "op_schema", "type": "string", "value": schema})
        sides = {"inputs": self._side(inputs), "outputs": self._side(outputs)}
        self._nodes.append({"id": id, "name": name, "ctrl_deps": parent, **sides, "attrs": attrs})
        return id

    def _side(self, arguments: Any) -> dict[str, list[Any]]:
        encoded = [self._encode(argument) for argument in arguments]
        keys = ("values", "shapes", "types", "strides")
        return {key: [each[position] for each in encoded] for position, key in enumerate(keys)}

    def _encode(self, argument: Any) -> tuple[Any, Any, str, Any]:
        if isinstance(argument, Tensor):
            (spelling, itemsize), like = _DTYPES[argument.dtype], torch.empty(argument.shape, device="meta")
            value = [argument.id, argument.id + 10**6, 0, like.numel(), itemsize, f"cuda:{self.rank % 8}"]
            return value, list(argument.shape), f"Tensor({spelling})", list(like.stride())
        if isinstance(argument, list | tuple):
            values, shapes, types, strides = self._side(argument).values()
            kind = "GenericList" if isinstance(argument, list) else "Tuple"
            return values, shapes, f"{kind}[{','.join(types)}]", strides
        if argument is None or argument is _OBJECT:
            kind = "None" if argument is None else "Object"
            return f"<{kind}>", [], kind, []
        return argument, [], {bool: "Bool", int: "Int", float: "Double", str: "String"}[type(argument)], []


def _schema(name: str) -> str:
    space, _, short = name.partition("::")
    return str(getattr(getattr(torch.ops, space), short).default._schema)


def write_grid_job(folder: Path, ranks: int, layers: int = 4, row: int = 8) -> None:
    """Tensor parallel along each row, data parallel down each column, and a ring over everyone."""
    for rank in range(ranks):
        first = rank // row * row
        own_row, own_column = str(1 + rank // row), str(1 + ranks // row + rank % row)
        groups = {
            "0": range(ranks),
            own_row: range(first, first + row),
            own_column: range(rank % row, ranks, row),
        }
        trace = RankTrace(rank, groups)
        for _ in range(layers):
            trace.wait(trace.all_reduce(trace.full(1.0, 64, 64), own_row))
            trace.all_reduce(trace.full(1.0, 4096), own_column)
        ring = (
            trace.send(trace.tensor(256), (rank + 1) % ranks),
            trace.recv(trace.tensor(256), (rank - 1) % ranks),
        )
        for work in (*ring, trace.all_reduce(trace.full(1.0, 1))):
            trace.wait(work)
        trace.save(folder)
