"""A Kineto profile as threads of host calls, each with the work that it launched."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

from etreplay.recorded import Kernel
from etreplay.trace.impossible_times import crossing_calls, impossible_kernels, note_left_out, possible_times
from etreplay.trace.kineto import GPU_CATEGORIES, HOST_CATEGORIES, LAUNCH_CATEGORY, Event, KinetoFile, integer
from etreplay.trace.source import Source
from etreplay.trace.stream_waits import find_waits
from etreplay.trace.triton import launch_config

NO_HOST_ACTIVITY = (
    "it shows no operator calls, as when only the GPU was profiled. Add ProfilerActivity.CPU to the "
    "`activities` of torch.profiler.profile"
)
_Ids = tuple[int | None, int | None]  # A kernel's correlation id and external id.
_ROUNDING_US = 0.002
# The words in the name of a c10d:: call that can lie behind each of gloo's spans.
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


@dataclass(slots=True, eq=False)
class Call:
    name: str
    start_us: float
    duration_us: float
    order: int  # Kineto's external id, which orders calls that start within one tick.
    record_id: int | None  # 0 while no observer ran; None in files older than the field.
    is_label: bool
    concrete: list[Any] | None  # Its scalar inputs as text.
    thread: int | None = None
    dims: list[Any] | None = None  # The shape of each input, if shapes were recorded.
    triton_config: dict[str, int] | None = None
    outer: "Call | None" = None
    kernels: list[Kernel] | None = None  # Those of the calls inside it too.
    lost_kernels: bool = False  # It launched a kernel of which the profiler kept no record.
    span: list[Kernel] | None = None  # gloo's work for it.

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


@dataclass(slots=True)
class Launch:
    at_us: float
    kernels: list[Kernel]
    calls: list[Call]  # Those open at the time, the innermost first.
    is_graph: bool
    is_placed: bool  # False if the profile shows only the kernels, whose launch may lie before its start.
    order: int  # The external id of the call that made it, or 0.


@dataclass
class Timeline:
    threads: list[list[Call]] = field(default_factory=list)  # Each in start order.
    launches: list[Launch] = field(default_factory=list)
    pids: set[int | str] = field(default_factory=set)
    device: str | None = None
    epoch_us: float = 0.0  # What to add to a time to count it from 1970.

    def disown_launches(self, left_out: set[int]) -> None:
        """Those of calls that were left out would pass for work that no operator launched."""
        for launch in self.launches if left_out else ():
            launch.is_placed &= launch.is_graph or launch.order not in left_out


def read_profile(path: Path) -> Timeline:
    """Of a profile that this process has just written."""
    return read_timeline(KinetoFile(Source(path, path.stat().st_size)), None)


def read_timeline(file: KinetoFile, pid: int | None) -> Timeline:
    """Where the file merges several processes, that of `pid` alone."""
    events = _Events(file, pid)
    events.leave_out_impossible()
    threads, launchers, kernels = events.threads, events.launchers, events.kernels()
    for calls in threads.values():
        _nest(calls)
    timeline = Timeline(list(threads.values()), pids={process for process, _ in threads})
    _add_waits(kernels, launchers)
    timeline.launches = _attribute(kernels, events)
    timeline.disown_launches(events.calls_left_out)
    _mark_lost_kernels(kernels, events)
    _attach_gloo_spans(timeline.threads)
    properties = file.header("deviceProperties") or file.header("computeProperties")
    timeline.device = _device_name(properties, events.device) if kernels else None
    timeline.epoch_us = (integer(file.header("baseTimeNanoseconds")) or 0) / 1000
    return timeline


class _Events:
    """A profile's events by kind. Those of the host and the GPU are by (pid, tid), which names their row."""

    def __init__(self, file: KinetoFile, pid: int | None) -> None:
        self._damage = file.damage
        self.threads: dict[tuple[Any, Any], list[Call]] = defaultdict(list)
        self.launchers: dict[int | None, Event] = {}  # By correlation id.
        self._streams: dict[tuple[Any, Any], list[tuple[Kernel, _Ids]]] = defaultdict(list)
        self.device: int | None = None
        self.calls_left_out: set[int] = set()  # By external id.
        self.launches_cut: set[int | None] = set()  # Those that lost work to the check, by correlation id.
        names: dict[str, str] = {}
        for event in file.events():
            args, name = event.args, names.setdefault(event.name, event.name)
            if event.category in HOST_CATEGORIES:
                self.threads[event.pid, event.tid].append(_call(event, name))
            elif event.category == LAUNCH_CATEGORY and (key := integer(args.get("correlation"))) is not None:
                self.launchers[key] = event._replace(name=name, args={})
            elif event.category in GPU_CATEGORIES:
                ids = integer(args.get("correlation")), integer(args.get("External id"))
                self._streams[event.pid, event.tid].append((_kernel(event, name), ids))
                self.device = integer(args.get("device", event.pid))
        if any(process == pid for process, _ in self.threads):
            self.threads = {key: calls for key, calls in self.threads.items() if key[0] == pid}

    def kernels(self) -> dict[_Ids, list[Kernel]]:
        found = defaultdict(list)
        for kernel, ids in chain(*self._streams.values()):
            found[ids].append(kernel)
        return found

    def leave_out_impossible(self) -> None:
        """This also puts each thread's calls in start order."""
        before, calls = self._count(), list(chain(*self.threads.values()))
        is_possible = possible_times(calls or list(chain(*self.kernels().values())))
        for key, own in list(self.threads.items()):
            kept = sorted(filter(is_possible, own), key=lambda c: (c.start_us, c.order, -c.duration_us))
            crossing = crossing_calls(kept)
            self.threads[key] = [call for call in kept if call not in crossing]
            if len(self.threads[key]) < len(own):
                self.calls_left_out.update(call.order for call in set(own) - set(self.threads[key]))
        self.threads = {key: own for key, own in self.threads.items() if own}
        self.launchers = {key: event for key, event in self.launchers.items() if is_possible(event)}
        syncs = [event for event in self.launchers.values() if event.name.endswith("DeviceSynchronize")]
        has_one_gpu = (
            len({device for device, _ in self._streams}) == 1
        )  # A sync does not say which it is for.
        syncs = sorted(syncs, key=attrgetter("start_us")) if has_one_gpu else []
        for stream in self._streams.values():
            launches = {kernel: self.launchers.get(ids[0]) for kernel, ids in stream if is_possible(kernel)}
            possible = launches.keys() - impossible_kernels(launches, syncs)
            self.launches_cut.update(ids[0] for kernel, ids in stream if kernel not in possible)
            stream[:] = [pair for pair in stream if pair[0] in possible]
        note_left_out(self._damage, before - self._count())

    def _count(self) -> int:
        return sum(map(len, (self.launchers, *self.threads.values(), *self._streams.values())))


def _call(event: Event, name: str) -> Call:
    args = event.args
    concrete, dims = args.get("Concrete Inputs"), args.get("Input Dims")
    return Call(
        name,
        event.start_us,
        event.duration_us,
        integer(args.get("External id")) or 0,
        integer(args.get("Record function id")),
        event.category == "user_annotation",
        concrete if type(concrete) is list and any(concrete) else None,
        integer(event.tid),
        dims if type(dims) is list and any(dims) else None,
        launch_config(args) if "num_warps" in args else None,
    )


def _kernel(event: Event, name: str) -> Kernel:
    args = event.args
    lists = (args[key] for key in ("grid", "block") if type(args.get(key)) is list)
    grid = _shared(tuple(size for sizes in lists for size in sizes if type(size) is int))
    stream = integer(args.get("stream", event.tid)) or 0
    return Kernel(name, event.start_us, event.duration_us, stream, None, grid, integer(args.get("bytes")))


@lru_cache(maxsize=4096)
def _shared(grid: tuple[int, ...]) -> tuple[int, ...]:
    """One object for equal grids, of which a profile has millions."""
    return grid


def _add_waits(kernels: dict[Any, list[Kernel]], launchers: dict[int | None, Event]) -> None:
    launched_at = {
        kernel: launcher.start_us + launcher.duration_us
        for (correlation, _), launched in kernels.items()
        if (launcher := launchers.get(correlation))
        for kernel in launched
    }
    waits = find_waits(launched_at)
    for launched in kernels.values() if waits else ():
        launched[:] = [each._replace(held_by=waits[each]) if each in waits else each for each in launched]


def _nest(calls: list[Call]) -> None:
    open_call = None
    for call in calls:
        while open_call and open_call.end_us < call.start_us:
            open_call = open_call.outer
        call.outer, open_call = open_call, call


def _attribute(kernels: dict[_Ids, list[Kernel]], events: _Events) -> list[Launch]:
    """Follow each kernel's correlation id to its launch, and give it to the calls around that."""
    launchers, threads = events.launchers, events.threads
    by_order = {call.order: call for calls in threads.values() for call in calls if call.order}
    launches = []
    for (correlation, external), launched in kernels.items():
        launcher = launchers.get(correlation)
        thread = threads.get((launcher.pid, launcher.tid)) if launcher else None
        start = end = launcher.start_us if launcher else launched[0].start_us
        inner = None
        if launcher and thread:
            inner, end = _latest_call(thread, start), end + launcher.duration_us
        elif external != correlation and (
            inner := by_order.get(external or 0)
        ):  # Old files repeat the former.
            start, end = inner.start_us, inner.end_us
        calls = _calls_around(inner, end)
        for call in calls:
            call.kernels = call.kernels or []
            call.kernels += launched
        is_graph = launcher is not None and "GraphLaunch" in launcher.name
        launches.append(Launch(start, launched, calls, is_graph, bool(launcher or calls), external or 0))
    return launches


def _mark_lost_kernels(kernels: dict[_Ids, list[Kernel]], events: _Events) -> None:
    """The profiler drops a kernel when its buffers are full, or its time falls outside the profile's."""
    threads, complete = events.threads, {correlation for correlation, _ in kernels} - events.launches_cut
    for correlation in events.launchers.keys() - complete:
        launcher = events.launchers[correlation]
        if correlation in events.launches_cut or ("Launch" in launcher.name and "Kernel" in launcher.name):
            inner = _latest_call(threads.get((launcher.pid, launcher.tid), []), launcher.start_us)
            for call in _calls_around(inner, launcher.start_us + launcher.duration_us):
                call.lost_kernels = True


def _latest_call(thread: list[Call], at_us: float) -> Call | None:
    index = bisect_right(thread, at_us, key=lambda call: call.start_us)
    return thread[index - 1] if index else None


def _calls_around(inner: Call | None, end_us: float) -> list[Call]:
    calls = []
    while inner:
        if inner.end_us + _ROUNDING_US >= end_us:
            calls.append(inner)
        inner = inner.outer
    return calls


def _attach_gloo_spans(threads: list[list[Call]]) -> None:
    """gloo starts work in call order, so a span belongs to the oldest fitting call without one."""
    relevant = [call for calls in threads for call in calls if call.name.startswith(("c10d::", "gloo:"))]
    if not any(call.name.startswith("gloo:") for call in relevant):
        return
    pending: list[Call] = []
    served: dict[str, Call] = {}
    for call in sorted(relevant, key=lambda call: call.start_us):
        if call.name.startswith("c10d::"):
            if not call.kernels:
                pending.append(call)
            continue
        kind = call.name.removeprefix("gloo:")
        words = _GLOO_CALLS.get(kind, (kind,))
        owner = next((one for one in pending if any(word in one.name + "\0" for word in words)), None)
        if owner:
            pending.remove(owner)
            served[kind] = owner
        if owner := served.get(kind):  # Some calls take several spans.
            span = Kernel(call.name, call.start_us, call.duration_us, None, call.thread)
            owner.span = [*(owner.span or ()), span]


def _device_name(properties: Any, index: int | None) -> str | None:
    devices = [row for row in properties if isinstance(row, dict)] if isinstance(properties, list) else []
    used = [row for row in devices if row.get("id") == index] or devices
    return str(used[0]["name"]) if used and used[0].get("name") else None
