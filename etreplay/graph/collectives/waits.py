"""Placing the wait of each asynchronous collective."""

from collections.abc import Sequence

from etreplay.core.collectives import POINT_TO_POINT
from etreplay.core.hazards import READ_AFTER_WRITE, Hazards
from etreplay.core.recorded import Group, byte_range
from etreplay.graph.model import Buffer, Op, Value
from etreplay.trace.model import Node

COLLECTIVE_ORDER = "collective order"


class SizedReceives:
    """Chakra nodes that have only sizes show no tensors, so their `data_deps` say when data must be there."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}  # By node id, for the receives that no call has waited for.
        self._free: list[int] = []
        self._behind: dict[int, set[int]] = {}  # The receives that each node is, or passes on.
        self.awaited: dict[int, set[int]] = {}  # The receives that each node must wait for.

    def visit(self, node: Node) -> int:
        """Note what `node` waits for. Returns a number that no other receive in flight has."""
        role = node.attr("chakra_type")
        behind = (self._behind.get(earlier, ()) for earlier in node.attr("data_deps") or ())
        awaited = self.awaited[node.id] = {each for ids in behind for each in ids if each in self._slots}
        if role == "compute":  # It may be left out of the replay, so the next call waits as well.
            self._behind[node.id] = awaited
            return 0
        self._free += [self._slots.pop(each) for each in sorted(awaited)]
        if role != "recv":
            return 0
        self._behind[node.id] = {node.id}
        self._slots[node.id] = self._free.pop() if self._free else len(self._slots) + 1
        return self._slots[node.id]


class Pending:
    """The collectives in flight.

    Each is waited for at its recorded wait, or else before the first op that touches its memory.
    """

    def __init__(self, hazards: Hazards[Op], receives: SizedReceives) -> None:
        self._hazards, self._receives = hazards, receives
        self.ops: list[Op] = []
        self._buffers: set[Buffer] = set()  # All that any has used, so that most ops need no search.
        self._latest: dict[tuple[Group, ...], Op] = {}

    def issue(self, op: Op) -> None:
        collective = op.collective
        assert collective is not None
        if collective.kind not in POINT_TO_POINT:
            if previous := self._latest.get(collective.groups):
                op.after.setdefault(previous, COLLECTIVE_ORDER)
            self._latest[collective.groups] = op
        if collective.is_async:
            self.ops.append(op)
            self._buffers.update(value.buffer for value in op.reads)

    def add_waits_before(self, op: Op) -> None:
        awaited = self._receives.awaited.get(op.id, ())
        if op.only_aliases or not (awaited or any(value.buffer in self._buffers for value in op.reads)):
            return
        self._finish(
            op, [pending for pending in self.ops if pending.id in awaited or _conflicts(pending, op)]
        )
        for pending in op.waits:
            op.after.setdefault(pending, READ_AFTER_WRITE)

    def recorded_wait(self, op: Op) -> bool:
        """False if what it waits for is not in flight: finished, or started before the selection."""
        if op.reads:
            waited = [pending for pending in self.ops if _overlap(pending.writes, op.reads)]
        else:
            waited = self._with_work(*op.args[0]) if op.args and type(op.args[0]) is tuple else []
        self._finish(op, waited)
        for pending in waited:
            op.after[pending] = READ_AFTER_WRITE
            # The data arrives only now, so later readers must follow the wait.
            op.after = self._hazards.add(op, (), [value.buffer for value in pending.writes]) | op.after
        return bool(waited)

    def _with_work(self, group: str | None, sequence: object) -> list[Op]:
        works = [(op, op.collective.work) for op in self.ops if op.collective and op.collective.work]
        matching = [(op, work) for op, work in works if work[1] == sequence and group in (None, work[0])]
        # Old waits name no group. A batch of sends and receives shares one work.
        return [op for op, work in matching if work == matching[0][1]]

    def _finish(self, op: Op, finished: list[Op]) -> None:
        if finished:
            op.waits = finished
            self.ops = [pending for pending in self.ops if pending not in finished]


def _conflicts(pending: Op, op: Op) -> bool:
    return _overlap(pending.writes, op.reads) or _overlap(pending.reads, op.writes)


def _overlap(these: Sequence[Value], those: Sequence[Value]) -> bool:
    """Whether they share any bytes. Gradients and buckets are often slices of one buffer."""
    pairs = ((this.ref, that.ref) for this in these for that in those if this.buffer is that.buffer)
    return any(
        one.start == other.start or one.start in other or other.start in one
        for one, other in (map(byte_range, pair) for pair in pairs)
    )
