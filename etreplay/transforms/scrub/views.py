"""Moving the views whose place may come from data. An offset shows it again in every view of such a view."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import gcd
from typing import Any

from etreplay.core.recorded import TensorRef, extent, leaves, map_leaves, rounded_up, strides_of
from etreplay.operators import traits
from etreplay.trace.model import Node
from etreplay.transforms.scrub.cuts import ALIGNMENT, cut_of, moved_to, new_starts
from etreplay.transforms.scrub.magnitudes import magnitude

_PADDINGS = [1 << power for power in range(10)]  # In elements, between the parts of a flat buffer.

_Layout = tuple[Any, ...]


def move_views(nodes: list[Node]) -> set[Node]:
    """Changes the nodes, and gives those that got another index."""
    mover, open_nodes = _Mover(new_starts(nodes), _in_flat_buffers(nodes)), defaultdict[int, list[Node]](list)
    for node in nodes:
        stack = open_nodes[node.thread]
        while stack and stack[-1] is not node.parent:
            mover.leave(stack.pop())
        mover.enter(node)
        stack.append(node)
    for stack in open_nodes.values():
        for node in reversed(stack):
            mover.leave(node)
    return mover.changed


class _Mover:
    def __init__(self, starts: dict[Node, int], flat: set[_Layout]) -> None:
        self.changed: set[Node] = set()
        self._starts, self._flat = starts, flat
        # How far each view has moved: by object, with the node that said so; by layout; and in any storage.
        self._objects: dict[_Layout, tuple[int, int]] = {}
        self._layouts: dict[_Layout, int] = {}
        self._places: dict[_Layout, int] = {}
        self._shifts: dict[Node, dict[int, int]] = {}  # For each open node, by storage.

    def enter(self, node: Node) -> None:
        given = leaves(node.inputs, TensorRef)
        shifts = self._shifts[node] = {ref.storage: self._shift(ref) for ref in reversed(given)}
        if any(ref.offset or shifts[ref.storage] for ref in given):
            node.inputs = map_leaves(node.inputs, TensorRef, lambda ref: _shifted(ref, self._shift(ref)))
        results, is_view = leaves(node.outputs, TensorRef), "Tensor(a" in node.schema
        if cut := cut_of(node):
            storage, start = cut.whole.storage, self._starts.get(node, cut.start)
            if cut.stride and (known := self._as_outer_call_has(node, results)) is not None:
                start = cut.start + (known - shifts.get(storage, 0)) // cut.stride
            if start != cut.start:
                node.inputs = moved_to(node, cut, start)
                self.changed.add(node)
                shifts[storage] = shifts.get(storage, 0) + (start - cut.start) * cut.stride * is_view
            for ref in results if is_view else ():
                self._note(ref, shifts.get(ref.storage, 0), node)
        elif node.name in traits.OFFSET_AT and leaves(node.inputs[traits.OFFSET_AT[node.name] :][:1], int):
            self._move_offset(node, given[:1], results if is_view else [])

    def leave(self, node: Node) -> None:
        """A call within it may have made its result."""
        shifts = self._shifts.pop(node)

        def moved(ref: TensorRef) -> TensorRef:
            if not (ref.offset or shifts.get(ref.storage) or _identity(ref) in self._objects):
                return ref
            shift, noted_by = self._objects.get(_identity(ref), (0, -1))
            if noted_by < node.id and self._as_outer_call_has(node, [ref]) is None:
                shift = shifts[ref.storage] if ref.storage in shifts else self._shift(ref)
                self._note(ref, shift, node)
            return _shifted(ref, shift)

        node.outputs = map_leaves(node.outputs, TensorRef, moved)

    def _move_offset(self, node: Node, whole: list[TensorRef], results: list[TensorRef]) -> None:
        position = traits.OFFSET_AT[node.name]
        offset, shift = node.inputs[position], self._as_outer_call_has(node, results)
        is_inner = node.parent is not None and node.parent.name.startswith(traits.ATEN)
        if shift is None and not (results and whole):
            shift = (0 if is_inner else magnitude(offset)) - offset
        elif shift is None:
            # The backward of a write to a view takes the same view of the gradient, by its offset alone.
            own = self._shifts[node][whole[0].storage] if is_inner else self._shift(results[0])
            shift = own if is_inner else self._places.get(_place(results[0]), own)
        for ref in results:
            self._note(ref, shift, node)
        if shift:
            node.inputs = [*node.inputs[:position], max(offset + shift, 0), *node.inputs[position + 1 :]]
            self.changed.add(node)

    def _as_outer_call_has(self, node: Node, results: list[TensorRef]) -> int | None:
        """`narrow` calls `slice`, which calls `as_strided`, and all return one tensor."""
        outer = node.parent
        while outer and results and outer.schema:
            shift, noted_by = self._objects.get(_identity(results[0]), (0, -1))
            if noted_by == outer.id:
                return shift
            outer = outer.parent
        return None

    def _note(self, ref: TensorRef, shift: int, node: Node) -> None:
        has_place = ref.offset or shift or _identity(ref) in self._objects
        if has_place and self._as_outer_call_has(node, [ref]) is None:
            self._objects[_identity(ref)] = shift, node.id
            if ref.offset:  # Many unrelated tensors have the same layout at 0.
                self._layouts[_layout(ref)] = self._places[_place(ref)] = shift

    def _shift(self, ref: TensorRef) -> int:
        layout = _layout(ref)
        if known := self._objects.get(_identity(ref)):
            return known[0]
        if not ref.offset or layout in self._layouts or layout in self._flat:
            return self._layouts.get(layout, 0)
        # It is older than the step. A lower offset is always within its storage.
        itemsize = ALIGNMENT if ref.device == "cpu" else ref.itemsize
        alignment = gcd(ref.offset * itemsize, ALIGNMENT) // max(itemsize, 1)
        is_aligned = alignment * itemsize == ALIGNMENT
        return (magnitude(ref.offset) | (0 if is_aligned else alignment)) - ref.offset


def _in_flat_buffers(nodes: list[Node]) -> set[_Layout]:
    """The views that lie side by side, as parameters do, and not as rows of a table that data has picked."""
    # In order of first use, for each life of a storage. Its id is an address, which later ones reuse.
    views: dict[tuple[int, int], dict[_Layout, TensorRef]] = defaultdict(dict)
    derived: set[tuple[_Layout, int]] = set()
    life = Counter[int]()
    for node in nodes:
        given, results = leaves(node.inputs, TensorRef), leaves(node.outputs, TensorRef)
        life.update({ref.storage for ref in results if not ref.offset} - {ref.storage for ref in given})
        is_placed = node.name in traits.OFFSET_AT and not (node.parent and node.parent.schema)
        for ref in given + results * is_placed:
            if (_layout(ref), life[ref.storage]) not in derived:
                views[ref.storage, life[ref.storage]].setdefault(_layout(ref), ref)
        derived.update((_layout(ref), life[ref.storage]) for ref in results if ref.offset and not is_placed)
    found: set[_Layout] = set()
    for own in views.values():
        order = {layout: position for position, layout in enumerate(own)}
        for run in list(_runs(list(own.values()))) if len(own) > 1 else ():
            uses = [order[_layout(ref)] for ref in run]
            is_in_order = not run[0].offset and uses in (sorted(uses), sorted(uses, reverse=True))
            # A batch's inputs and labels lie side by side too, but nothing at its table's start is used.
            follows_others = any(
                not ref.offset and extent(ref) <= run[1].offset + run[1].numel for ref in own.values()
            )
            if is_in_order or (follows_others and len({ref.numel for ref in run}) > 1):
                found.update(map(_layout, run))
    return found


def _runs(views: list[TensorRef]) -> Iterator[list[TensorRef]]:
    """Runs of views in which each begins where the one before it ends."""
    waiting: dict[int, list[TensorRef]] = {}  # By where a next one could begin.
    for ref in sorted(views, key=lambda each: (each.offset, -each.numel)):
        run = waiting.get(ref.offset)
        if run is None or ref.offset not in _ends(run[-1]):
            run = []
        elif len(run) == 1:
            yield run
        run.append(ref)
        waiting |= dict.fromkeys(_ends(ref), run)


def _ends(ref: TensorRef) -> set[int]:
    """Along each dimension that leaves room beside it."""
    steps = sorted(
        (stride, size) for size, stride in zip(ref.shape, strides_of(ref), strict=False) if size > 1
    )
    spans = [
        stride * size for (stride, size), (outer, _) in pairwise([*steps, (0, 0)]) if stride * size != outer
    ]
    return {rounded_up(ref.offset + span, padding) for span in spans or [1] for padding in _PADDINGS}


def _shifted(ref: TensorRef, shift: int) -> TensorRef:
    return ref._replace(offset=max(ref.offset + shift, 0))


def _layout(ref: TensorRef) -> _Layout:
    return ref.storage, ref.offset, ref.shape, ref.strides


def _identity(ref: TensorRef) -> _Layout:
    return ref.id, *_layout(ref)


def _place(ref: TensorRef) -> _Layout:
    """Autograd drops the dimensions of size 1."""
    return ref.offset, *(pair for pair in zip(ref.shape, strides_of(ref), strict=False) if pair[0] != 1)
