"""The phases of a recording: warm up, time, profile, rest, trace, save. Each `yield` is one program step."""

import itertools
import os
import platform
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
import torch.distributed as dist

from etreplay import switches
from etreplay.dtypes import dtype_name, is_integral
from etreplay.host import cpu_name, page_faults
from etreplay.recorder import annotate, kineto_events
from etreplay.recorder.allocations import memory_notes
from etreplay.recorder.folder import Draft
from etreplay.recorder.notes import CallNotes
from etreplay.recorder.observers import profiling, tracing
from etreplay.recorder.plan import Plan
from etreplay.torch_private.profiler import is_profiling
from etreplay.torch_private.recording import gpus_in_use, mark, process_groups
from etreplay.version import VERSION


def run_phases(folder: Path, plan: Plan, first_step: int) -> Generator[None, bool, bool]:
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
    timings = {"step_ms": step_ms, "page_faults": median_low(faults)}

    numbers = itertools.count(first_step + plan.warmup + plan.iters)
    with Draft(folder, *rank_and_world_size()) as draft:
        with profiling(draft.kineto):
            for _ in range(plan.profiled):
                with _step_label(next(numbers)):
                    step_ok = yield
                if not step_ok:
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
        notes = CallNotes(input_types, draft.data if plan.save_data else None)
        tensors = notes.tensors
        with (
            notes.open(),
            tracing(draft, ranges, notes.padding),
            tensors.watching(),
            _step_label(next(numbers)),
        ):
            step_ok = yield
            mark(annotate.END_MARK)
        trace = annotate.finish(draft, notes.by_number)
        if trace.reached_end or not ranges or not step_ok:
            break
        ranges = False  # Some other tensor has no range, so trace the next step without any.
    if step_ok or trace.has_ops:
        sidecar = {
            "format": 1,
            "rank": draft.rank,
            "world_size": draft.world_size,
            "pid": os.getpid(),
            "complete": step_ok,
            "ranges": ranges,
            "orphans": trace.had_orphans,
            **(timings if step_ok else {"step_ms": []}),
            "environment": _describe_environment(),
            "groups": _describe_groups(),
            "nodes": trace.nodes,
        }
        if step_ok:
            marks = trace.memory_marks
            sidecar["memory"] = memory_notes(draft.traced_kineto, marks, tensors.watched, tensors.start_bytes)
        draft.finish(sidecar)
    return step_ok


def _ranges_are_safe(kineto: Path, input_types: dict[str, set[str]]) -> bool:
    """Whether the observer can take every tensor's range. After a failure it stops recording the thread."""
    dtypes = {dtype_name(spelling) for types in input_types.values() for spelling in types}
    in_subclasses = map(dtype_name, kineto_events.subclass_input_types(kineto))
    return dtypes.isdisjoint({"uint16", "uint32", "uint64"}) and not any(map(is_integral, in_subclasses))


@contextmanager
def _step_label(number: int) -> Iterator[None]:
    _synchronize()
    with torch.profiler.record_function(f"ProfilerStep#{number}"):
        yield
        _synchronize()


def _synchronize() -> None:
    for index in gpus_in_use():
        torch.cuda.synchronize(index)


def rank_and_world_size() -> tuple[int, int]:
    if _is_distributed():
        return dist.get_rank(), dist.get_world_size()
    # Workers that a launcher started but that never talk must not all write rank 0's files.
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size):
        return int(rank), int(world_size)
    return 0, 1


def _describe_environment() -> dict[str, Any]:
    gpus = gpus_in_use()
    facts = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "etreplay": VERSION,
        "device": torch.cuda.get_device_name(gpus[0]) if gpus else cpu_name(),
        "threads": torch.get_num_threads(),
        **switches.current(),
    }
    if torch.cuda.is_initialized():
        facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return facts


def _describe_groups() -> list[dict[str, Any]]:
    return [
        {
            "name": group.group_name,
            "description": group.group_desc,
            "ranks": dist.get_process_group_ranks(group),
            "backend": _backend(group),
        }
        for group in (process_groups() if _is_distributed() else ())
    ]


def _backend(group: Any) -> str:
    name = str(dist.get_backend(group))
    return dist.get_backend_config(group) if name == "undefined" else name


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
