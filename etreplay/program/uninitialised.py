"""Buffers that are allocated in the step, but filled by something that the replay does not run."""

from collections.abc import Callable

from etreplay.graph.model import COLLECTIVE, Buffer, Graph, Op, Value, leaves
from etreplay.operators import traits

_LEAVE_BLANK = traits.ALLOCATES | traits.aten("resize_ resize_as_")


def read_before_written(graph: Graph, runs: Callable[[Op], bool]) -> set[Buffer]:
    """As with `torch.tensor(data)`, or a skipped kernel's output. Each needs an input in its place."""
    blank: set[Buffer] = set()
    found: set[Buffer] = set()
    for op in graph.ops:
        touched = [value for value in op.reads if value.buffer in blank] if blank else ()
        if touched and _uses_contents(op):
            for value in touched:
                if not (runs(op) and _initialises(op, value)):
                    found.add(value.buffer)
            blank -= {value.buffer for value in touched}
        if op.operator.name in _LEAVE_BLANK:
            blank |= {v.buffer for v in leaves(op.results, Value) if v.numel and v.buffer.producer is op}
    return found


def _uses_contents(op: Op) -> bool:
    if op.name == "aten::lift_fresh":
        return True
    return not (op.only_aliases or op.operator.reshapes_in_place or op.name in traits.IGNORES_FIRST_CONTENTS)


def _initialises(op: Op, value: Value) -> bool:
    if value not in op.writes:
        return False
    if op.kind == COLLECTIVE:
        return value not in op.args[0]
    # Nothing says whether a custom op reads what it writes, but no program hands it garbage to read.
    return op.operator.has_out or op.name in traits.OVERWRITES or not op.name.startswith("aten::")
