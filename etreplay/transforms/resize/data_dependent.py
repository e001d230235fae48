"""Finding the integers of a step that depend on the contents of its tensors."""

from collections.abc import Iterator

from etreplay.core.recorded import leaves
from etreplay.graph.model import Op
from etreplay.operators import rules
from etreplay.operators.domains import Lengths, Offsets
from etreplay.transforms.resize.alignment import Alignment, Numbers
from etreplay.transforms.resize.polynomials import Series, is_proportional


def integers_from_data(aligned: Alignment) -> set[Series]:
    """What was read back from a tensor, and how many items were divided into bags of uneven length."""
    found: set[Series] = set()
    for ops, call in zip(zip(*(g.ops for g in aligned.graphs), strict=True), aligned.calls, strict=True):
        if ops[-1].operator.reads_on_host:
            found.update(tuple(each) for each in leaves(call.outputs, Numbers) if type(each[0]) is int)
        found.update(zip(*map(_totals, ops), strict=False))
    return {series for series in found if not is_proportional(series, aligned.sizes)}


def _totals(op: Op) -> Iterator[int]:
    rule = rules.input_rule(op.operator.name, op.operator.overload_name)
    try:
        needs = rule(op.call()) if rule else {}
    except Exception:  # A rule that does not suit the call. A replay says so.
        return
    yield from (need.total for need in needs.values() if isinstance(need, Offsets | Lengths))
