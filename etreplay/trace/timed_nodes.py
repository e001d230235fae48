"""Events for a trace that has times of its own, and no profile beside it."""

from collections.abc import Iterable
from operator import attrgetter

from etreplay.trace.events import LONG_CALL_US, Events, HostCall, RuntimeCall
from etreplay.trace.model import Launch, Node, is_marker
from etreplay.trace.steps import step_bounds

_START = attrgetter("start_us")


def events_of_nodes(nodes: list[Node], launches: Iterable[Launch]) -> Events:
    """Such a file shows none of the host's waits. A launch lies no later than the end of its op."""
    timed = ((node, node.timing.start_us, node.timing.host_us) for node in nodes if node.timing)
    events = Events(sorted(filter(None, (host_call(*each) for each in timed)), key=_START))
    for node, at_us, kernels, _ in launches:
        if node and node.timing:
            at_us = min(at_us, node.timing.start_us + node.timing.host_us)
        events.runtime.append(launch_in(node, at_us)._replace(kernels=kernels))
    events.runtime.sort(key=_START)
    events.steps = step_bounds(events)
    return events


def host_call(node: Node, start_us: float, host_us: float) -> HostCall | None:
    is_minor = host_us < LONG_CALL_US and node.parent and node.parent.schema
    if is_minor or is_marker(node) or node.name.startswith("gloo:"):
        return None
    return HostCall(node.name, start_us, start_us + host_us, node.thread, bool(node.schema), node.id)


def launch_in(node: Node | None, at_us: float) -> RuntimeCall:
    within, outer = [], node
    while outer and not is_marker(outer):
        within.append(outer.name)
        outer = outer.parent
    thread, id = (node.thread, node.id) if node else (1, 0)
    return RuntimeCall("launch", at_us, at_us, thread, (), id, tuple(reversed(within)))
