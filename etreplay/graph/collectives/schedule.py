"""One rank's communication, reduced to what the other ranks must agree with."""

from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from etreplay.core.collectives import POINT_TO_POINT, REDUCING
from etreplay.core.recorded import Group
from etreplay.graph.model import WAIT, Buffer, Graph, Op, Value


class Issue(NamedTuple):
    node: int
    kind: str
    form: str
    groups: tuple[int, ...]  # Positions in its schedule's groups.
    dtype: str | None
    size: tuple[int, ...]  # The element counts that are the same on every member.
    peer: int | None
    tag: int
    reduce_op: str | None
    sends: tuple[int, ...] = ()  # For an uneven all-to-all: elements for each member,
    receives: tuple[int, ...] = ()  # and from each.
    depth: int = 1  # How many times in a row its memory has been reduced, this time included.
    likely: tuple[int, ...] = ()  # Those of `groups` that a profile points to, if it rules any out.

    def describe(self) -> str:
        size = "+".join(map(str, self.size[:6])) + ("+..." if len(self.size) > 6 else "")
        of = f" of {size} {self.dtype}" if self.size else f" of {self.dtype}" if self.dtype else ""
        root = f", root {self.peer}" if self.peer is not None and self.kind not in ("send", "recv") else ""
        return f"{self.form}{of}{f', {self.reduce_op}' if self.reduce_op else ''}{root}"


class Schedule(NamedTuple):
    groups: list[Group]
    events: list[Issue | int]  # An int waits for the Issue with that node id.


def schedule_of(graph: Graph) -> Schedule:
    positions: dict[Group, int] = {}
    events: list[Issue | int] = []
    depths: dict[Buffer, Counter[int]] = defaultdict(Counter)  # By offset.
    hints = likely_members(graph)
    for op in graph.ops:
        events += [waited.id for waited in op.waits]
        if collective := op.collective:
            groups = tuple(positions.setdefault(group, len(positions)) for group in collective.groups)
            issue = _issue(op, groups, _deepen(depths, op) if collective.kind in REDUCING else 1)
            hint = hints.get(op.id, ()) if len(groups) > 1 else ()
            likely = tuple(
                at for at, group in zip(groups, collective.groups, strict=True) if group.ranks in hint
            )
            events.append(issue._replace(likely=likely) if 0 < len(likely) < len(groups) else issue)
            if not collective.is_async:
                events.append(op.id)
        elif depths and op.kind != WAIT:
            for value in op.writes:
                depths.pop(value.buffer, None)
    return Schedule(list(positions), events + [op.id for op in graph.final_waits])


def sides(op: Op) -> tuple[list[Value], list[Value]]:
    """A collective's input and output tensors."""
    return op.args[0], op.args[1] or op.results


def _deepen(depths: dict[Buffer, Counter[int]], op: Op) -> int:
    in_place = [value for value in op.writes if value in op.args[0]]
    for value in in_place:
        depths[value.buffer][value.ref.offset] += 1
    return max((depths[value.buffer][value.ref.offset] for value in in_place), default=1)


def _issue(op: Op, groups: tuple[int, ...], depth: int) -> Issue:
    collective = op.collective
    assert collective is not None
    inputs, outputs = sides(op)
    agreed = outputs if collective.kind in ("recv", "scatter", "all_gather") else inputs
    dtype = agreed[0].dtype if agreed else None
    size = tuple(value.numel for value in agreed)
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    if collective.form == "all_to_all":
        size, sends, receives = (), size, tuple(value.numel for value in outputs)
    elif inputs and outputs and (members := len(collective.input_splits or collective.output_splits)):
        size = ()
        sends = _elements(inputs[0], collective.input_splits, members)
        receives = _elements(outputs[0], collective.output_splits, members)
    kind, form, peer, tag = collective.kind, collective.form, collective.peer, collective.tag
    return Issue(
        op.id, kind, form, groups, dtype, size, peer, tag, collective.reduce_op, sends, receives, depth
    )


def _elements(value: Value, splits: tuple[int, ...], members: int) -> tuple[int, ...]:
    row = prod(value.shape[1:])
    return tuple(rows * row for rows in splits) if splits else (value.numel // members,) * members


def likely_members(graph: Graph) -> dict[int, set[tuple[int, ...]]]:
    """By node id: the ranks of each group that its gloo worker thread, as Kineto shows it, may belong to.

    Every group starts workers of its own when it is made, and the system numbers threads in rising order. So
    the workers that a profile shows, sorted, belong to the groups in the order of the rank's table.
    """
    table = [group.ranks for group in graph.groups if "gloo" in group.backend]
    workers = {op.id: thread for op in graph.ops if op.collective and (thread := _worker(op)) is not None}
    threads = sorted(set(workers.values()))
    # A group's workers start one after the other, though the other ranks' may come between them.
    apart = (later - earlier > graph.world_size for earlier, later in pairwise(threads))
    earliest = dict(zip(threads, accumulate(apart, initial=0), strict=False))
    unseen = len(table) - 1 - max(earliest.values(), default=0)
    if unseen < 0:
        return {}
    return {node: set(table[earliest[thread] :][: unseen + 1]) for node, thread in workers.items()}


def _worker(op: Op) -> int | None:
    assert op.collective is not None
    if op.collective.kind in POINT_TO_POINT or not op.node.timing:
        return None
    return next((kernel.thread for kernel in op.node.timing.kernels), None)
