"""Giving the ops of a recorded CUDA graph the kernels that the profile shows for its launch."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

from etreplay.core.recorded import COMMUNICATION, Kernel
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
            launchers, fits = _launchers([by_id.get(id) for id in label.attr("launchers")], kernels)
            around = [[calls[each] for each in _lineage(node)] for node in launchers]
            copies, opened[id(launch)] = as_launched(list(calls.values()), around, kernels, launch)
            pairs |= {node: copies[call] for node, call in calls.items()}
            added[pairs[label].thread] += copies.values()
            fitted &= fits
    if not opened:
        return profile, True
    threads = [sorted([*calls, *added[calls[0].thread]], key=_START) for calls in profile.threads]
    every = [each for launch in profile.launches for each in opened.get(id(launch), [launch])]
    return replace(profile, threads=threads, launches=every), fitted


def _calls_of(label: Node) -> dict[Node, Call]:
    calls: dict[Node, Call] = {}
    for node in (node for node in walk(label.children) if node.attr("graph")):
        outer = calls.get(node.parent or node)
        calls[node] = Call(node.name, 0.0, 0.0, 0, None, node.scope == SCOPE_USER, None, outer=outer)
    return calls


def _lineage(node: Node | None) -> list[Node]:
    """Within its graph, the innermost first."""
    found = []
    while node and node.attr("graph"):
        found.append(node)
        node = node.parent
    return found


def _launchers(captured: list[Node | None], kernels: list[Kernel]) -> tuple[list[Node | None], bool]:
    """The node for each kernel. A graph's branches may run in any order, so names decide where they can.

    If a profile has more or fewer than were captured, they are spread over the nodes in order.
    """
    nodes: dict[str, list[Node | None]] = defaultdict(list)
    for node in captured:
        if node and is_kernel(node):
            nodes[node.name].append(node)
        else:
            nodes["nccl" * any(each.name.startswith(_COLLECTIVES) for each in _lineage(node))].append(node)
    positions: dict[str, list[int]] = defaultdict(list)
    for at, kernel in enumerate(kernels):
        kind = kernel.name if kernel.name in nodes else "nccl" * bool(COMMUNICATION.search(kernel.name))
        positions[kind].append(at)
    if {kind: len(own) for kind, own in nodes.items()} != {kind: len(own) for kind, own in positions.items()}:
        nodes, positions = {"": captured}, {"": list(range(len(kernels)))}
    found = {
        at: nodes[kind][number * len(nodes[kind]) // len(own)]
        for kind, own in positions.items()
        for number, at in enumerate(own)
    }
    return [found[at] for at in range(len(kernels))], len(captured) == len(kernels)
