"""Checking that recordings with the same ops differ in one size, and in the one that the user named."""

from collections.abc import Collection, Iterator

from etreplay.graph.memory import kinds_of_buffers
from etreplay.graph.model import Op, Value
from etreplay.recorded import layout_text, leaves
from etreplay.resizing.alignment import Alignment, Tensors
from etreplay.resizing.integers import listed
from etreplay.resizing.polynomials import Series, is_proportional, offset_from, through, varies
from etreplay.text import excerpt

_SPARE_POSITIONS = range(3)  # A table of positions may be made for the length, with a few rows to spare.


def check_one_size(aligned: Alignment, from_data: Collection[Series]) -> None:
    """Raises InputError with the first tensor that shows otherwise."""
    _check_sizes(aligned)
    kinds = kinds_of_buffers(aligned.graph)
    for op, value, tensors in _sources(aligned):
        growing = [series for series in tensors.dimensions if varies(series)]
        if not growing:
            continue
        if kinds[value.buffer] in ("parameters", "optimizer state"):
            if len(growing) > 1 or offset_from(growing[0], aligned.sizes) not in _SPARE_POSITIONS:
                raise aligned.difference(f"they are of different models: a weight {_seen(op, tensors)}")
        elif varies(growing):
            raise aligned.difference(f"they differ in more than one size: an input {_seen(op, tensors)}")
        elif growing[0] not in from_data and not _is_linear(growing[0], aligned.sizes):
            raise aligned.difference(
                f"an input {_seen(op, tensors)}, which does not follow the sizes {listed(aligned.sizes)}",
                "If nothing else was changed, record at one more size",
            )


def _check_sizes(aligned: Alignment) -> None:
    first = None
    for op, call in aligned.ops:
        for tensors in leaves([call.inputs, call.outputs], Tensors):
            for series in filter(varies, tensors.dimensions):
                if is_proportional(series, aligned.sizes):
                    return
                first = first or f"the first tensor that differs {_seen(op, tensors)}"
    raise aligned.difference(
        f"no dimension follows the sizes {listed(aligned.sizes)}: {first or 'all shapes are the same'}",
        "Give --sizes the size that each was recorded at, in their order",
    )


def _sources(aligned: Alignment) -> Iterator[tuple[Op, Value, Tensors]]:
    """The step's inputs, and the random tensors that it makes in their place."""
    for op, call in aligned.ops:
        recorded = {tensors[-1]: tensors for tensors in leaves([call.inputs, call.outputs], Tensors)}
        made_up = leaves(op.results, Value) if op.operator.random and not op.reads else []
        for value in (*(each for each in op.reads if each.buffer.producer is None), *made_up):
            if value.ref in recorded and value.producer in (None, op):
                yield op, value, recorded[value.ref]


def _is_linear(series: Series, sizes: Series) -> bool:
    if is_proportional(series, sizes) or offset_from(series, sizes) is not None:
        return True
    return len(sizes) > 2 and len(through(sizes, series)) < len(sizes)


def _seen(op: Op, tensors: Tensors) -> str:
    return f"is {excerpt(listed(list(map(layout_text, tensors))))} at {op.describe()}"
