"""A Kineto profile as threads of host calls, each with the work that it launched."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from math import inf, isfinite, nextafter
from operator import attrgetter
from pathlib import Path
from typing import Any

from etreplay.core.intervals import Interval
from etreplay.core.recorded import JITTER_US, LATENCY_US, NO_SITE, CallSite, Kernel, KernelKey
from etreplay.operators import traits
from etreplay.trace.events import ProfiledStep
from etreplay.trace.kineto.arguments import CONCRETE_INPUTS, DIMS, column, packed, shown_shapes
from etreplay.trace.kineto.impossible_times import (
    end_time,
    impossible_kernels,
    misnested_calls,
    note_left_out,
    time_check,
)
from etreplay.trace.kineto.python_frames import FrameSites
from etreplay.trace.kineto.read import (
    GPU_CATEGORIES,
    HOST_CATEGORIES,
    LAUNCH_CATEGORY,
    MEMORY_CATEGORY,
    NAMES,
    Event,
    KinetoFile,
    accelerator_of,
    integer,
    launch_config,
)
from etreplay.trace.model import PARAM_COMMS
from etreplay.trace.parsing.source import Source

NO_HOST_ACTIVITY = (
    "it shows no operator calls, as when only the GPU was profiled. Add ProfilerActivity.CPU to the "
    "`activities` of torch.profiler.profile"
)
_Ids = tuple[int | None, int | None]  # A kernel's correlation id and external id.
ROUNDING_US = 0.002  # Recent profiles hold whole nanoseconds.
# For each kind of gloo span, parts of the names of the c10d:: calls that cause it. \0 marks a name's end.
_GLOO_CALLS = {
    "all_reduce": ("allreduce", "reduce_scatter"),
    "sparse_all_reduce": ("allreduce",),
    "all_gather": ("allgather",),
    "all_to_all": ("alltoall",),
    "reduce": ("::reduce_\0",),
    "gather": ("::gather_",),
    "scatter": ("::scatter_",),
    "recvAnySource": ("recv_any",),
}
_COLLECTIVES = (traits.C10D, "gloo:", PARAM_COMMS)
# CUPTI also calls a full launch queue and the loading of a module overhead, but those are the program's own.
_STALLS = ("Activity Buffer Request", "Buffer Flush", "Instrumentation")


@dataclass(slots=True, eq=False)
class Call:
    name: str
    start_us: float
    duration_us: float
    external_id: int  # Kineto's counter, which orders calls that start within one tick.
    record_id: int | None  # 0 while no observer ran; None in files older than the field.
    is_label: bool
    thread: int | None = None
    arguments: bytes = b""  # From `packed`.
    sequence: int | None = None
    triton_config: dict[str, int] | None = None
    args: dict[str, Any] | None = None  # All of its event's, if it describes a collective.
    outer: "Call | None" = None
    kernels: list[Kernel] | None = None  # Those of the calls inside it too.
    lost_kernels: bool = False  # It launched a kernel of which the profiler kept no record.
    gloo_spans: list[Kernel] | None = None  # What gloo's worker threads did for it.
    site: CallSite = NO_SITE

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us

    @property
    def shapes(self) -> str:
        return shown_shapes(self.arguments)

    @property
    def dims(self) -> list[Any] | None:
        """The shape of each input, if shapes were recorded."""
        return column(self.arguments, DIMS)

    @property
    def concrete_inputs(self) -> list[Any] | None:
        """Its scalar inputs as text."""
        return column(self.arguments, CONCRETE_INPUTS)


@dataclass(slots=True)
class ProfiledLaunch:
    at_us: float
    kernels: list[Kernel]
    calls: list[Call]  # Those open at the time, the innermost first.
    is_graph: bool
    is_placed: bool  # False if the profile shows only the kernels, whose launch may lie before its start.
    external_id: int  # That of the call that made it, or 0.
    launcher: Event | None


@dataclass
class KinetoProfile:
    threads: list[list[Call]] = field(default_factory=list)  # Each in start order.
    launches: list[ProfiledLaunch] = field(default_factory=list)
    runtime_calls: list[Event] = field(default_factory=list)  # Into CUDA or its like, in start order.
    lost_launches: list[Event] = field(default_factory=list)  # Those of them whose kernels are missing.
    stalls: list[Interval] = field(default_factory=list)  # The profiler's own work.
    python_calls: list[float] = field(default_factory=list)  # When each began, in order. Needs `with_stack`.
    memory_events: list[Event] = field(default_factory=list)  # Kept only if asked for.
    pids: set[int | str] = field(default_factory=set)
    is_merged: bool = False  # It has the ops of several processes.
    device: str | None = None
    accelerator: str | None = None  # torch's name for the type of device, if any was used.
    epoch_us: float = 0.0  # What to add to a time to count it from 1970.

    def profiled_step(self, nodes: Mapping[Call, int], untraced: Iterable[Call] = ()) -> ProfiledStep:
        """The step of these calls, which are given with their node ids."""
        return ProfiledStep(
            list(nodes.values()),
            [call.name for call in nodes],
            array("d", [call.start_us for call in nodes]),
            array("d", [call.start_us + call.duration_us for call in nodes]),
            [(call.start_us, call.end_us) for call in untraced],
            self.python_calls,
        )

    def unplace_launches(self, left_out: set[int]) -> None:
        """Mark the launches of calls that were left out, so they do not count as work outside any op."""
        for launch in self.launches:
            if launch.external_id in left_out and not launch.is_graph:
                launch.is_placed = False


def read_profile(path: Path) -> KinetoProfile:
    """Read a profile that this process has just written."""
    return read_threads(KinetoFile(Source(path, path.stat().st_size)), None)


def read_threads(file: KinetoFile, pid: int | None, with_memory: bool = False) -> KinetoProfile:
    """Read a profile. If it merges several processes, only the calls of `pid` are kept."""
    events = _ByKind(file, pid, with_memory)
    events.leave_out_impossible()
    threads, launchers, kernels = events.threads, events.launchers, events.kernels()
    sites = FrameSites(file.frames)
    for thread, calls in threads.items():
        _nest(calls)
        for call in calls if sites else ():
            call.site = sites.at(thread, call.start_us)
    profile = KinetoProfile(list(threads.values()), pids={process for process, _ in threads})
    profile.is_merged = len({key[0] for key, own in threads.items() if not all(c.is_label for c in own)}) > 1
    profile.runtime_calls = sorted(launchers.values(), key=attrgetter("start_us"))
    profile.python_calls = sorted(filter(isfinite, file.python_calls))
    profile.memory_events = events.memory_events
    _add_waits(kernels, launchers)
    profile.launches = _attribute_kernels(kernels, events)
    profile.unplace_launches(events.calls_left_out)
    profile.lost_launches, profile.stalls = _mark_lost_kernels(kernels, events), sorted(events.stalls)
    _attach_gloo_spans(profile.threads)
    properties = file.header("deviceProperties") or file.header("computeProperties")
    shown = accelerator_of(file.categories, events.names, events.allocated_on)
    profile.accelerator = shown or ("cuda" if kernels else None)
    profile.device = (_device_name(properties, events.device) if kernels else None) or NAMES.get(shown or "")
    profile.epoch_us = (integer(file.header("baseTimeNanoseconds")) or 0) / 1000
    return profile


class _ByKind:
    """A profile's events, sorted by kind. Threads and streams are keyed by (pid, tid)."""

    def __init__(self, file: KinetoFile, pid: int | None, with_memory: bool) -> None:
        self._damage = file.damage
        self.threads: dict[tuple[Any, Any], list[Call]] = defaultdict(list)
        self.launchers: dict[int | None, Event] = {}  # By correlation id.
        self._streams: dict[tuple[Any, Any], list[tuple[Kernel, _Ids]]] = defaultdict(list)
        self.device: int | None = None
        self.memory_events: list[Event] = []
        self.stalls: list[Interval] = []
        self.calls_left_out: set[int] = set()  # By external id.
        self.incomplete_launches: set[int | None] = set()  # Correlation ids with a kernel left out.
        self.allocated_on: set[int | None] = set()  # Device types.
        self.names: dict[str, str] = {}
        self._arguments: dict[bytes, bytes] = {}
        for event in file.events():
            args, name = event.args, self.names.setdefault(event.name, event.name)
            if event.category in HOST_CATEGORIES:
                self.threads[event.pid, event.tid].append(self._call(event, name))
            elif event.category == LAUNCH_CATEGORY and (key := integer(args.get("correlation"))) is not None:
                # ROCm's launches name their kernels, by which a graph's capture is recognised.
                named = (
                    {each: args.get(each) for each in ("kernel", "grid", "block")} if "kernel" in args else {}
                )
                self.launchers[key] = Event(event.category, name, *event[2:6], named)
            elif event.category in GPU_CATEGORIES:
                ids = integer(args.get("correlation")), integer(args.get("External id"))
                self._streams[event.pid, event.tid].append((_kernel(event, name), ids))
                self.device = integer(args.get("device", event.pid))
            elif event.category == MEMORY_CATEGORY:
                self.allocated_on.add(integer(args.get("Device Type")))
                self.memory_events += [event] * with_memory
            elif name in _STALLS and isfinite(end_time(event)):
                self.stalls.append((event.start_us, end_time(event)))
        if any(process == pid for process, _ in self.threads):
            self.threads = {key: calls for key, calls in self.threads.items() if key[0] == pid}

    def _call(self, event: Event, name: str) -> Call:
        category, _, _, tid, start_us, duration_us, args = event
        if (arguments := self._arguments.get(raw := packed(args))) is None:
            arguments = bytes(memoryview(raw))  # orjson's own bytes take 4 kB, however few they are.
            self._arguments[arguments] = arguments
        return Call(
            name,
            start_us,
            duration_us,
            integer(args.get("External id")) or 0,
            integer(args.get("Record function id")),
            category == "user_annotation",
            tid if type(tid) is int else None,
            arguments,
            integer(args.get("Sequence number")),
            launch_config(args) if "num_warps" in args else None,
            args if name.startswith(_COLLECTIVES) else None,
        )

    def kernels(self) -> dict[_Ids, list[Kernel]]:
        found = defaultdict(list)
        for kernel, ids in chain(*self._streams.values()):
            found[ids].append(kernel)
        return found

    def leave_out_impossible(self) -> None:
        """Drop the events with impossible times, and put each thread's calls in start order."""
        before, calls = self._count(), list(chain(*self.threads.values()))
        is_possible = time_check(calls or list(chain(*self.kernels().values())))
        for key, own in list(self.threads.items()):
            kept = sorted(filter(is_possible, own), key=lambda c: (c.start_us, c.external_id, -c.duration_us))
            crossing = misnested_calls(kept)
            self.threads[key] = [call for call in kept if call not in crossing]
            if len(self.threads[key]) < len(own):
                self.calls_left_out.update(call.external_id for call in set(own) - set(self.threads[key]))
        self.threads = {key: own for key, own in self.threads.items() if own}
        self.launchers = {key: event for key, event in self.launchers.items() if is_possible(event)}
        syncs = [event for event in self.launchers.values() if event.name.endswith("DeviceSynchronize")]
        has_one_gpu = len({device for device, _ in self._streams}) == 1  # A sync does not name its GPU.
        syncs = sorted(syncs, key=attrgetter("start_us")) if has_one_gpu else []
        for stream in self._streams.values():
            launches = {kernel: self.launchers.get(ids[0]) for kernel, ids in stream if is_possible(kernel)}
            possible = launches.keys() - impossible_kernels(launches, syncs)
            self.incomplete_launches.update(ids[0] for kernel, ids in stream if kernel not in possible)
            stream[:] = [pair for pair in stream if pair[0] in possible]
        note_left_out(self._damage, before - self._count())

    def _count(self) -> int:
        return sum(map(len, (self.launchers, *self.threads.values(), *self._streams.values())))


def _kernel(event: Event, name: str) -> Kernel:
    args = event.args
    lists = (args[key] for key in ("grid", "block") if type(args.get(key)) is list)
    grid = _interned(tuple(size for sizes in lists for size in sizes if type(size) is int))
    stream = integer(args.get("stream", event.tid)) or 0
    return Kernel(name, event.start_us, event.duration_us, stream, None, grid, integer(args.get("bytes")))


@lru_cache(maxsize=4096)
def _interned(grid: tuple[int, ...]) -> tuple[int, ...]:
    """One object for equal grids, of which a profile has millions."""
    return grid


def _add_waits(kernels: dict[Any, list[Kernel]], launchers: dict[int | None, Event]) -> None:
    launched_at = {
        kernel: end_time(launcher)
        for (correlation, _), launched in kernels.items()
        if (launcher := launchers.get(correlation))
        for kernel in launched
    }
    waits = find_waits(launched_at)
    if not waits:
        return
    for launched in kernels.values():
        launched[:] = [each._replace(held_by=waits[each]) if each in waits else each for each in launched]


def _nest(calls: list[Call]) -> None:
    open_call = None
    for call in calls:
        # Only a call of no length can lie within one that ends as it starts.
        ended_us = call.start_us if call.duration_us else nextafter(call.start_us, -inf)
        while open_call and open_call.start_us + open_call.duration_us <= ended_us:
            open_call = open_call.outer
        call.outer, open_call = open_call, call


def _attribute_kernels(kernels: dict[_Ids, list[Kernel]], events: _ByKind) -> list[ProfiledLaunch]:
    """Follow each kernel's correlation id to its launch, and give it to the calls around that."""
    launchers, threads = events.launchers, events.threads
    by_external_id = {
        call.external_id: call for calls in threads.values() for call in calls if call.external_id
    }
    launches = []
    for (correlation, external), launched in kernels.items():
        launcher = launchers.get(correlation)
        thread = threads.get((launcher.pid, launcher.tid)) if launcher else None
        start = end = launcher.start_us if launcher else launched[0].start_us
        inner = None
        if launcher and thread:
            inner, end = _latest_call(thread, start), end + launcher.duration_us
        # Old files repeat the correlation id in place of the external id.
        elif external != correlation and (inner := by_external_id.get(external or 0)):
            start, end = inner.start_us, inner.end_us
        calls = _calls_around(inner, end)
        for call in calls:
            call.kernels = call.kernels or []
            call.kernels += launched
        is_graph = launcher is not None and "GraphLaunch" in launcher.name
        launches.append(
            ProfiledLaunch(start, launched, calls, is_graph, bool(launcher or calls), external or 0, launcher)
        )
    return launches


def _mark_lost_kernels(kernels: dict[_Ids, list[Kernel]], events: _ByKind) -> list[Event]:
    """Flag the calls whose kernels the profiler dropped, and return those launches.

    It drops them for a full buffer, or for a time outside the profile.
    """
    lost = []
    complete = {correlation for correlation, _ in kernels} - events.incomplete_launches
    for correlation in events.launchers.keys() - complete:
        launcher = events.launchers[correlation]
        launches_kernel = "Launch" in launcher.name and (
            "Kernel" in launcher.name or "Graph" in launcher.name
        )
        if launches_kernel or correlation in events.incomplete_launches:
            inner = _latest_call(events.threads.get((launcher.pid, launcher.tid), []), launcher.start_us)
            for call in _calls_around(inner, end_time(launcher)):
                call.lost_kernels = True
            lost.append(launcher)
    return lost


def calls_at(profile: KinetoProfile, event: Event) -> list[Call]:
    """Those around a runtime call, the innermost first."""
    thread = next((calls for calls in profile.threads if calls[0].thread == event.tid), [])
    return _calls_around(_latest_call(thread, event.start_us), end_time(event))


def _latest_call(thread: list[Call], at_us: float) -> Call | None:
    index = bisect_right(thread, at_us, key=attrgetter("start_us"))
    return thread[index - 1] if index else None


def _calls_around(inner: Call | None, end_us: float) -> list[Call]:
    calls = []
    while inner:
        if inner.end_us + ROUNDING_US >= end_us:
            calls.append(inner)
        inner = inner.outer
    return calls


def _attach_gloo_spans(threads: list[list[Call]]) -> None:
    """Give each gloo span to the oldest fitting c10d call without one: gloo starts work in call order."""
    relevant = [call for calls in threads for call in calls if call.name.startswith((traits.C10D, "gloo:"))]
    if not any(call.name.startswith("gloo:") for call in relevant):
        return
    pending: list[Call] = []
    latest_owner: dict[str, Call] = {}
    for call in sorted(relevant, key=lambda call: call.start_us):
        if call.name.startswith(traits.C10D):
            if not call.kernels:
                pending.append(call)
            continue
        kind = call.name.removeprefix("gloo:")
        words = _GLOO_CALLS.get(kind, (kind,))
        owner = next((one for one in pending if any(word in one.name + "\0" for word in words)), None)
        if owner:
            pending.remove(owner)
            latest_owner[kind] = owner
        if owner := latest_owner.get(kind):  # Some calls take several spans.
            span = Kernel(call.name, call.start_us, call.duration_us, None, call.thread)
            owner.gloo_spans = [*(owner.gloo_spans or ()), span]


def _device_name(properties: Any, index: int | None) -> str | None:
    devices = [row for row in properties if isinstance(row, dict)] if isinstance(properties, list) else []
    used = [row for row in devices if row.get("id") == index] or devices
    return str(used[0]["name"]) if used and used[0].get("name") else None


def find_waits(launched_at: dict[Kernel, float]) -> dict[Kernel, tuple[KernelKey, ...]]:
    """For each kernel that started late on an idle stream, the other streams' kernels that ended just then.

    No trace records CUDA events and waits. A replay derives those that guard data by itself. The rest bound
    memory or prefetching, as FSDP's do, and a replay without them would overlap more than it should.
    """
    if len({kernel.stream for kernel in launched_at}) < 2:
        return {}
    by_end = sorted(launched_at, key=end_time)
    ends = list(map(end_time, by_end))
    idle_since: dict[int | None, float] = {}
    waits = {}
    for kernel in sorted(launched_at, key=lambda kernel: kernel.start_us):
        ready_us = max(launched_at[kernel], idle_since.get(kernel.stream, float("-inf")))
        idle_since[kernel.stream] = end_time(kernel)
        if kernel.start_us - ready_us > LATENCY_US:
            first, last = (bisect_right(ends, kernel.start_us + by) for by in (-LATENCY_US, JITTER_US))
            earlier = (other for other in by_end[first:last] if launched_at[other] < launched_at[kernel])
            waits[kernel] = tuple({other.stream: other.key for other in earlier}.values())
    return waits
