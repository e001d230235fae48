"""The times that an export carries: the original's, or those of a saved replay."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from etreplay.core.errors import InputError
from etreplay.graph.model import Graph
from etreplay.measure.describe import collective_rows
from etreplay.results.file import load_result
from etreplay.results.model import OpRow, is_operator_benchmark
from etreplay.timeline.model import Rank
from etreplay.timeline.work_times import Pause, op_work
from etreplay.trace.model import Trace

_MAKE_ONE = "Save one with `etreplay TRACE --json FILE`, for the same trace and step."


class Times(NamedTuple):
    """None is unknown."""

    host_us: float | None = None
    device_us: float | None = None  # In kernels, or for a collective until it was done.
    start_us: float | None = None
    before: Sequence[Pause] = ()

    @property
    def cost_us(self) -> float | None:
        return self.host_us if self.device_us is None else self.device_us


class Timings:
    def __init__(self, result: Path | None) -> None:
        self.source = "replay" if result else "original"
        self._path, self._replay = result, load_result(result) if result else None
        if self._replay and is_operator_benchmark(self._replay):
            raise InputError(f"{result} has a row per distinct call, and not per op. {_MAKE_ONE}")
        if self._replay and all(row.replay_us is None for row in self._replay.ops):
            raise InputError(f"{result} has no times of single ops, as after --dry-run or pt2. {_MAKE_ONE}")

    def of(self, trace: Trace, graph: Graph, rows: dict[int, OpRow]) -> dict[int, Times]:
        """The times of a graph's ops, by node id."""
        if self._replay is None:
            times = {node: _original_times(row) for node, row in rows.items()}
            transfers = {row.node: row.original_us for row in collective_rows(graph, None)}
        else:
            times, rank = self._replayed(trace, graph), graph.rank
            transfers = {row.node: row.replay_us for row in self._replay.collectives if row.rank == rank}
        return {
            node: own._replace(device_us=transfers.get(node, own.device_us)) for node, own in times.items()
        }

    def _replayed(self, trace: Trace, graph: Graph) -> dict[int, Times]:
        assert self._replay is not None
        rank = graph.rank
        rows = {(row.node, row.name): row for row in self._replay.ops if row.rank == rank}
        is_other = self._replay.trace.world_size == 1 and self._replay.trace.digest != trace.digest
        if is_other or not any((op.id, op.name) in rows for op in graph.ops):
            raise InputError(f"{self._path} is no replay of these ops of {trace.path}. {_MAKE_ONE}")
        times = dict.fromkeys((op.id for op in graph.ops), Times())
        for op in graph.ops:
            if row := rows.get((op.id, op.name)):
                on_gpu = row.clock == "device"
                host_us = row.replay_host_us if on_gpu else row.replay_us
                times[op.id] = Times(host_us, row.replay_us if on_gpu else None, row.replay_start_us)
        return times


def without_waiting(times: dict[int, Times], graph: Graph, rank: Rank) -> dict[int, Times]:
    """The original's times as work, with the host's between the ops. Node 0 has that after the last."""
    timings = {op.id: op.timing for op in graph.ops if op.timing}
    if not timings:
        return times
    bounds = [*timings.values(), *(label.timing for label in graph.spans if label.timing)]
    start_us, end_us = (
        min(each.start_us for each in bounds),
        max(each.start_us + each.host_us for each in bounds),
    )
    transfers, found = {op.id for op in graph.ops if op.collective}, dict(times)
    for node, work in op_work(rank, timings, start_us, end_us).items():
        # Between the parts of a selection lies what was left out.
        before = work.before if graph.subgraph is None and not graph.left_out else ()
        found[node] = found.get(node, Times())._replace(host_us=work.host_us, before=before)
        if node in transfers and work.transfer_us is not None:
            found[node] = found[node]._replace(device_us=work.transfer_us)
    return found


def _original_times(row: OpRow) -> Times:
    device_us = row.original_us if row.original_clock == "device" else None
    return Times(row.original_host_us, device_us, row.original_start_us)
