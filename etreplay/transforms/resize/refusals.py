"""What shapes alone would let through: recordings that differ in a second size, and a model's own limits."""

from collections.abc import Collection, Iterator
from typing import Any

from etreplay.core.dtypes import is_inexact
from etreplay.core.recorded import layout_text, leaves
from etreplay.core.text import excerpt
from etreplay.graph.allocations import kinds_of_buffers
from etreplay.graph.model import Buffer, Graph, Number, Op, Value
from etreplay.operators import traits
from etreplay.operators.domains import Between
from etreplay.operators.resolve import Operators
from etreplay.program.lowering.arguments import UnusableError
from etreplay.program.lowering.needs import needs_of
from etreplay.transforms.resize.alignment import Alignment, Tensors
from etreplay.transforms.resize.integers import LARGER_TABLE, listed
from etreplay.transforms.resize.polynomials import Series, is_proportional, offset_from, through, varies

_MASK_ALIGNMENT = 8  # Elements.
_SPARE_POSITIONS = range(3)  # A table of positions may be made for the length, with a few rows to spare.


def first_limit(recorded: Graph, resized: Graph) -> tuple[Op, str] | None:
    """The first op that only the new size oversteps, and a sentence's end that says how."""
    before = dict(_overruns(recorded))  # The bounds are loose there, since the original did run.
    overruns = dict(_overruns(resized))
    for old, op in zip(recorded.ops, resized.ops, strict=True):
        problem = None if old.id in before else overruns.get(op.id)
        if problem := problem or _misaligned_mask(old, op):
            return op, problem
    return None


def _overruns(graph: Graph) -> Iterator[tuple[int, str]]:
    """Positions that the step counts up or is given, and looks up in a table that has too few."""
    highest: dict[Buffer, float] = {}
    operators = Operators()
    for op in graph.ops:
        for value, saved in (op.saved or {}).items():
            if saved.range and value.buffer.producer is None:
                highest[value.buffer] = saved.range[1]
        for value, bound in _bounds(op, operators) if any(v.buffer in highest for v in op.reads) else ():
            if (index := highest.get(value.buffer, 0)) > bound:
                yield (
                    op.id,
                    f"would look up position {index:,.0f} in a table of {bound + 1:,}. {LARGER_TABLE}",
                )
        found = _highest(op, highest)
        for value in (*op.writes, *filter(op.allocates, leaves(op.results, Value))):
            highest.pop(value.buffer, None)
            if found is not None:
                highest[value.buffer] = found


def _bounds(op: Op, operators: Operators) -> list[tuple[Value, float]]:
    try:
        needs = needs_of(op, operators)
    except UnusableError:
        return []
    return [
        (value, need.high)
        for value, need in needs
        if isinstance(need, Between) and need.high is not None and not is_inexact(value.dtype)
    ]


def _highest(op: Op, highest: dict[Buffer, float]) -> float | None:
    """The largest element of its result, if that is made of positions."""

    def of(argument: Any) -> float | None:
        if type(argument) is Value:
            return highest.get(argument.buffer, 1 if argument.dtype == "bool" else None)
        number = argument.value if type(argument) is Number else argument
        return number if isinstance(number, int | float) else None

    call, name = op.call(), traits.base_name(op.name)
    own, other = of(call.get("self")), of(call.get("other"))
    if name == "arange" and (end := of(call.get("end"))) is not None:
        return end - (of(call.get("step")) or 1) if end > (of(call.get("start")) or 0) else None
    if name == "cumsum" and call["self"].shape and not is_inexact(call["self"].dtype):
        # Programs count the tokens in a mask so. One that is an input has no known values.
        return call["self"].shape[call["dim"]] * (1 if own is None else own)
    if op.name in traits.COPIES_FROM:
        sources = leaves([call.get(each) for each in traits.COPIES_FROM[op.name]], Value)
        return max((found for each in sources if (found := of(each)) is not None), default=None)
    if own is None or other is None:
        return None
    if name == "sub" and type(call["other"]) is not Value:
        return own - other
    return own + other if name == "add" else own * other if name == "mul" and other >= 0 else None


def _misaligned_mask(old: Op, op: Op) -> str | None:
    def is_aligned(call: Op) -> bool:
        mask = call.call().get("attn_bias")
        return type(mask) is not Value or not any(
            each % _MASK_ALIGNMENT for each in (mask.strides or ())[:-1]
        )

    if traits.EFFICIENT_ATTENTION in op.name and is_aligned(old) and not is_aligned(op):
        return (
            "would have a mask that torch pads with other ops. Choose a size that leaves the same remainder "
            f"as the recorded ones when divided by {_MASK_ALIGNMENT}"
        )
    return None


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
