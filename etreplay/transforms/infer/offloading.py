"""Hooks that move saved tensors to the host. A profile shows their copies inside the op that saves them."""

from dataclasses import replace
from operator import attrgetter

from etreplay.operators import traits
from etreplay.trace.model import SCOPE_BACKWARD, Node, Trace


def lift_offloads(trace: Trace) -> None:
    """Make those copies ops of their own, after that op, since running it again does not make them."""
    if not any(map(reloads, trace.nodes)):
        return
    for node in [node for node in trace.nodes if node.schema and node.sequence >= 0]:
        if node.name in traits.TRANSFERS or node.name.startswith(traits.C10D):
            continue
        for before, child in zip([None, *node.children], list(node.children), strict=False):
            if _copies(child, "DtoH"):
                has_target = before and before.name in traits.ALLOCATES and child.name == traits.COPY_IN_PLACE
                for lifted in (before, child) if has_target and before else (child,):
                    _lift(lifted, trace)


def reloads(function: Node) -> bool:
    """Whether it is a backward function that begins by bringing its saved tensors back."""
    first = next((child for child in function.children if child.name != traits.DETACH), None)
    is_own_work = function.name.startswith(("ToCopy", "CopyBackwards"))
    return bool(function.scope == SCOPE_BACKWARD and first and not is_own_work and _copies(first, "HtoD"))


def _copies(node: Node, direction: str) -> bool:
    kernels = node.timing.kernels if node.timing and node.name in traits.TRANSFERS else ()
    return any(direction in kernel.name for kernel in kernels)


def _lift(node: Node, trace: Trace) -> None:
    own = set(node.timing.kernels if node.timing else ())
    outer = node.parent
    assert outer is not None
    outer.children.remove(node)
    while outer and outer.schema:
        if outer.timing and outer.timing.device_us:
            kept = tuple(kernel for kernel in outer.timing.kernels if kernel not in own)
            outer.timing = replace(outer.timing, kernels=kept, device_us=sum(k.duration_us for k in kept))
        outer = outer.parent
    node.parent, node.parent_id = outer, outer.id if outer else node.parent_id
    siblings = outer.children if outer else trace.roots
    siblings.append(node)
    siblings.sort(key=attrgetter("id"))
