"""An op's work, from its shapes: its FLOPs, the bytes that it must move, and whether it waits for the GPU."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod

from etreplay.core.errors import InputError
from etreplay.core.recorded import Packed, leaves
from etreplay.graph.model import WAIT, Op, Value
from etreplay.graph.select.descent import tensors
from etreplay.operators import traits
from etreplay.operators.flops import flops, formula_of
from etreplay.operators.resolve import Operators
from etreplay.trace.model import Node

_OPERATORS = Operators()  # Only for the names of recorded parameters, which no import changes.
_BLOCKING_COPIES = ("Memcpy DtoH", "Pageable")


def op_flops(op: Op) -> int | None:
    if op.only_aliases:
        return None
    own = flops(op.operator.name, op.call(), op.results)
    return own if own is not None else sum(_inner_flops(op.node)) or None


def _inner_flops(op: Node) -> Iterator[int]:
    pending = list(op.children)
    while pending:
        node, count = pending.pop(), None
        if node.schema and formula_of(node.name):
            with suppress(InputError):  # Its arguments are malformed, and no replay needs them.
                arguments = dict(zip(_OPERATORS[node.schema].names, node.inputs, strict=False))
                count = flops(node.name, arguments, node.outputs)
        if count is None:
            pending += node.children
        else:
            yield count


def bytes_moved(op: Op) -> int:
    """0 for an op that touches no contents, such as a view."""
    operator = op.operator
    if op.kind == WAIT or op.only_aliases or operator.reshapes_in_place or op.name in traits.ONLY_METADATA:
        return 0
    if op.name in traits.SPARSE_PARTS:
        return 0
    made = [value for value in leaves(op.results, Value) if op.allocates(value)]
    if op.name.startswith(traits.ATEN) and not (made or op.writes or operator.reads_on_host):
        return 0  # It returns views, or a fact such as a dtype.
    read = {value: _elements(value) for value in _read(op)}
    written = {value: value.numel for value in (*made, *op.writes)}
    for value, elements in _parts_touched(op, made).items():
        for side in (read, written):
            if value in side:
                side[value] = min(side[value], elements)
    tensors = sum(
        elements * value.ref.itemsize for side in (read, written) for value, elements in side.items()
    )
    return tensors + (sum(map(_packed_bytes, leaves(op.args, Packed))) if traits.QUANTISED in op.name else 0)


def _read(op: Op) -> list[Value]:
    if op.name in traits.IGNORES_FIRST_CONTENTS:
        return op.reads[1:]
    if op.name in traits.CASTS:  # A second tensor gives only its dtype and device.
        return op.reads[:1]
    if op.name not in traits.OVERWRITES_WHOLE and not op.operator.has_out:
        return op.reads
    unwritten = [each for position, each in enumerate(op.args) if position not in op.operator.written]
    return leaves(unwritten, Value)


def _elements(value: Value) -> int:
    """A broadcast dimension is in memory once."""
    if not value.numel or not value.strides or 0 not in value.strides:
        return value.numel
    return prod(size for size, stride in zip(value.shape, value.strides, strict=False) if stride)


def _parts_touched(op: Op, made: list[Value]) -> dict[Value, int]:
    """The arguments of which the op needs only a part, and how many elements that is."""
    if traits.LOOKS_UP_ROWS in op.name and not op.name.startswith(traits.ATEN):
        # A library's lookup, such as fbgemm's. Of its tables it touches at least as much as it returns.
        rows = op.reads[:1] if traits.BACKWARD in op.name else made
        tables = (value for value in op.reads if value.dtype not in ("int32", "int64"))
        return dict.fromkeys(tables, sum(value.numel for value in rows)) if rows else {}
    if op.name in traits.ADDS_IN_PLACE and any(not v.numel and 0 not in v.shape for v in op.reads):
        # A sparse update. The trace does not say of how many rows, and the whole table would drown all else.
        return {value: prod(value.shape[1:]) for value in op.writes}
    if op.name in traits.PICKS_FROM:
        whole, parts, width = op.call().get(traits.PICKS_FROM[op.name]), made[:1], 1
        if traits.NLL_LOSS in op.name:
            parts = leaves([op.call().get("target")], Value)
    elif op.name in traits.SUMS_ROWS:
        whole, parts = op.call().get("weight"), leaves([op.call().get("indices")], Value)
        width = prod(whole.shape[1:]) if type(whole) is Value else 1
    elif op.name in traits.WRITES_A_PART:
        whole, parts, width = (
            op.call().get("self"),
            leaves([op.call().get(traits.WRITES_A_PART[op.name])], Value),
            1,
        )
        if parts and not parts[0].shape:  # One value for all the places, of which there may be any number.
            return {}
    else:
        return {}
    return {whole: parts[0].numel * width} if type(whole) is Value and parts else {}


def _packed_bytes(weights: Packed) -> int:
    """An embedding table is left out, since only a few of its rows are read."""
    shape = weights.shape
    elements = shape[0] * sum(shape[1:]) if weights.kind == "cell" and shape else prod(shape)
    return 0 if weights.kind == "embedding" else elements * (2 if weights.dtype == "float16" else 1)


def why_it_may_synchronise(op: Op) -> str | None:
    """If it runs on a GPU, wherever it was recorded. In doubt it may, which only keeps it out of a graph."""
    if op.operator.reads_on_host:
        return "it reads a value back to the host"
    if _shape_depends_on_data(op):
        return "the shape of its result, or of a mask's selection, depends on data"
    copied = op.kernels and any(mark in kernel.name for kernel in op.kernels for mark in _BLOCKING_COPIES)
    if op.name in traits.SYNCHRONISES or copied or (op.node.children and _reads_back_inside(op)):
        return "it makes the host wait for the GPU"
    return None


def synchronised(op: Op) -> bool:
    """Whether the op made the original's host wait for its GPU.

    It asks no profile, so that a trace gives one answer with a profile or without.
    """
    if op.collective or not op.uses_gpu:
        return False
    if op.operator.reads_on_host or op.name in traits.SYNCHRONISES or _reads_back_inside(op):
        return True
    if op.name in traits.TRANSFERS:
        crosses = {value.ref.device == "cpu" for value in op.tensors if value.numel} == {True, False}
        return crosses and not op.call().get("non_blocking")
    # One number written under a mask needs no count of the places.
    fills = any(inner.name == traits.MASKED_FILL_IN_PLACE for inner in op.inner_calls)
    return (_shape_depends_on_data(op) and not fills) or any(map(_is_blocking_copy, op.inner_calls))


def _is_blocking_copy(node: Node) -> bool:
    if node.name != traits.COPY_IN_PLACE:
        return False
    crosses = {ref.device == "cpu" for ref in tensors(node.inputs) if ref.numel} == {True, False}
    return crosses and node.inputs[-1] is not True  # The last argument is `non_blocking`.


def _shape_depends_on_data(op: Op) -> bool:
    if op.name in traits.TAKES_MASKS:
        return any(index.dtype in ("bool", "uint8") for index in leaves([op.call().get("indices")], Value))
    if op.name == traits.ONE_HOT:
        return op.call().get("num_classes", -1) in (-1, None)
    if op.name == traits.REPEAT_INTERLEAVE:
        call = op.call()
        return type(call.get("repeats")) is Value and call.get("output_size") is None
    return op.operator.dynamic_shape or (op.name == traits.WHERE and len(op.args) == 1)


def _reads_back_inside(op: Op) -> bool:
    reads = (inner for inner in op.inner_calls if inner.name in traits.READS_BACK)
    return any(ref.device != "cpu" for inner in reads for ref in tensors(inner.inputs))


def uses_contents(op: Op) -> bool:
    if op.name == traits.LIFT_FRESH:
        return True
    return not (op.only_aliases or op.operator.reshapes_in_place or op.name in traits.IGNORES_FIRST_CONTENTS)
