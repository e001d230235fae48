"""Buffers that are allocated in the step, but filled by something that the replay does not run."""

from collections.abc import Callable

from etreplay.graph.model import COLLECTIVE, COMPUTE, Buffer, Graph, Op, Value
from etreplay.operators import traits
from etreplay.recorded import leaves
from etreplay.results.notice import Notice

_LEAVE_BLANK = traits.ALLOCATES | traits.aten("resize_ resize_as_")
_SMALL = 1024  # Elements. torch's own C++ fills such tensors from lists without an op.
_TAKE_IN_DATA = traits.aten("lift_fresh to _to_copy copy_ pin_memory _pin_memory is_pinned record_stream")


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
            blank |= {v.buffer for v in leaves(op.results, Value) if v.numel and op.allocates(v)}
    return found


def filled_unseen(graph: Graph) -> list[Notice]:
    """Arithmetic on a buffer that no op has written shows that something outside the trace wrote it."""
    if graph.left_out or any(notice.code == "hidden_work" for notice in graph.warnings):
        return []
    blank: set[Buffer] = set()
    readers = []
    for op in graph.ops:
        touched = [value for value in op.reads if value.buffer in blank] if blank else ()
        if touched and _uses_contents(op):
            if _computes(op) and not any(value in op.writes for value in touched):
                readers.append(op)
            blank -= {value.buffer for value in touched}
        if op.operator.name in traits.ALLOCATES:
            blank |= {v.buffer for v in leaves(op.results, Value) if v.numel > _SMALL and op.allocates(v)}
    if not readers:
        return []
    message = (
        f"{len(readers):,} op(s) read a tensor that no op wrote, first node {readers[0].id} "
        f"({readers[0].name}). Code outside the trace filled it, such as an extension's kernel, and the "
        "replay lacks that work. Register such code with torch.library, and use `etreplay record`."
    )
    return [Notice("hidden_work", message)]


def _computes(op: Op) -> bool:
    """Data from Python arrives through a copy, and a custom op may write without saying so."""
    return op.kind == COMPUTE and op.name.startswith("aten::") and op.name not in _TAKE_IN_DATA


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
