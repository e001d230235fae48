"""Events for a copy that `share` or `resize` wrote before sidecars held them.

Such a copy has the kernels of one step. Of the other steps it has the host's calls and waits, and when the
GPU had finished each launch.
"""

from collections.abc import Iterator
from math import inf
from operator import attrgetter
from typing import NamedTuple

from etreplay.core.intervals import Interval
from etreplay.core.recorded import Kernel
from etreplay.trace.events import Events, ProfiledStep, RuntimeCall
from etreplay.trace.model import Baseline, Node
from etreplay.trace.steps import step_bounds
from etreplay.trace.timed_nodes import events_of_nodes, host_call, launch_in

_START = attrgetter("start_us")
_SYNCS = {
    "device": "cudaDeviceSynchronize",
    "stream": "cudaStreamSynchronize",
    "event": "cudaEventSynchronize",
}


class OlderStep(NamedTuple):
    syncs: list[tuple[float, str]]  # The end and the scope of each.
    transfers: list[Interval]  # On gloo, from the call to the end.


def events_of_older(
    nodes: list[Node], baseline: Baseline, older: list[OlderStep], backlog: list[tuple[float | None, float]]
) -> Events:
    steps = [step for runs in baseline.profiled_steps for step in runs]
    if not steps:
        return events_of_nodes(nodes, baseline.launches)
    by_id, events = {node.id: node for node in nodes}, Events()
    for step, own in zip(steps, older, strict=True):
        for id, name, start_us, end_us in zip(*step[:4], strict=True):
            if id in by_id and (call := host_call(by_id[id], start_us, end_us - start_us)):
                events.calls.append(call._replace(name=name))
        events.runtime += _waits_and_transfers(step, own, by_id)
    launches = {launch.at_us: launch for launch in baseline.launches}
    stream, done_us = next((each.kernels[0].stream for each in baseline.launches), 0), -inf
    for at_us, end_us in backlog:
        start_us = min(max(done_us, end_us if at_us is None else at_us), end_us)
        kernel, done_us = Kernel("kernel", start_us, end_us - start_us, stream), end_us
        if at_us is None:
            events.unlaunched.append(kernel)
        elif launch := launches.get(at_us):
            events.runtime.append(launch_in(launch.node, at_us)._replace(kernels=launch.kernels))
        else:
            events.runtime.append(launch_in(None, at_us)._replace(kernels=(kernel,)))
    events.calls.sort(key=_START)
    events.runtime.sort(key=_START)
    events.steps = step_bounds(
        events, [(min(step.starts_us), max(step.ends_us)) for step in steps if step.nodes]
    )
    return events


def _waits_and_transfers(
    step: ProfiledStep, older: OlderStep, nodes: dict[int, Node]
) -> Iterator[RuntimeCall]:
    starts_us = {end: start for start, end in sorted(step.untraced, reverse=True)}  # It held the waits too.
    for end_us, scope in older.syncs:
        yield launch_in(None, starts_us.get(end_us, end_us))._replace(name=_SYNCS[scope], end_us=end_us)
    callers = dict(zip(step.starts_us, step.nodes, strict=True))
    for start_us, end_us in older.transfers:
        node = nodes.get(callers.get(start_us, 0))
        name = node.timing.kernels[0].name if node and node.timing and node.timing.kernels else "gloo:"
        yield launch_in(node, start_us)._replace(kernels=(Kernel(name, start_us, end_us - start_us, None),))
