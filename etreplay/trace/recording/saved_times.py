"""The original's times in a sidecar, for a recording that has no profile beside it."""

import math
from collections.abc import Iterable
from typing import Any, get_args

from etreplay.core.intervals import Interval
from etreplay.core.recorded import Kernel, Timing
from etreplay.trace.model import Baseline, Launch, Node, Trace, Untraced
from etreplay.trace.profiled_step import ProfiledStep, Scope, Sync

_SOURCES = ("kineto", "kineto+observer")
_SCOPES: tuple[Scope, ...] = get_args(Scope)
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
        columns = {key: list(column) for key, column in vars(each).items()}
        # A file that has the key "nodes" near its start is taken for a trace.
        return {"ids": columns.pop("nodes")} | columns | {"names": listed(names, each.names)}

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
        "backlog": baseline.backlog,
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
    baseline.backlog = [(-math.inf if at is None else _time(at), _time(end)) for at, end in saved["backlog"]]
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
    def intervals(key: str) -> list[Interval]:
        return [(_time(start), _time(end)) for start, end in saved[key]]

    if len({len(saved[key]) for key in ("ids", "names", "starts_us", "ends_us")}) > 1:
        raise ValueError
    return ProfiledStep(
        list(map(int, saved["ids"])),
        [names[each] for each in saved["names"]],
        list(map(_time, saved["starts_us"])),
        list(map(_time, saved["ends_us"])),
        intervals("other_work"),
        [_sync(*each) for each in saved["syncs"]],
        intervals("transfers"),
        list(map(_time, saved["python_calls"])),
        list(map(_time, saved.get("launches_us", ()))),
    )


def _sync(end: Any, scope: Any, launch: Any = None) -> Sync:
    return Sync(_time(end), _SCOPES[_SCOPES.index(scope)], _whole(launch))


def _time(value: Any) -> float:
    if not 0 <= value < _LATEST_US:
        raise ValueError
    return float(value)


def _whole(value: Any) -> int | None:
    return None if value is None else int(value)
