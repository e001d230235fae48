"""The ops that run as the calls inside them, since those are a better guide than their own arguments."""

from collections.abc import Iterable

from etreplay.inference.overloads import Recovered
from etreplay.trace.kineto_arguments import shown_arguments
from etreplay.trace.model import PYTHON_LAYERS, Node, inner_ops

_TORCH_WRAPPERS = ("fsdp::", "_dtensor::")  # Only a process that has imported FSDP or DTensor knows them.


class Opening:
    def __init__(self, nodes: list[Node]) -> None:
        self._around_subclass = _ancestors(node for node in nodes if node.name in PYTHON_LAYERS)
        self._around_collective = _ancestors(node for node in nodes if node.name.startswith("c10d::"))

    def opens(self, node: Node, found: Recovered) -> bool:
        inner = inner_ops(node)
        if not inner or node.name.startswith("c10d::"):
            return False
        # A tensor subclass, such as DTensor, shows shapes of its own and calls ops on what it wraps.
        if node in self._around_subclass and (found.is_composite or node.children[-1].name in PYTHON_LAYERS):
            return True
        if node in self._around_collective or node.name.startswith(_TORCH_WRAPPERS):
            return True
        if node.name.startswith("_c10d_functional"):
            return False
        if node.name == "aten::pad" and inner[0].name == "aten::constant_pad_nd":
            return False  # Its mode is the default.
        if found.is_known:
            return found.is_composite and (found.operator is None or bool(found.missing or found.assumed))
        kernels = set(node.timing.kernels) if node.timing else set()
        return bool(kernels) and kernels == {each for op in inner if op.timing for each in op.timing.kernels}


def redispatches(node: Node) -> bool:
    """Autocast casts an op's inputs and calls it again."""
    if not node.children:
        return False
    *casts, last = node.children
    if last.name != node.name or any(each.name != "aten::to" for each in casts):
        return False
    return bool(casts) or len(shown_arguments(last)) == len(shown_arguments(node))


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        while node.parent and node.parent not in found:
            found.add(node := node.parent)
    return found
