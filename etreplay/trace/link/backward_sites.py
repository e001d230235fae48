"""Giving each op of a backward pass the module and the source line of its forward op."""

from bisect import bisect_right
from collections import defaultdict

from etreplay.core.recorded import NO_SITE, CallSite
from etreplay.trace.model import EVALUATE_LABEL, SCOPE_BACKWARD, Node, Trace


def add_backward_sites(trace: Trace) -> None:
    if all(node.site is NO_SITE for node in trace.nodes):
        return
    forward = _ForwardOps()
    # For each node within backward: its innermost backward function, and the site at which that was run.
    within: dict[Node | None, tuple[Node, CallSite]] = {}
    previous = NO_SITE
    for node in trace.nodes:
        function, caller = within.get(node.parent, (None, NO_SITE))
        if _starts_backward_function(node):
            within[node] = node, node.site
            # Accumulating a gradient has no forward op, and runs right after the function that computed it.
            node.site = previous = forward.site(_sequence(node), function) or previous
            continue
        if function:
            within[node] = function, caller
            # Otherwise Inductor has told its site, or a checkpoint is running it again.
            if node.site.compiled <= caller.compiled and node.site.module in (None, caller.module):
                node.site = function.site
            elif function.site.compiled:
                node.site = node.site._replace(compiled=True)
        if node.sequence >= 0 and node.scope != SCOPE_BACKWARD:
            forward.add(node, function)


def _starts_backward_function(node: Node) -> bool:
    """Old releases put no label of the engine's around the function's own."""
    is_wrapped = node.parent is not None and node.parent.name.startswith(EVALUATE_LABEL)
    return node.name.startswith(EVALUATE_LABEL) or (node.scope == SCOPE_BACKWARD and not is_wrapped)


def _sequence(function: Node) -> int:
    return max(each.sequence for each in (function, *function.children[:1]))


class _ForwardOps:
    """Sites by autograd's sequence number. The last op that shows a number is the one that used it up.

    Each thread counts for itself, and on a GPU backward has its own. So ops are kept apart by the backward
    function that ran them, if any did.
    """

    def __init__(self) -> None:
        self._sites: dict[Node | None, dict[int, CallSite]] = defaultdict(dict)
        self._in_backward: dict[int, CallSite] = {}
        self._sorted: list[int] = []

    def add(self, node: Node, function: Node | None) -> None:
        self._sites[function][node.sequence] = node.site
        if function:
            self._in_backward[node.sequence] = node.site

    def site(self, sequence: int, outer_function: Node | None) -> CallSite | None:
        if sequence < 0:
            return None
        outside = self._sites[None]
        # The last are differentiated too, after `create_graph=True`.
        for sites in (self._sites[outer_function], outside, self._in_backward):
            if sequence in sites:
                return sites[sequence]
        # An op may use up several numbers, as a write to a view does.
        if len(self._sorted) != len(outside):
            self._sorted = sorted(outside)
        before = bisect_right(self._sorted, sequence)
        return outside[self._sorted[before - 1]] if before else NO_SITE
