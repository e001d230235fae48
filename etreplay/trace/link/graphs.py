"""Giving the ops of a recorded CUDA graph the kernels that the profile shows for its launch."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from operator import attrgetter

from etreplay.core.recorded import Kernel, fingerprint, is_transfer
from etreplay.operators import traits
from etreplay.trace.kineto.captures import as_launched
from etreplay.trace.kineto.threads import Call, KinetoProfile
from etreplay.trace.link.align import Pairs
from etreplay.trace.model import PARAM_COMMS, SCOPE_USER, Node, is_kernel, walk

_START = attrgetter("start_us")
_COLLECTIVES = (traits.C10D, PARAM_COMMS, "nccl:")


def with_open_graphs(profile: KinetoProfile, windows: Iterable[Pairs]) -> tuple[KinetoProfile, bool]:
    """Adds those ops to the windows. Returns a profile with their calls, and whether all kernels fitted."""
    launches = {
        each.calls[0]: each for each in profile.launches if each.is_graph and each.calls and each.launcher
    }
    added: dict[int | None, list[Call]] = defaultdict(list)  # By thread.
    opened, fitted = {}, True
    for pairs in windows:
        for label in [node for node, call in pairs.items() if call in launches and node.attr("launchers")]:
            launch, calls = launches[pairs[label]], _calls_of(label)
            by_id = {node.id: node for node in calls}
            kernels = sorted(launch.kernels, key=_START)
            captured = [by_id.get(id) for id in label.attr("launchers")]
            launchers = _launchers(label, captured, kernels)
            around = [[calls[each] for each in _lineage(node)] for node in launchers]
            copies, opened[id(launch)] = as_launched(list(calls.values()), around, kernels, launch)
            pairs |= {node: copies[call] for node, call in calls.items()}
            added[pairs[label].thread] += copies.values()
            fitted &= len(captured) == len(kernels)
    if not opened:
        return profile, True
    threads = [sorted([*calls, *added[calls[0].thread]], key=_START) for calls in profile.threads]
    every = [each for launch in profile.launches for each in opened.get(id(launch), [launch])]
    return replace(profile, threads=threads, launches=every), fitted


def _calls_of(label: Node) -> dict[Node, Call]:
    calls: dict[Node, Call] = {}
    for node in (node for node in walk(label.children) if node.attr("graph")):
        outer = calls.get(node.parent or node)
        calls[node] = Call(node.name, 0.0, 0.0, 0, None, node.scope == SCOPE_USER, outer=outer)
    return calls


def _lineage(node: Node | None) -> list[Node]:
    """Within its graph, the innermost first."""
    found = []
    while node and node.attr("graph"):
        found.append(node)
        node = node.parent
    return found


def _launchers(label: Node, captured: list[Node | None], kernels: list[Kernel]) -> list[Node | None]:
    """The node for each kernel. If a profile has more or fewer than were captured, they are spread evenly."""
    if len(captured) != len(kernels):
        return [captured[at * len(captured) // len(kernels)] for at in range(len(kernels))]
    captured_kinds, profiled_kinds = _kinds(label, captured, kernels)
    waiting: dict[object, list[int]] = defaultdict(list)  # Positions among the kernels.
    for at, kind in enumerate(profiled_kinds):
        waiting[kind].append(at)
    branches = label.attr("branches") or ()
    has_branches = len(set(branches)) > 1 and len(branches) == len(captured)
    # Until a branch has a kernel, the best guess at its stream is from those that only it has.
    owners: dict[object, set[int]] = defaultdict(set)
    for branch, kind in zip(branches, captured_kinds, strict=False):
        owners[kind].add(branch)
    streams = {min(own): kernels[waiting[kind][0]].stream for kind, own in owners.items() if len(own) == 1}
    ready_us: dict[int, float] = defaultdict(lambda: -inf)
    found: list[Node | None] = [None] * len(kernels)
    for number, (node, kind) in enumerate(zip(captured, captured_kinds, strict=True)):
        at = waiting[kind][0]
        if has_branches and not _communicates(node):  # NCCL has a stream of its own.
            branch = branches[number]
            kernel = kernels[at := _next_of(branch, ready_us[branch], streams, waiting[kind], kernels)]
            # A kernel's end may overlap the next one's start.
            streams[branch], ready_us[branch] = kernel.stream, kernel.start_us + kernel.duration_us / 2
        waiting[kind].remove(at)
        found[at] = node
    return found


def _kinds(
    label: Node, captured: list[Node | None], kernels: list[Kernel]
) -> tuple[list[object], list[object]]:
    """What tells kernels apart on both sides, since a graph's branches may run in any order."""
    names = {node.name for node in captured if node and is_kernel(node)}
    ways: list[tuple[list[object], list[object]]] = [
        (label.attr("kernels") or [], [fingerprint(each.name, each.grid) for each in kernels]),
        (
            [node.name if node and is_kernel(node) else _communicates(node) for node in captured],
            [each.name if each.name in names else is_transfer(each.name) for each in kernels],
        ),
    ]
    alike: list[object] = [None] * len(kernels)
    return next((pair for pair in ways if Counter(pair[0]) == Counter(pair[1])), (alike, alike))


def _next_of(
    branch: int, ready_us: float, streams: dict[int, int | None], alike: list[int], kernels: list[Kernel]
) -> int:
    """Of the first ones to start in time, that on the branch's stream, or else on no other branch's."""
    later = [at for at in alike if kernels[at].start_us > ready_us] or alike
    first = [
        at
        for at in later
        if kernels[at].start_us <= kernels[later[0]].start_us + kernels[later[0]].duration_us / 2
    ]
    return min(
        first,
        key=lambda at: (kernels[at].stream != streams.get(branch), kernels[at].stream in streams.values()),
    )


def _communicates(node: Node | None) -> bool:
    return any(each.name.startswith(_COLLECTIVES) for each in _lineage(node))
