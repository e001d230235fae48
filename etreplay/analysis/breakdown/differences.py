"""Op times summed by phase, module, operator and so on: the costliest, and replay against original."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from etreplay.core.errors import InputError
from etreplay.core.recorded import CALL_LABEL
from etreplay.results.model import OpRow, Result, copies

_Label = tuple[str, str]  # A name, and the shapes if they tell groups apart.
_Times = tuple[float | None, float | None]

_GROUPINGS: dict[str, Callable[[OpRow], Iterable[_Label]]] = {
    "phase": lambda op: [(op.phase, "")],
    "annotation": lambda op: [(" / ".join(op.scope[: depth + 1]), "") for depth in range(len(op.scope))],
    "call": lambda op: [(label, "") for label in op.scope if CALL_LABEL.fullmatch(label)],
    "module": lambda op: [(op.module, "")] if op.module else [],
    "source": lambda op: [(op.source, "")] if op.source else [],
    "operator": lambda op: [(op.name, "")],
    "shape": lambda op: [(op.name, op.shapes)],
    "op": lambda op: [(op.name, op.shapes)],
}


@dataclass(frozen=True)
class OpGroup:
    """The summed times of a group of ops. With several ranks or steps, they are their mean."""

    name: str
    shapes: str
    clock: str  # host, device, or "host against device" when the replay's hardware is of another kind.
    calls: int  # On all ranks together, so a time divided by this is not the time of one call.
    replay_us: float | None
    original_us: float | None
    rank: int | None = None  # With `node`, set for a single op.
    node: int | None = None

    @property
    def delta_us(self) -> float:
        return (self.replay_us or 0.0) - (self.original_us or 0.0)


def differences(result: Result, by: str = "shape", *, host: bool = False) -> list[OpGroup]:
    """Replay against original, the largest difference in either direction first.

    Only ops timed on both sides count; a skipped op took no time. Kernel time and host time are never added
    up. With `host`, GPU ops are compared by the time spent launching them instead of by their kernels.
    """
    if all(op.replay_us is None for op in result.ops):
        return []
    timed = ((op, _times(op, host)) for op in result.ops)
    paired = [(op, times) for op, times in timed if None not in times]
    return sorted(_grouped(result, paired, by, host), key=lambda group: -abs(group.delta_us))


def costliest(result: Result, by: str = "operator") -> list[OpGroup]:
    """Groups by their time in the replay, or in the original if the replay timed no op."""
    timed: list[tuple[OpRow, _Times]]
    timed = [(op, (op.replay_us, op.original_us)) for op in result.ops if op.replay_us is not None]
    timed = timed or [(op, (None, op.original_us)) for op in result.ops if op.original_us is not None]
    groups = _grouped(result, timed, by, host=False)
    return sorted(groups, key=lambda group: -(group.replay_us or group.original_us or 0.0))


def _times(op: OpRow, host: bool) -> _Times:
    replay_us, original_us = op.replay_us, op.original_us
    if host:
        replay_us = replay_us if op.clock == "host" else op.replay_host_us
        original_us = original_us if op.original_clock == "host" else op.original_host_us
    return 0.0 if op.status == "skipped" else replay_us, original_us


def _clock(op: OpRow, replayed_on_cpu: bool) -> str:
    if op.replay_us is None and not replayed_on_cpu:
        return op.original_clock
    if op.original_us is None or op.clock == op.original_clock:
        return op.clock
    return f"{op.clock} against {op.original_clock}"


def _grouped(result: Result, timed: Iterable[tuple[OpRow, _Times]], by: str, host: bool) -> list[OpGroup]:
    if by not in _GROUPINGS:
        raise InputError(f"cannot group ops by {by!r}. Choose from {', '.join(_GROUPINGS)}.")
    members: dict[tuple[str, str, str, int | None, int | None], list[_Times]] = defaultdict(list)
    on_cpu = result.settings.get("device") == "cpu"
    for op, times in timed:
        rank, node = (op.rank, op.node) if by == "op" else (None, None)
        clock = "host" if host else _clock(op, replayed_on_cpu=on_cpu and times[0] is not None)
        for name, shapes in _GROUPINGS[by](op):
            members[name, shapes, clock, rank, node].append(times)
    ranks = 1 if by == "op" else copies(result)
    return [
        OpGroup(name, shapes, clock, len(rows), _total(rows, 0, ranks), _total(rows, 1, ranks), rank, node)
        for (name, shapes, clock, rank, node), rows in members.items()
    ]


def _total(rows: list[_Times], side: int, ranks: int) -> float | None:
    """The sum per rank, or None unless every op has a time: a partial sum would look like the whole."""
    known = [time_us for row in rows if (time_us := row[side]) is not None]
    return sum(known) / ranks if len(known) == len(rows) else None
