"""The results of a call at the new size, as fake tensors give them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from etreplay.inference.fake_results import Argument, FakeResults, Returned
from etreplay.operators.resolve import Operator
from etreplay.recorded import Opaque, TensorRef, layout_text, leaves, map_leaves
from etreplay.resizing.integers import NoFitError
from etreplay.text import excerpt
from etreplay.trace.kineto_arguments import Layout
from etreplay.trace.model import Node

_ANOTHER_PATH = "Record at sizes nearer to it, if the model can take it"


class Computed(NamedTuple):
    """A part is None if fake tensors get it wrong at the recorded size, since they cannot be trusted then."""

    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    offset: int | None = None


def computed_results(fakes: FakeResults, operator: Operator, node: Node, inputs: list[Any]) -> list[Computed]:
    """One for each tensor that `node` returned. Raises NoFitError if the op does not take `inputs`."""
    before = fakes.of(operator, _as_fake(node.inputs))
    if before is None:
        return [Computed()] * len(leaves(node.outputs, TensorRef))
    after = fakes.of(operator, _as_fake(inputs))
    if after is None:
        shapes = excerpt(", ".join(map(layout_text, leaves(inputs, TensorRef))))
        error = str(fakes.error(operator, _as_fake(inputs))).rstrip(".")
        raise NoFitError(f"cannot take {shapes or inputs}: {error}. {_ANOTHER_PATH}")
    arguments = list(zip(leaves(node.inputs, TensorRef), leaves(inputs, TensorRef), strict=True))
    return [_trusted(*each, arguments) for each in _paired(node.outputs, before, after)]


def _as_fake(arguments: list[Any]) -> list[Any]:
    def argument(ref: TensorRef) -> Argument:
        return Argument(Layout(ref.dtype, ref.shape, ref.strides or None), ref.device or "cpu")

    return map_leaves(map_leaves(arguments, Opaque, lambda _: None), TensorRef, argument)


def _paired(recorded: Any, before: Any, after: Any) -> Iterator[tuple[TensorRef, Any, Any]]:
    if type(recorded) is TensorRef:
        yield recorded, before, after
    elif type(recorded) is list:
        if type(before) is not list or len(before) != len(recorded):
            before = after = [None] * len(recorded)
        if len(after) != len(before):
            raise NoFitError(
                f"would return {len(after):,} tensors in place of {len(before):,}, so the step would have "
                "other ops. Choose a size that gives as many"
            )
        for each in zip(recorded, before, after, strict=True):
            yield from _paired(*each)


def _trusted(
    ref: TensorRef, before: Any, after: Any, arguments: list[tuple[TensorRef, TensorRef]]
) -> Computed:
    if type(before) is not Returned or type(after) is not Returned or before.layout.shape != ref.shape:
        return Computed()
    if before.base != after.base:
        raise NoFitError(f"would copy at one size, and return a view at the other. {_ANOTHER_PATH}")
    old_start, new_start = (0, 0) if before.base is None else (each.offset for each in arguments[before.base])
    return Computed(
        after.layout.shape,
        after.layout.strides if before.layout.strides == ref.strides else None,
        new_start + after.offset if old_start + before.offset == ref.offset else None,
    )
