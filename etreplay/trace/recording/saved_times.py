"""The original's times in a sidecar, for a recording that has no profile beside it."""

from collections.abc import Iterable
from typing import Any, get_args

from etreplay.core.intervals import Interval
from etreplay.core.recorded import Kernel, Timing
from etreplay.trace.events import (
    Channel,
    ChannelKind,
    Events,
    HostCall,
    ProfiledStep,
    RuntimeCall,
    StepBounds,
)
from etreplay.trace.model import Baseline, Launch, Node, Trace, Untraced
from etreplay.trace.recording.older_times import OlderStep, events_of_older

_SOURCES = ("kineto", "kineto+observer")
_KINDS: dict[str, ChannelKind] = {kind: kind for kind in get_args(ChannelKind)}
_LATEST_US = 1e17


def saved_times(trace: Trace, baseline: Baseline) -> dict[str, Any]:
    """Kernels and names recur, so each is listed once and given by its position."""
    kernels: dict[Kernel, int] = {}
    names: dict[str, int] = {}

    def listed(table: dict[Any, int], items: Iterable[Any]) -> list[int]:
        return [table.setdefault(item, len(table)) for item in items]

    def timing(each: Timing) -> list[Any]:
        return [each.start_us, each.host_us, each.device_us, listed(kernels, each.kernels), each.other_shapes]

    def step(each: ProfiledStep) -> dict[str, Any]:
        columns = {key: list(column) for key, column in each._asdict().items()}
        # A file that has the key "nodes" near its start is taken for a trace.
        return {"ids": columns.pop("nodes")} | columns | {"names": listed(names, each.names)}

    def runtime_call(each: RuntimeCall) -> list[Any]:
        placed = each.node, listed(names, each.within), each.channels, each.is_lost
        return [*listed(names, [each.name]), *each[1:4], listed(kernels, each.kernels), *placed]

    events = baseline.events
    saved = {
        **{
            key: getattr(baseline, key)
            for key in ("source", "device", "steps", "has_timeline", "has_shapes", "accelerator")
        },
        "calls": [[node.id, *timing(node.timing)] for node in trace.nodes if node.timing],
        "launches": [
            [each.node and each.node.id, each.at_us, listed(kernels, each.kernels), each.is_graph]
            for each in baseline.launches
        ],
        "untraced": [
            [each.node and each.node.id, listed(names, each.names), *timing(each.timing)]
            for each in baseline.untraced
        ],
        "profiled_steps": [list(map(step, steps)) for steps in baseline.profiled_steps],
        "events": {
            "calls": [[*listed(names, [each.name]), *each[1:6]] for each in events.calls],
            "shapes": listed(names, (each.shapes for each in events.calls)),
            "runtime": list(map(runtime_call, events.runtime)),
            "unlaunched": listed(kernels, events.unlaunched),
            "stalls": events.stalls,
            "steps": events.steps,
        },
    }
    saved["kernels"] = [[*listed(names, [each.name]), *each[1:]] for each in kernels]
    return saved | {"names": list(names)}


def restore_times(trace: Trace, saved: dict[str, Any]) -> None:
    """Raises LookupError, TypeError or ValueError if they are malformed."""
    names = dict(enumerate(map(str, saved["names"])))  # Unlike a list, it takes 4.0 for 4 and refuses -1.
    kernels = {at: _kernel(names[name], *rest) for at, (name, *rest) in enumerate(saved["kernels"])}
    nodes: dict[int, Node] = {node.id: node for node in trace.nodes}  # A damaged trace may lack some.

    def timing(start: Any, host: Any, device: Any, own: list[int], other_shapes: Any) -> Timing:
        device_us = None if device is None else _time(device)
        flags = other_shapes is True, not trace.knows.own_run
        return Timing(_time(start), _time(host), device_us, tuple(kernels[at] for at in own), *flags)

    source = _SOURCES[_SOURCES.index(saved["source"])]
    baseline = Baseline(
        source, trace.path, saved["device"] and str(saved["device"]), max(int(saved["steps"]), 1)
    )
    baseline.has_timeline, baseline.has_shapes = saved["has_timeline"] is True, saved["has_shapes"] is True
    baseline.accelerator = saved.get("accelerator") and str(saved["accelerator"])
    for node, *rest in saved["calls"]:
        if node in nodes:
            nodes[node].timing = timing(*rest)
    baseline.launches = [
        Launch(
            nodes.get(node), _time(at), tuple(kernels[each] for each in (first, *others)), is_graph is True
        )
        for node, at, (first, *others), is_graph in saved["launches"]
    ]
    baseline.untraced = [
        Untraced(nodes.get(node), tuple(names[each] for each in (first, *others)), timing(*rest))
        for node, (first, *others), *rest in saved["untraced"]
    ]
    baseline.profiled_steps = [[_step(each, names) for each in steps] for steps in saved["profiled_steps"]]
    if "events" in saved:
        baseline.events = _events(saved["events"], names, kernels)
    elif baseline.has_timeline:
        backlog = [(None if at is None else _time(at), _time(end)) for at, end in saved["backlog"]]
        older = [_older_step(each) for steps in saved["profiled_steps"] for each in steps]
        baseline.events = events_of_older(trace.nodes, baseline, older, backlog)
    trace.baseline = baseline


def _kernel(
    name: str, start: Any, duration: Any, stream: Any, thread: Any, grid: Any, nbytes: Any, held_by: Any
) -> Kernel:
    holders = tuple((_whole(other), _time(at)) for other, at in held_by)
    sizes = tuple(map(int, grid))
    return Kernel(
        name, _time(start), _time(duration), _whole(stream), _whole(thread), sizes, _whole(nbytes), holders
    )


def _step(saved: dict[str, Any], names: dict[int, str]) -> ProfiledStep:
    if len({len(saved[key]) for key in ("ids", "names", "starts_us", "ends_us")}) > 1:
        raise ValueError
    return ProfiledStep(
        list(map(int, saved["ids"])),
        [names[each] for each in saved["names"]],
        list(map(_time, saved["starts_us"])),
        list(map(_time, saved["ends_us"])),
        _intervals(saved["untraced" if "untraced" in saved else "other_work"]),
        list(map(_time, saved["python_calls"])),
    )


def _older_step(saved: dict[str, Any]) -> OlderStep:
    syncs = [(_time(end), str(scope)) for end, scope, *_ in saved["syncs"]]
    return OlderStep(syncs, _intervals(saved["transfers"]))


def _events(saved: dict[str, Any], names: dict[int, str], kernels: dict[int, Kernel]) -> Events:
    def runtime_call(name: int, start: Any, end: Any, thread: Any, own: Any, *rest: Any) -> RuntimeCall:
        node, within, channels, is_lost = rest
        return RuntimeCall(
            names[name],
            *_interval(start, end),
            int(thread),
            tuple(kernels[each] for each in own),
            int(node),
            tuple(names[each] for each in within),
            tuple(
                Channel(_KINDS[kind], str(group), _whole(size), _whole(peer))
                for kind, group, size, peer in channels
            ),
            is_lost is True,
        )

    shapes = [names[each] for each in saved["shapes"]] if "shapes" in saved else [""] * len(saved["calls"])
    return Events(
        [
            HostCall(names[name], *_interval(start, end), int(thread), is_op is True, int(node), own)
            for (name, start, end, thread, is_op, node), own in zip(saved["calls"], shapes, strict=True)
        ],
        [runtime_call(*each) for each in saved["runtime"]],
        [kernels[each] for each in saved["unlaunched"]],
        _intervals(saved["stalls"]),
        [StepBounds(_whole(number), *_interval(start, end)) for number, start, end in saved["steps"]],
    )


def _intervals(saved: list[Any]) -> list[Interval]:
    return [_interval(*each) for each in saved]


def _interval(start: Any, end: Any) -> Interval:
    return _time(start), max(_time(end), _time(start))


def _time(value: Any) -> float:
    if not 0 <= value < _LATEST_US:
        raise ValueError
    return float(value)


def _whole(value: Any) -> int | None:
    return None if value is None else int(value)
