"""The step that runs under the observer, and what the sidecar keeps of it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import torch

from etreplay.core.collector import collector_paused
from etreplay.core.errors import InputError
from etreplay.core.variation import StepSize
from etreplay.recorder.folder import Draft
from etreplay.recorder.observe import annotate, captures
from etreplay.recorder.observe.allocations import LiveTensors, memory_by_device
from etreplay.recorder.observe.graph_launches import GraphLaunches
from etreplay.recorder.observe.libraries import libraries_of
from etreplay.recorder.observe.notes import CallNotes, describe_packed
from etreplay.recorder.observe.observers import profiling, step_label, tracing
from etreplay.recorder.observe.sites import SiteTracker, Switches, called
from etreplay.torch_private.frames import before_compiling
from etreplay.torch_private.recording import custom_ops_observable, has_backward_threads, mark
from etreplay.trace.kineto.raw import ObservedCalls, observed_calls, profiled_ops
from etreplay.trace.model import Recording
from etreplay.trace.recording.notes import Sidecar

_LOOK_SECONDS = 0.1


class StepFailed(Exception):
    """Thrown into a step's context when the program raised an error."""


class StepDropped(Exception):
    """Thrown into a step's context when nothing of the step is wanted."""


class _Observed(NamedTuple):
    tensors: LiveTensors
    calls: CallNotes
    launches: GraphLaunches
    with_kineto: bool


class Tracer:
    """Each good trace replaces the one before it, in the draft and in these attributes."""

    def __init__(self, draft: Draft, save_data: bool, most_bytes: float) -> None:
        self.sidecar: Sidecar | None = None  # Without the times, the machine and the groups.
        self.step: int | None = None  # The first of `count`.
        self.count = 1
        self.calls = 0  # In those steps, with the recorder's marks.
        self.sizes: dict[int, StepSize] = {}  # By number: the profiled steps, and some traced ones.
        self.switches: dict[str, Any] = {}  # Those under which most of its calls ran.
        self.is_early, self.has_ops = True, False
        self.copied: list[str] = []  # The user's Triton functions whose source it holds.
        self._draft, self._save_data, self._most_bytes = draft, save_data, most_bytes
        self._input_types: dict[str, set[str]] | None = None
        self._ranges = True

    def learn_from(self, kineto: Path) -> None:
        """A profile of earlier steps tells which ops to expect."""
        self._input_types, self.sizes = profiled_ops(kineto)

    @contextmanager
    def tracing(self, number: int, is_early: bool, count: int = 1) -> Iterator[None]:
        """The caller labels the steps if there are several."""
        # An early trace comes before the timed steps. Profiling the GPU would slow those down, and once
        # Kineto has started without the GPU, no later profile of the process shows kernels.
        with_kineto = not (is_early and torch.cuda.device_count())
        draft, observing, complete = self._draft, ExitStack(), True
        draft.announce(f"tracing step {number}")
        guard = _Guard(observing, partial(draft.check_room, self._most_bytes))
        sites = SiteTracker(guard.look)
        tensors = LiveTensors()
        calls = CallNotes(tensors, self._input_types, draft.data if self._save_data else None)
        launches = GraphLaunches(calls.range_of)
        draft.traced_kineto.unlink(missing_ok=True)
        if has_backward_threads():
            sites.follow_backward_threads()
        with observing:
            observing.callback(sites.stop)
            observing.enter_context(calls.open())
            beside = self._under_kineto(tensors, calls) if with_kineto else custom_ops_observable()
            observing.enter_context(tracing(draft.raw_trace, self._ranges, calls.padding, beside))
            observing.enter_context(launches.watching())
            observing.enter_context(tensors.watching())
            observing.enter_context(calls.launches())
            if count == 1:
                observing.enter_context(step_label(number))
            observing.enter_context(sites.following())
            try:
                # Compiling under the observer would take far longer, and fill the trace with its own ops.
                with before_compiling(guard.drop) if is_early else nullcontext():
                    yield
            except StepFailed:
                if is_early:
                    raise
                complete = False
            if guard.problem:
                raise guard.problem
            if guard.has_dropped:
                return
            mark(annotate.END_MARK)
        with collector_paused():
            self._keep(number, count, is_early, complete, _Observed(tensors, calls, launches, with_kineto))

    def _keep(self, number: int, count: int, is_early: bool, complete: bool, observed: _Observed) -> None:
        draft, (tensors, calls, launches, with_kineto) = self._draft, observed
        opened = launches.open_in(draft.raw_trace)
        profiled = (
            observed_calls(draft.traced_kineto) if draft.traced_kineto.exists() else ObservedCalls({}, {})
        )
        notes, with_sizes = calls.by_number | launches.notes, count > 1 or len(self.sizes) == 1
        trace = annotate.finish(draft, notes, profiled.numbers, with_sizes)
        trace.nodes.update(opened.entries)
        trace.site_numbers.update(opened.site_numbers)
        if self._ranges and complete and not trace.reached_end:
            self._ranges = False  # The observer failed on some tensor, so the next step gets no ranges.
            return
        self.is_early, self.has_ops = is_early, bool(trace.operators or trace.sources)
        self.count, self.calls = count, len(trace.memory_marks.node_ids)
        if count > 1 or not trace.had_orphans:  # Else the observer lost ops, and it only seems to differ.
            self.sizes = self.sizes | trace.sizes
        if not complete and not trace.operators:
            self.sidecar = None
            return
        found, states = called.sites(set(trace.site_numbers.values())), called.switches()
        self.switches = _note_switches(
            {node: states[site] for node, site in trace.site_numbers.items()}, trace.nodes
        )
        marks = trace.memory_marks
        recording = Recording(may_have_raised=trace.had_orphans, libraries=libraries_of(trace.operators))
        recording.magnitudes = tensors.magnitudes(marks.storage_ids)
        if complete and with_kineto:
            recording.memory = memory_by_device(
                draft.traced_kineto, profiled.starts_us, marks, tensors, opened.memory
            )
        process = draft.rank, draft.world_size, os.getpid()
        packed = list(map(describe_packed, calls.packed))
        by_node = {node: found[site] for node, site in trace.site_numbers.items()}
        self.sidecar = Sidecar("record", *process, [], recording, trace.nodes, packed, by_node, complete)
        self.sidecar.scrubbed, self.sidecar.ranges, self.step = not self._save_data, self._ranges, number
        self.sidecar.short, self.sidecar.graphs = is_early, bool(opened.entries)
        self.copied = sorted({name for own in trace.sources.values() for name in own.functions})
        draft.keep_trace(trace.sources)

    @contextmanager
    def _under_kineto(self, tensors: LiveTensors, calls: CallNotes) -> Iterator[None]:
        """It adds exact floats and allocations."""
        with profiling(self._draft.traced_kineto, with_memory=True):
            yield
        if any("triton_config" in note.attrs for note in calls.by_number.values()):
            tensors.show_addresses(self._draft.traced_kineto)


def _note_switches(by_node: dict[int, Switches], notes: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Returns the most common ones. Each other node's notes get those that differ."""
    usual = dict(mode(by_node.values() or [()]))
    for node, state in by_node.items():
        if own := {name: value for name, value in state if usual[name] != value}:
            notes.setdefault(node, {})["switches"] = own
    return usual


class _Guard:
    """Ends the observing in the middle of a step, which only the step's own thread can do."""

    def __init__(self, observing: ExitStack, check_room: Callable[[], None]) -> None:
        self.has_dropped = False
        self.problem: InputError | None = None
        self._observing, self._check_room = observing, check_room
        self._thread, self._next_look = threading.get_ident(), 0.0

    def drop(self) -> None:
        if threading.get_ident() == self._thread and not self.has_dropped:
            self.has_dropped = True
            self._observing.__exit__(StepDropped, StepDropped(), None)

    def look(self) -> None:
        if (
            time.monotonic() < self._next_look
            or threading.get_ident() != self._thread
            or captures.any_is_open()
        ):
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        try:
            with suppress(OSError):  # The end of the step meets it again, outside the program's code.
                self._check_room()
        except InputError as problem:
            self.problem = problem
            self.drop()
