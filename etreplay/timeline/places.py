"""Where in the program a thread was at each moment."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

from etreplay.operators import traits
from etreplay.timeline.model import NOWHERE, Place
from etreplay.trace.events import HostCall
from etreplay.trace.model import (
    BACKWARD_LABELS,
    COMPILED_LABELS,
    INDUCTOR_LABEL,
    LOADING_LABEL,
    OPTIMIZER_LABEL,
    STEP_LABEL,
)

_PHASES = {LOADING_LABEL: "data", OPTIMIZER_LABEL: "optimizer"} | dict.fromkeys(BACKWARD_LABELS, "backward")


class Places:
    """One thread's time, in stretches that end wherever a call begins or ends."""

    def __init__(self, calls: Sequence[HostCall]) -> None:
        self.edges_us: list[float] = []  # Where each stretch begins.
        self._innermost: list[tuple[HostCall, Place] | None] = []
        self.ops: list[tuple[HostCall, Place]] = []  # The outermost.
        stack: list[tuple[HostCall, Place]] = []
        for call in (*calls, None):
            while stack and (call is None or stack[-1][0].end_us <= call.start_us):
                # A label may end inside a later call, which then stays innermost until its own end.
                self._begin(max(stack.pop()[0].end_us, self.edges_us[-1]), stack)
            if call and not call.name.startswith(STEP_LABEL):
                outer = stack[-1][1] if stack else NOWHERE
                op, phase = outer.op or call.name * call.is_op, _phase_of(call.name) or outer.phase
                node = outer.node if outer.op else call.node or outer.node
                stack.append((call, Place((*outer.within, call.name), op, node, phase)))
                self._begin(call.start_us, stack)
                if call.is_op and not outer.op:
                    self.ops.append(stack[-1])
        self._op_starts_us = [call.start_us for call, _ in self.ops]

    def _begin(self, at_us: float, stack: list[tuple[HostCall, Place]]) -> None:
        self.edges_us.append(at_us)
        self._innermost.append(stack[-1] if stack else None)

    def stretches(self) -> Iterator[tuple[float, float, HostCall | None, Place]]:
        """Each with its start, its end and its innermost call."""
        for start_us, end_us, inner in zip(self.edges_us, self.edges_us[1:], self._innermost, strict=False):
            yield (start_us, end_us, *inner) if inner else (start_us, end_us, None, NOWHERE)

    def at(self, time_us: float, step_end_us: float) -> tuple[HostCall | None, Place]:
        """The innermost call, and the place. Between ops that is by the step's next op, or else its last."""
        begun = bisect_right(self.edges_us, time_us)
        call, place = (begun and self._innermost[begun - 1]) or (None, NOWHERE)
        if place.op or not self.ops:
            return call, place
        following = bisect_left(self._op_starts_us, time_us)
        is_last = following == len(self.ops) or (following and self._op_starts_us[following] > step_end_us)
        beside = self.ops[following - 1 if is_last else following][1]
        phase = beside.phase if place.phase == NOWHERE.phase and beside.phase != "data" else place.phase
        return call, Place(place.within, beside.op, beside.node, phase, "after" if is_last else "before")


@lru_cache(maxsize=8192)
def _phase_of(label: str) -> str | None:
    return next((phase for prefix, phase in _PHASES.items() if label.startswith(prefix)), None)


def may_block(innermost: HostCall | None) -> bool:
    """Whether a thread can be waiting there for another, which no profile shows."""
    return innermost is None or not innermost.is_op or innermost.name.startswith(traits.COMMUNICATION)


def is_fused_code(innermost: HostCall | None) -> bool:
    """Inductor's C++ kernels leave no call of their own."""
    return innermost is not None and innermost.name.startswith((INDUCTOR_LABEL, *COMPILED_LABELS[1:]))
