"""The ops that torch.compile runs while it compiles. Only a profiler makes it put labels around them."""

from bisect import bisect_left

from etreplay.graph.descent import subtree, tensors
from etreplay.trace.model import Node

COMPILED_CODE = ("Torch-Compiled Region", "## Call CompiledFxGraph")


def compile_time_ops(work: list[Node], labels: list[Node]) -> set[int]:
    """Compiling lasts from the first op on fake tensors to the start of the compiled code."""
    runs = [label for label in labels if label.name.startswith(COMPILED_CODE)]
    starts = [label.id for label in runs]
    stretches: dict[tuple[int, Node | None], list[Node]] = {}
    for node in filter(_lacks_data, work) if runs else ():
        stretches.setdefault((bisect_left(starts, node.id), node.parent), []).append(node)
    found: set[int] = set()
    for (following, parent), nodes in stretches.items():
        if any(map(_is_under_a_mode, nodes)):
            # Backward is compiled when it is first called, and may have no label of its own to start with.
            is_labelled = following < len(runs) and runs[following].parent is parent
            end = starts[following] if is_labelled else nodes[-1].id
            found.update(node.id for node in work if node.parent is parent and nodes[0].id <= node.id <= end)
    return found


def _lacks_data(node: Node) -> bool:
    """Fake tensors pass for real ones, but are computed as meta tensors, or have symbolic sizes."""
    inner = subtree(node) if _is_under_a_mode(node) else [node]
    refs = (ref for each in inner for ref in tensors([*each.inputs, *each.outputs]))
    return any(ref.device == "meta" or not (ref.device or ref.shape) for ref in refs)


def _is_under_a_mode(node: Node) -> bool:
    """Not one that a tensor subclass entered, as DTensor does to work out its shards."""
    layers = (each.name for each in subtree(node) if each.name in ("PythonDispatchMode", "PythonSubclass"))
    return next(layers, None) == "PythonDispatchMode"
