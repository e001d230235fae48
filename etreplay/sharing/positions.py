"""Stand-ins for the indices of `select`, which are data in `table[token]` and in an embedding's backward.

The index shows again in the offset of the result, and of every view of that, so all of those move with it.
"""

from collections import Counter, defaultdict
from math import gcd
from typing import Any

from etreplay.graph.foreign_ops import worker_ops
from etreplay.graph.select import outline
from etreplay.operators.resolve import Operators
from etreplay.operators.traits import aten
from etreplay.recorded import TensorRef, extent, leaves, map_leaves, strides_of
from etreplay.trace.model import Node, Trace

_SELECT = "aten::select"
_TAKE_AN_INDEX = aten("select select_backward select_copy select_scatter")
_ALIGNMENT = 16  # In bytes. A GPU has other kernels for a tensor that is less aligned.


def move_selections(trace: Trace) -> set[Node]:
    """Changes the trace. Returns the nodes that got another index."""
    mover = _Mover(worker_ops(trace, [node for node in outline(trace).work if node.schema]))
    return {node for node in trace.nodes if mover.visit(node)}


class _Mover:
    def __init__(self, workers_ops: set[int]) -> None:
        self._operators, self._workers_ops = Operators(), workers_ops
        self._in_kernel: set[Node | None] = set()  # The calls inside these are never replayed by themselves.
        self._in_composite: set[Node | None] = set()  # The indices inside these follow from sizes.
        self._shifts: dict[tuple, int] = {}  # How far the latest view with each layout has moved.
        self._shifts_by_place: dict[tuple, int] = {}  # The same, in whichever storage.
        self._chosen: dict[tuple, dict[int, int]] = defaultdict(dict)
        self._counts: Counter[tuple] = Counter()

    def visit(self, node: Node) -> bool:
        self._note_place(node)
        shifts = {
            ref.storage: self._shifts.get(_layout(ref), 0) for ref in leaves(node.inputs, TensorRef)[::-1]
        }
        if any(shifts.values()):
            node.inputs = map_leaves(node.inputs, TensorRef, self._moved)
        has_moved = self._replace_index(node, shifts) if node.name in _TAKE_AN_INDEX else False
        if node.name == "aten::as_strided" and not (node.parent and node.parent.schema):
            has_moved = self._follow_view(node, shifts)
        if self._shifts or has_moved:
            is_selects_own = node.parent is not None and node.parent.name == _SELECT
            for ref in leaves(node.outputs, TensorRef) if not is_selects_own else ():
                self._shifts[_layout(ref)] = shift = max(shifts.get(ref.storage, 0), -ref.offset)
                if shift:
                    self._shifts_by_place[_place(ref)] = shift
            node.outputs = map_leaves(node.outputs, TensorRef, self._moved)
        if node.name == "aten::as_strided" and leaves(node.inputs[3:], int):
            # A profile has no results for the calls inside an op.
            node.inputs[3] = next((ref.offset for ref in leaves(node.outputs, TensorRef)), 0)
        return has_moved

    def _note_place(self, node: Node) -> None:
        if node.parent in self._in_kernel or node.id in self._workers_ops:
            self._in_kernel.add(node)
        elif node.name.startswith("aten::") and node.schema and node.name != _SELECT:
            operator = self._operators[node.schema]
            (self._in_composite if operator.composite or operator.view else self._in_kernel).add(node)
        elif node.parent in self._in_composite:
            self._in_composite.add(node)

    def _follow_view(self, node: Node, shifts: dict[int, int]) -> bool:
        """The backward of a write to a view takes the same view of the gradient, by its offset alone."""
        for whole, view in zip(leaves(node.inputs, TensorRef), leaves(node.outputs, TensorRef), strict=False):
            if shift := self._shifts_by_place.get(_place(view)):
                shifts[view.storage] = min(shift, max(extent(whole) - extent(view), 0))
                return True
        return False

    def _moved(self, ref: TensorRef) -> TensorRef:
        return ref._replace(offset=ref.offset + self._shifts.get(_layout(ref), 0))

    def _replace_index(self, node: Node, shifts: dict[int, int]) -> bool:
        """`shifts` says how far the views of each storage have moved, and changes."""
        in_kernel = node.parent in self._in_kernel or node.id in self._workers_ops
        whole = next(
            iter(leaves(node.outputs if node.name == "aten::select_backward" else node.inputs, TensorRef)),
            None,
        )
        dim, index = [None, None, *node.inputs][-2:]
        if (
            whole is None
            or type(dim) is not int
            or type(index) is not int
            or not -len(whole.shape) <= dim < len(whole.shape)
        ):
            return False
        size, stride = whole.shape[dim], strides_of(whole)[dim]
        if not -size <= index < size or (node.parent in self._in_composite and not in_kernel):
            return False
        index %= size
        if in_kernel:  # Not even which indices are equal may show, as that would be the text in a cipher.
            self._counts[size, stride] += 1
            new = self._counts[size, stride] % size
        else:
            new = self._renumbered(
                index, size, 0 if whole.device == "cpu" else stride * whole.itemsize, stride
            )
        if new != index:
            node.inputs[-1] = new
            if node.name == _SELECT:
                shifts[whole.storage] += (new - index) * stride
        return new != index

    def _renumbered(self, index: int, size: int, step_bytes: int, stride: int) -> int:
        """In order of first use, and one to one, so that a read still finds its write. The ends stay."""
        if index in (0, size - 1):
            return index
        period = _ALIGNMENT // gcd(step_bytes, _ALIGNMENT)
        chosen = self._chosen[size, stride, period, index % period]
        return chosen.setdefault(index, (index % period or period) + len(chosen) * period)


def _layout(ref: TensorRef) -> tuple[Any, ...]:
    return ref.storage, ref.offset, ref.shape, ref.strides


def _place(ref: TensorRef) -> tuple[Any, ...]:
    """Autograd drops the dimensions of size 1."""
    return ref.offset, *(pair for pair in zip(ref.shape, strides_of(ref), strict=True) if pair[0] != 1)
