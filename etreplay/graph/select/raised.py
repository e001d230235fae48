"""Giving a node to the op at which a checkpoint's recomputation stops, in a copy of the trace.

With `use_reentrant=False`, recomputing ends by raising an error once the last tensor that backward needs has
been saved. The op that saves it leaves no node. Most save only their inputs, and so never run. One that saves
a result, as layer norm does, has done all of its work by then. Its call in the forward pass shows that work.
"""

from bisect import insort
from copy import copy
from itertools import count
from operator import attrgetter
from typing import Any

from etreplay.core.errors import checked
from etreplay.core.recorded import TensorRef, map_leaves
from etreplay.graph.select.descent import tensors
from etreplay.operators.resolve import Operators
from etreplay.torch_private.dispatcher import saved_by_autograd
from etreplay.trace.model import SCOPE_BACKWARD, Node, Trace, walk
from etreplay.trace.nesting import is_displaced, ops_by_sequence

_by_id = attrgetter("id")


def with_raised_ops(trace: Trace) -> Trace:
    """The trace itself, unless a recomputation was stopped in it."""
    if not _stopped_backward_functions(trace):
        return trace
    trace = trace.copy()
    operators, by_id = Operators(), {node.id: node for node in trace.nodes}
    numbered = ops_by_sequence(trace)
    for label in _stopped_backward_functions(trace):
        # Backward starts with the op that was the last to save anything.
        forward = next((op for op in reversed(numbered[label.sequence]) if _is_backward_of(label, op)), None)
        if forward and saved_by_autograd(label.name) - {"self", *operators[forward.schema].names}:
            _restore(trace, label, forward, by_id)
    return checked(trace)


def _stopped_backward_functions(trace: Trace) -> list[Node]:
    return [
        node for node in trace.nodes if node.scope == SCOPE_BACKWARD and any(map(is_displaced, node.children))
    ]


def _is_backward_of(label: Node, op: Node) -> bool:
    """Whether the label is the op's backward function, as NativeLayerNormBackward0 is of layer norm."""
    name = op.name.partition("::")[2].removesuffix("_forward").replace("_", "")
    return op.id < label.id and label.name.lower().startswith(f"{name}backward")


def _restore(trace: Trace, label: Node, forward: Node, by_id: dict[int, Node]) -> None:
    gradients = {ref.storage for ref in tensors(label.inputs)}
    children = label.children
    readers = (
        at for at, each in enumerate(children) if gradients & {ref.storage for ref in tensors(each.inputs)}
    )
    end = next(readers, None)  # Where the backward op's own work begins.
    if end is None or not is_displaced(children[end]):
        return
    inside = _inner_ops(forward, [each for each in children[:end] if is_displaced(each)])
    first = (inside or children[end:])[0]
    number = next(each for each in count(first.id - 1, -1) if each not in by_id)
    if number < label.id:
        return

    node = by_id[number] = Node(number, forward.name, label.id, thread=label.thread, schema=forward.schema)
    node.parent, node.children, node.end_order = label, inside, (inside[-1] if inside else first).end_order
    recomputed = [each for child in children if child.id < number for each in walk([child])]
    again = {ref: _recomputed(ref, forward, trace, recomputed) for ref in tensors(forward.inputs)}
    node.inputs = _replaced(forward.inputs, again)
    known = gradients | {ref.storage for ref in again.values()}
    node.outputs = _replaced(forward.outputs, again | _results(forward, number, children[end:], known))
    node.attrs.update(forward.attrs)
    node.site = forward.site
    for each in inside:
        each.parent = node
    label.children = sorted([node, *(each for each in children if each not in inside)], key=_by_id)
    insort(trace.nodes, node, key=_by_id)
    _take_timing(trace, node)


def _inner_ops(forward: Node, candidates: list[Node]) -> list[Node]:
    """The candidates that repeat the forward op's inner calls, without the saving hook's own."""
    wanted, found = [child.name for child in forward.children], []
    for node in reversed(candidates):
        if wanted and node.name == wanted[-1]:
            wanted.pop()
            found.append(node)
    return found[::-1]


def _recomputed(ref: TensorRef, forward: Node, trace: Trace, recomputed: list[Node]) -> TensorRef:
    """The latest result of the same op and layout, or else the forward pass's own, such as a weight."""
    earlier = (node for node in reversed(trace.nodes) if node.id < forward.id and node.schema)
    producer = next(
        (node for node in earlier if any(each[:2] == ref[:2] for each in tensors(node.outputs))), None
    )
    same_op = (node for node in reversed(recomputed) if producer and node.name == producer.name)
    return next((each for node in same_op for each in tensors(node.outputs) if _alike(each, ref)), ref)


def _results(forward: Node, number: int, backward: list[Node], known: set[int]) -> dict[TensorRef, TensorRef]:
    """The saved results as backward reads them. The others get ids that no tensor has."""
    read = [ref for node in backward for ref in tensors(node.inputs)]
    given = {ref.storage for ref in tensors(forward.inputs)}
    results = {}
    for position, ref in enumerate(each for each in tensors(forward.outputs) if each.storage not in given):
        unused = -(number << 8) - position
        fitting = (each for each in read if _alike(each, ref) and each.storage not in known)
        results[ref] = next(fitting, ref._replace(id=unused, storage=unused))
        known = known | {results[ref].storage}
    return results


def _take_timing(trace: Trace, node: Node) -> None:
    """The profiler, unlike the observer, does keep a call that raised."""
    untraced = trace.baseline.untraced if trace.baseline else []
    calls = (each for each in untraced if each.node is node.parent and node.name in each.names)
    if call := next(calls, None):
        untraced.remove(call)
        inner = [child.timing for child in node.children if child.timing]
        kernels = sorted(
            (kernel for each in (call.timing, *inner) for kernel in each.kernels), key=attrgetter("start_us")
        )
        node.timing = copy(call.timing)
        node.timing.host_us += sum(each.host_us for each in inner)
        node.timing.kernels = tuple(kernels)
        if node.timing.device_us is not None:
            node.timing.device_us = sum(kernel.duration_us for kernel in kernels)


def _alike(one: TensorRef, other: TensorRef) -> bool:
    return (one.dtype, one.shape, one.strides) == (other.dtype, other.shape, other.strides)


def _replaced(arguments: list[Any], tensors: dict[TensorRef, TensorRef]) -> list[Any]:
    return map_leaves(arguments, TensorRef, lambda ref: tensors.get(ref, ref))
