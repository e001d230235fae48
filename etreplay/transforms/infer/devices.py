"""Where an op's tensors are, which a profile shows only by the kernels that the op launched."""

from typing import NamedTuple

from etreplay.operators import traits
from etreplay.trace.kineto.arguments import shown_tensors
from etreplay.trace.model import Node, inner_ops, walk
from etreplay.transforms.infer.inner_calls import redispatches
from etreplay.transforms.infer.overloads import Overloads

GPU = "cuda:0"


class Devices(NamedTuple):
    """None where the op does not show it, as a view does not."""

    first: str | None
    others: str | None
    result: str | None


ON_CPU, ON_GPU, UNKNOWN = Devices("cpu", "cpu", "cpu"), Devices(GPU, GPU, GPU), Devices(None, None, None)


def devices_in_gpu_profile(node: Node, overloads: Overloads) -> Devices:
    assert node.timing is not None
    kernels = [kernel for kernel in node.timing.kernels if kernel.stream is not None]
    if not kernels and node.timing.device_us is not None:
        return ON_CPU if _computes(node, overloads) else UNKNOWN
    copies = [kernel.name for kernel in kernels if "HtoD" in kernel.name or "DtoH" in kernel.name]
    if not (copies and node.name in traits.TRANSFERS):
        return ON_GPU
    source, target = ("cpu", GPU) if "HtoD" in copies[0] else (GPU, "cpu")
    return (
        Devices(target, source, target)
        if node.name in traits.COPIES_INTO_FIRST
        else Devices(source, target, target)
    )


def _computes(node: Node, overloads: Overloads) -> bool:
    """Whether it would have launched a kernel on a GPU."""
    pending = [node]
    while pending:
        node = pending.pop()
        operator = overloads.of(node).operator if node.schema else None
        if operator is None or operator.composite or redispatches(node):
            pending += inner_ops(node)
            continue
        touches_nothing = operator.view or operator.reshapes_in_place or node.name in traits.ONLY_METADATA
        is_empty = any(0 in each.shape for call in walk([node]) for each in shown_tensors(call))
        if node.name.startswith(traits.ATEN) and not (touches_nothing or is_empty):
            return True
    return False
