"""The windows of a recording, in order. Each `yield` is one step of the recorded program."""

import itertools
import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from typing import Any

import torch

from etreplay.host import page_faults
from etreplay.recorder import annotate, environment, kineto_events
from etreplay.recorder.folder import Draft
from etreplay.recorder.notes import Notebook
from etreplay.recorder.observers import profiling, tracing
from etreplay.recorder.plan import Plan
from etreplay.torch_private.profiler import is_profiling
from etreplay.torch_private.recording import gpus_in_use, mark


def run_windows(folder: Path, plan: Plan, first_step: int) -> Generator[None, bool, bool]:
    """Send True after each step, or False if it failed. Returns whether a whole recording was written."""
    for _ in range(plan.warmup):
        if not (yield):
            return False
    step_ms, faults = [], []
    for _ in range(plan.iters):
        _synchronize()
        faults_before, start = page_faults(), time.perf_counter()
        if not (yield) or is_profiling():
            return False
        _synchronize()
        step_ms.append(round((time.perf_counter() - start) * 1e3, 4))
        faults.append(page_faults() - faults_before)
    timings = {"step_ms": step_ms, "page_faults": median_low(faults) if faults else None}

    numbers = itertools.count(first_step + plan.warmup + plan.iters)
    with Draft(folder, *environment.rank_and_world_size()) as draft:
        with profiling(draft.kineto):
            for _ in range(plan.profiled):
                with _step_label(next(numbers)):
                    whole = yield
                if not whole:
                    raise _Interrupted
        input_types = kineto_events.input_types(draft.kineto)
        # Kineto writes to freed memory if a label that one profile saw open closes under the next profile.
        next(numbers)
        if not (yield):
            return False
        return (yield from _trace(draft, plan, timings, input_types, numbers))


class _Interrupted(RuntimeError):
    """Leaves a profile without exporting it."""


def _trace(
    draft: Draft,
    plan: Plan,
    timings: dict[str, Any],
    input_types: dict[str, set[str]],
    numbers: Iterator[int],
) -> Generator[None, bool, bool]:
    ranges = _ranges_are_safe(draft.kineto, input_types)
    while True:
        notebook = Notebook(input_types, draft.data if plan.save_data else None)
        with notebook.open(), tracing(draft, ranges, notebook.spare), _step_label(next(numbers)):
            whole = yield
            mark(annotate.END_MARK)
        trace = annotate.finish(draft, notebook.notes)
        if trace.reached_end or not ranges or not whole:
            break
        ranges = False  # Some other tensor has no range, so trace the next step without any.
    if whole or trace.has_ops:
        sidecar = {
            "format": 1,
            "rank": draft.rank,
            "world_size": draft.world_size,
            "pid": os.getpid(),
            "complete": whole,
            "ranges": ranges,
            "orphans": trace.had_orphans,
            **(timings if whole else {"step_ms": []}),
            "environment": environment.describe(),
            "groups": environment.groups(),
            "nodes": trace.nodes,
        }
        draft.finish(sidecar)
    return whole


def _ranges_are_safe(kineto: Path, input_types: dict[str, set[str]]) -> bool:
    """Where the observer fails to take a tensor's range, it records nothing more on that thread."""
    unsigned = any(types & kineto_events.WIDE_UNSIGNED_TYPES for types in input_types.values())
    return not unsigned and not kineto_events.subclass_input_types(kineto) & kineto_events.INTEGER_TYPES


@contextmanager
def _step_label(number: int) -> Iterator[None]:
    _synchronize()
    with torch.profiler.record_function(f"ProfilerStep#{number}"):
        yield
        _synchronize()


def _synchronize() -> None:
    for index in gpus_in_use():
        torch.cuda.synchronize(index)
