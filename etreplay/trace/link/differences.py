"""Where a profiled step differs from the traced one: calls without a node, and tensors of other shapes."""

from bisect import bisect_left, bisect_right
from collections import Counter
from functools import reduce
from math import prod
from operator import and_, attrgetter
from typing import Any

from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.recorded import TensorRef, Timing
from etreplay.trace.et.arguments import signature_of
from etreplay.trace.events import ProfiledStep
from etreplay.trace.kineto.read import OPERATOR_NAME, integer
from etreplay.trace.kineto.threads import Call, KinetoProfile
from etreplay.trace.link.align import Pairs
from etreplay.trace.model import Baseline, Launch, Node, Untraced, walk

_WARNING_SHARE = 0.05  # Shapes that differ in less of a step's time than this are ignored.
_SAME_SIZE = 0.02  # So are tensors that add up to within this, as when tokens go to other experts.

_Linked = list[tuple[Node, Call]]


def time_span(pairs: Pairs) -> tuple[float, float]:
    return min(call.start_us for call in pairs.values()), max(call.end_us for call in pairs.values())


def add_profiled_work(
    baseline: Baseline, profile: KinetoProfile, typical: Pairs, windows: list[Pairs]
) -> None:
    """Add a step's GPU launches to `baseline`, and the op calls that the trace has no node for."""
    nodes = {call: node for node, call in typical.items()}
    found = _untraced(profile, typical)
    # What only some steps did, such as logging, says nothing about the traced one.
    by_step = (found if pairs is typical else _untraced(profile, pairs) for pairs in windows)
    counts = (Counter(call.name for call in calls) for calls in by_step)
    always = reduce(and_, counts) if found else Counter()
    for call, inside in found.items():
        if always[call.name]:
            always[call.name] -= 1
            names = (call.name, *(each.name for each in inside if each not in nodes))
            timing = _own_timing(call, [each for each in inside if each in nodes], bool(profile.launches))
            baseline.untraced.append(Untraced(_node_around(call, nodes), names, timing))

    start, end = time_span(typical)
    for launch in profile.launches:
        if launch.is_placed and start <= launch.at_us <= end:
            inner = next((call for call in launch.calls if call in nodes or call in found), None)
            if inner not in found:
                node = nodes[inner] if inner else None
                baseline.launches.append(Launch(node, launch.at_us, tuple(launch.kernels), launch.is_graph))


def profiled_step(profile: KinetoProfile, pairs: Pairs) -> ProfiledStep:
    nodes = {call: node.id for node, call in pairs.items()}
    return profile.profiled_step(nodes, _untraced(profile, pairs))


def _untraced(profile: KinetoProfile, pairs: Pairs) -> dict[Call, list[Call]]:
    """The outermost op calls without a node, each with its inner calls down to the first that have one."""
    nodes, (start, end) = {call: node for node, call in pairs.items()}, time_span(pairs)
    found: dict[Call, list[Call]] = {}
    for thread in profile.threads:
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
                if not node:
                    owners[call] = owner
            elif not (node or call in in_op or call.is_label) and OPERATOR_NAME.fullmatch(call.name):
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


def windows_with_traced_shapes(windows: list[Pairs], label: str) -> tuple[list[Pairs], Notice | None]:
    """The windows that have the trace's shapes, or else all, and a warning if the difference matters."""
    mismatches = [_shape_mismatches(pairs) for pairs in windows]
    alike = [pairs for pairs, found in zip(windows, mismatches, strict=True) if not found]
    worst, share = max(
        ((found, _share_of_time(found, pairs)) for pairs, found in zip(windows, mismatches, strict=True)),
        key=lambda pair: pair[1],
    )
    if share < _WARNING_SHARE:
        return windows, None
    if _size_change(worst) < _SAME_SIZE:
        return alike or windows, None
    node, call = max(worst, key=lambda pair: pair[1].duration_us)
    traced, profiled = next(pair for pair in _shapes(node, call) if pair[0] != pair[1])
    affected = "step time is" if alike else "times, for the step and for those ops, are"
    message = (
        f"{label}: shapes change from step to step, in ops that take {share:.0%} of the time. "
        f"{node.name} was traced with {traced} and profiled with {profiled}. So the original's {affected} "
        "not for quite the work that is replayed. `etreplay record` traces several such steps, if the "
        "script runs long enough."
    )
    return alike or windows, Notice("shapes_vary", message)


def has_traced_shapes(windows: list[Pairs]) -> bool:
    """Whether any has them in most of its work."""
    return any(_share_of_time(_shape_mismatches(pairs), pairs) < _WARNING_SHARE for pairs in windows)


def with_other_shapes(pairs: Pairs) -> list[Node]:
    """The ops that this profiled step gave other shapes, and those inside them."""
    return list(walk([node for node, _ in _shape_mismatches(pairs)]))


def _outermost(pairs: Pairs) -> _Linked:
    """The outermost ops. The shapes of inner ones follow from these, and decoding all would be slow."""
    return [
        (node, call)
        for node, call in pairs.items()
        if node.schema and not (node.parent and node.parent.schema)
    ]


def _shape_mismatches(pairs: Pairs) -> _Linked:
    found, differs = [], dict[object, bool]()  # Layers repeat, so each kind of call is looked at once.
    for node, call in _outermost(pairs):
        if (kind := (signature_of(node.raw_inputs) or node, call.arguments)) not in differs:
            differs[kind] = any(ours != theirs for ours, theirs in _shapes(node, call))
        if differs[kind]:
            found.append((node, call))
    return found


def _shapes(node: Node, call: Call) -> list[tuple[list[int], Any]]:
    try:
        inputs = node.inputs if call.dims else []
    except InputError:  # Reported if the node is ever replayed.
        return []
    return [
        (list(given.shape), list(map(integer, dims)))
        for given, dims in zip(inputs, call.dims or (), strict=False)
        if type(dims) is list and dims and type(given) is TensorRef
    ]


def _size_change(found: _Linked) -> float:
    """By how much the elements differ, summed over the tensors whose shapes do."""
    shapes = [pair for linked in found for pair in _shapes(*linked) if pair[0] != pair[1]]
    traced, profiled = (
        sum(prod(size or 0 for size in shape) for shape in side) for side in zip(*shapes, strict=True)
    )
    return abs(traced - profiled) / max(traced, profiled, 1)


def _share_of_time(found: _Linked, pairs: Pairs) -> float:
    spent_us = sum(call.duration_us for _, call in found)
    if not spent_us:
        return 0.0
    return spent_us / max(sum(call.duration_us for _, call in _outermost(pairs)), spent_us)
