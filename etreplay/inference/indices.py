"""The indices of advanced indexing. A profile leaves them out, but shows the calls that prepare them."""

from collections import defaultdict
from collections.abc import Mapping

from etreplay.inference.inner_calls import numbers_at
from etreplay.operators import traits
from etreplay.trace.kineto_arguments import Layout, shown_arguments, shown_tensors
from etreplay.trace.model import Node

_INDEXES = traits.aten("index index_put index_put_ _index_put_impl_")
_Calls = Mapping[str, list[Node]]  # By name, without the namespace.


def index_list(node: Node) -> list[Layout | None] | None:
    """With None for each dimension that is taken whole. None if the calls inside the op do not tell."""
    while node.children and node.children[-1].name in _INDEXES:
        node = node.children[-1]
    calls: dict[str, list[Node]] = defaultdict(list)
    for child in filter(shown_tensors, node.children):
        calls[child.name.removeprefix("aten::")].append(child)
    if calls["masked_fill_"]:  # One mask, and one value for all that it selects.
        return [*shown_tensors(calls["masked_fill_"][0])[1:2]] or None
    # A GPU that accumulates wraps each index around. Every other path reshapes each.
    indices = _first_tensors(calls["remainder"] or calls["reshape"])
    if not (indices and shown_tensors(node)) or any(each.dtype not in ("int32", "int64") for each in indices):
        return None
    target = shown_tensors(node)[0]
    first = _first_wrapped(calls, target) if calls["remainder"] else _first_restrided(calls, indices[0])
    if first is None:
        return None
    masks = _first_tensors(calls["nonzero"])
    if len(masks) == 1 and len(masks[0].shape) == len(indices):
        return [*[None] * first, masks[0]]
    expanded = [each for each in _first_tensors(calls["expand"]) if each.dtype == indices[0].dtype]
    if len(expanded) == len(indices):  # They were broadcast to one shape.
        indices = expanded
    # Indices that are not neighbours are first moved to the front.
    moved = [numbers_at(call, 1) for call in calls["permute"]]
    places = moved[0][: len(indices)] if moved else range(first, first + len(indices))
    by_place = dict(zip(places, indices, strict=False))
    fits = len(by_place) == len(indices) and max(by_place) < len(target.shape)
    return [by_place.get(place) for place in range(max(by_place) + 1)] if fits else None


def _first_tensors(calls: list[Node]) -> list[Layout]:
    return [shown_tensors(call)[0] for call in calls]


def _first_restrided(calls: _Calls, index: Layout) -> int | None:
    """The first indexed dimension. The target is viewed with the index's sizes there, and strides of 0."""
    view = next((call for call in calls["as_strided"] if numbers_at(call, 2)), None)
    sizes, strides = (numbers_at(view, 1), numbers_at(view, 2)) if view else ([], [])
    ends = ((start, start + len(index.shape)) for start in range(len(sizes)))
    return next((a for a, b in ends if sizes[a:b] == list(index.shape) and not any(strides[a:b])), None)


def _first_wrapped(calls: _Calls, target: Layout) -> int | None:
    """The first indexed dimension. Its index is wrapped by its size, and multiplied by its stride."""
    size, stride = (
        next((each.value for call in calls[name][:1] for each in shown_arguments(call)[1:2]), None)
        for name in ("remainder", "mul")
    )
    fitting = [at for at, each in enumerate(target.shape) if each == size]
    return next(
        (at for at in fitting if target.strides and target.strides[at] == stride), min(fitting, default=None)
    )
