"""Finding the op that a thread is in the middle of, from another thread."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType

from etreplay.graph.model import Op
from etreplay.program.model import Instruction
from etreplay.runtime.runner import Runner


def running_op(thread: int, runner: Runner | None) -> Op | None:
    """Its stack tells, so a step pays nothing to keep count."""
    frame: FrameType | None = sys._current_frames().get(thread)
    traceback = None
    while frame is not None:
        # The passes that go one instruction at a time.
        if "instruction" in frame.f_code.co_varnames:
            instruction = frame.f_locals.get("instruction")
            if isinstance(instruction, Instruction):
                return instruction.op
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
        frame = frame.f_back
    culprit = runner.culprit(Exception().with_traceback(traceback)) if runner else None
    return culprit.op if culprit else None
