"""The work in a profiled step, as the profile itself lists it, to hold the trace's nodes against."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from functools import reduce
from operator import and_, attrgetter

from etreplay.recorded import Timing
from etreplay.trace.align import Pairs
from etreplay.trace.model import Baseline, Launch, Node, Untraced
from etreplay.trace.timeline import Call, Timeline

_OPERATOR = re.compile(r"\w+::\w+", re.ASCII)


def extent(pairs: Pairs) -> tuple[float, float]:
    return min(call.start_us for call in pairs.values()), max(call.end_us for call in pairs.values())


def add_profiled_work(baseline: Baseline, timeline: Timeline, typical: Pairs, windows: list[Pairs]) -> None:
    nodes = {call: node for node, call in typical.items()}
    found = _untraced(timeline, typical)
    # What only some steps did, such as logging, says nothing about the traced one.
    by_step = (found if pairs is typical else _untraced(timeline, pairs) for pairs in windows)
    counts = (Counter(call.name for call in calls) for calls in by_step)
    always = reduce(and_, counts) if found else Counter()
    for call, inside in found.items():
        if always[call.name]:
            always[call.name] -= 1
            names = (call.name, *(each.name for each in inside if each not in nodes))
            timing = _own_timing(call, [each for each in inside if each in nodes], bool(timeline.launches))
            baseline.untraced.append(Untraced(_node_around(call, nodes), names, timing))

    start, end = extent(typical)
    for launch in timeline.launches:
        if launch.is_placed and start <= launch.at_us <= end:
            inner = next((call for call in launch.calls if call in nodes or call in found), None)
            if inner not in found:
                node = nodes[inner] if inner else None
                baseline.launches.append(Launch(node, launch.at_us, tuple(launch.kernels), launch.is_graph))


def _untraced(timeline: Timeline, pairs: Pairs) -> dict[Call, list[Call]]:
    """The outermost such calls, each with those inside it, down to the first that have nodes."""
    nodes, (start, end) = {call: node for node, call in pairs.items()}, extent(pairs)
    found: dict[Call, list[Call]] = {}
    for thread in timeline.threads:
        first = bisect_left(thread, start, key=attrgetter("start_us"))
        calls = thread[first : bisect_right(thread, end, key=attrgetter("start_us"))]
        if nodes.keys().isdisjoint(calls):
            continue  # A worker's thread.
        owners: dict[Call | None, Call] = {}
        in_op: set[Call | None] = set()
        for call in calls:
            node = nodes.get(call)
            if call.outer in in_op or (node and node.schema):
                in_op.add(call)
            if owner := owners.get(call.outer):
                found[owner].append(call)
                owners |= {} if node else {call: owner}
            elif not (node or call in in_op or call.is_label) and _OPERATOR.fullmatch(call.name):
                owners[call], found[call] = call, []
    return found


def _node_around(call: Call, nodes: dict[Call, Node]) -> Node | None:
    outer = call.outer
    while outer and outer not in nodes:
        outer = outer.outer
    return nodes[outer] if outer else None


def _own_timing(call: Call, traced: list[Call], on_gpu: bool) -> Timing:
    theirs = {kernel for each in traced for kernel in each.kernels or ()}
    kernels = tuple(kernel for kernel in call.kernels or () if kernel not in theirs)
    host_us = max(call.duration_us - sum(each.duration_us for each in traced), 0.0)
    return Timing(
        call.start_us, host_us, sum(each.duration_us for each in kernels) if on_gpu else None, kernels
    )
