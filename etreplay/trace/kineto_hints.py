"""What a Kineto profile leaves out of a call, worked out from the calls and kernels inside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from etreplay.trace.kineto_arguments import NUMBERS, TENSOR, Shape, Shown
from etreplay.trace.model import Node

Arguments = Mapping[int, list[Shown] | None]  # By node id.
GPU = "cuda:0"
_CONVERTS = ("aten::to", "aten::_to_copy")


def within(node: Node) -> Iterator[Node]:
    """In start order."""
    pending = node.children[::-1]
    while pending:
        inner = pending.pop()
        yield inner
        pending += inner.children[::-1]


def tensors_of(shown: list[Shown] | None) -> list[Shape]:
    return [argument.value for argument in shown or () if argument.kind == TENSOR and argument.value]


def index_list(node: Node, arguments: Arguments) -> list[Shape | None] | None:
    """The indices of advanced indexing, which reshapes each and restrides the tensor with zeros for them."""
    while len(node.children) == 1 and "index" in node.children[0].name:
        node = node.children[0]
    calls: dict[str, list[list[Shown]]] = {}
    for child in node.children:
        if tensors_of(shown := arguments[child.id]):
            calls.setdefault(child.name, []).append(shown or [])
    indices = [shown[0].value for shown in calls.get("aten::reshape", ())]
    restrided = [shown for shown in calls.get("aten::as_strided", ()) if _numbers(shown, 2)]
    if not indices or not restrided or any(index.dtype not in ("int32", "int64") for index in indices):
        return None
    sizes, strides, wanted = _numbers(restrided[0], 1), _numbers(restrided[0], 2), list(indices[0].sizes)
    ends = ((start, start + len(wanted)) for start in range(len(sizes)))
    first = next((a for a, b in ends if sizes[a:b] == wanted and not any(strides[a:b])), None)
    if first is None:
        return None
    masks = [shown[0].value for shown in calls.get("aten::nonzero", ())]
    if len(masks) == 1 and len(masks[0].sizes) == len(indices):
        return [*[None] * first, masks[0]]
    # Indices that are not neighbours are first moved to the front.
    moved = [_numbers(shown, 1) for shown in calls.get("aten::permute", ())]
    places = moved[0][: len(indices)] if moved else range(first, first + len(indices))
    by_place = dict(zip(places, indices, strict=False))
    fits = len(by_place) == len(indices) and max(by_place) < len(restrided[0][0].value.sizes)
    return [by_place.get(place) for place in range(max(by_place) + 1)] if fits else None


def true_elements(node: Node, arguments: Arguments) -> int | None:
    """How many a `nonzero` or `masked_select` found, from the size that it gave its result."""
    for inner in within(node):
        shown = arguments[inner.id] or []
        if inner.name == "aten::resize_" and len(sizes := _numbers(shown, 1)) == 1:
            return sizes[0]
    # Whoever asked goes on to take the columns apart.
    siblings = node.parent.children if node.parent and node.parent.schema else []
    for later in siblings[siblings.index(node) + 1 :] if siblings else ():
        for shape in tensors_of(arguments[later.id]):
            if shape.dtype == "int64" and len(shape.sizes) == 2:
                return shape.sizes[0]
    return None


def devices(node: Node, is_view: bool, used_gpu: bool) -> tuple[str, str, str]:
    """Of the first tensor, of the others, and of a device argument."""
    kernels = node.timing.kernels if node.timing else ()
    if not used_gpu:
        return "cpu", "cpu", "cpu"
    copies = [kernel.name for kernel in kernels if "HtoD" in kernel.name or "DtoH" in kernel.name]
    if copies and (node.name == "aten::copy_" or node.name in _CONVERTS):
        source, target = ("cpu", GPU) if "HtoD" in copies[0] else (GPU, "cpu")
        return (target, source, target) if node.name == "aten::copy_" else (source, target, target)
    device = GPU if kernels or is_view else "cpu"
    return device, device, device


def _numbers(shown: list[Shown], position: int) -> list[int]:
    argument = shown[position] if position < len(shown) else None
    numbers = argument.value or [] if argument and argument.kind == NUMBERS else []
    return numbers if all(type(number) is int and number >= 0 for number in numbers) else []
