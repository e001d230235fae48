"""Giving each call its arguments and results at the new size."""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from etreplay.core.recorded import Opaque, TensorRef, layout_text, leaves, map_leaves
from etreplay.core.text import excerpt
from etreplay.operators.resolve import Operator
from etreplay.operators.workspaces import workspace_bytes
from etreplay.trace.kineto.arguments import Layout
from etreplay.trace.model import Node
from etreplay.transforms.infer.results import Argument, FakeResults, Returned
from etreplay.transforms.resize.alignment import AlignedCall, Numbers, Tensors
from etreplay.transforms.resize.arguments import check_count, check_limits, resized_scalar, with_new_numbers
from etreplay.transforms.resize.integers import Dimension, Integers, NoFitError, Shapes
from etreplay.transforms.resize.polynomials import (
    LARGEST_OFFSET,
    approximately,
    is_proportional,
    offset_from,
    varies,
)

_FEWEST_POSITIONS = 8  # Below this, a few labels may well reach as high as the size by chance.
_ANOTHER_PATH = "Record at sizes nearer to it, if the model can take it"


class ResizedCall(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]
    attrs: dict[str, Any]  # Those that changed.


class Computed(NamedTuple):
    """A part is None if fake tensors get it wrong at the recorded size, since they cannot be trusted then."""

    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    offset: int | None = None


class Calls:
    """It takes calls in the order in which they ran, since each reads the results of those before it."""

    def __init__(self, integers: Integers, fakes: FakeResults) -> None:
        self._integers, self._fakes = integers, fakes
        self._latest: MutableMapping[tuple, TensorRef] = {}  # For each address and recorded layout.
        self._is_apart = False

    def apart(self) -> "Calls":
        """A copy for calls that a replay does not make, whose results have no bearing on the others."""
        other = Calls(self._integers, self._fakes)
        other._latest, other._is_apart = ChainMap({}, self._latest), True
        return other

    def resize(self, call: AlignedCall, operator: Operator | None) -> ResizedCall:
        """Raises NoFitError. `operator` is None for a label."""
        inputs = map_leaves(call.inputs, Tensors, self._argument)
        given = list(zip(leaves(call.inputs, Tensors), leaves(inputs, TensorRef), strict=True))
        numbers, results = leaves(inputs, Numbers), leaves(call.outputs, Tensors)
        has_changed = bool(numbers) or any(tensors[-1][2:9] != ref[2:9] for tensors, ref in given)
        shapes = [_dimensions(tensors, ref.shape) for tensors, ref in given] if has_changed else []
        if numbers:
            inputs = with_new_numbers(call, operator, inputs, shapes, self._integers)
        computed = [Computed()] * len(results)
        if operator and has_changed:
            computed = computed_results(self._fakes, operator, call.node, inputs)
            if not self._is_apart:
                check_limits(call, inputs)
                check_count(call, self._integers)

        arguments, made = {_key(tensors): ref for tensors, ref in given}, []
        for tensors, known in zip(results, computed, strict=True):
            if known.shape is None and _key(tensors) in arguments:
                made.append(self._like(tensors, arguments[_key(tensors)]))
                continue
            if known.shape is None:
                known = Computed(self._uncomputed_shape(tensors, call, operator, inputs, shapes))
            elif any(isinstance(each[-1], float) for each in numbers):
                self._check_against_fit(tensors, known.shape, shapes)
            else:
                _check_constants(tensors, known.shape)
            made.append(self._remembered(tensors, known, shapes))
        remaining = iter(made)
        outputs = map_leaves(call.outputs, Tensors, lambda _: next(remaining))
        comm_sizes = tuple(node.attr("comm_size") or 0 for node in call.nodes)
        attrs = {"comm_size": self._integers.value(comm_sizes)} if varies(comm_sizes) else {}
        return ResizedCall(inputs, map_leaves(outputs, Numbers, self._scalar), attrs)

    def _argument(self, tensors: Tensors) -> TensorRef:
        if latest := self._latest.get(_key(tensors)):
            return self._like(tensors, latest)
        return self._remembered(tensors, Computed(self._fitted(tensors.dimensions, ())), ())

    def _remembered(self, tensors: Tensors, known: Computed, shapes: Shapes) -> TensorRef:
        """The new tensor, with whatever is not known of it fitted."""
        assert known.shape is not None
        recorded, own = tensors[-1], [_dimensions(tensors, known.shape)]
        if any(value < 2 <= min(series) for series, value in own[0]):
            raise NoFitError(
                f"would have the shape {list(known.shape)}, and torch takes other paths for a dimension "
                "below 2. Choose a size nearer to the recorded ones"
            )
        if not self._is_apart:
            self._integers.known.add(own[0])
        strides, offset, numel = known.strides, known.offset, prod(known.shape)
        if strides is None and all(ref.strides is not None for ref in tensors):
            strides = self._fitted(list(zip(*(ref.strides or () for ref in tensors), strict=True)), own)
        if offset is None:
            offset = recorded.offset  # It need not follow the size, as for a batch from within a dataset.
            with suppress(NoFitError):
                offset = self._integers.value(tuple(ref.offset for ref in tensors), [*own, *shapes])
        if recorded.numel != prod(recorded.shape):
            numel = self._integers.value(tuple(ref.numel for ref in tensors), own)
        layout = recorded._replace(offset=offset, numel=numel, shape=known.shape, strides=strides)
        self._latest[_key(tensors)] = layout
        return self._like(tensors, layout)

    def _like(self, tensors: Tensors, layout: TensorRef) -> TensorRef:
        """Saved contents are dropped."""
        recorded, numbers = tensors[-1], [ref.number for ref in tensors]
        return layout._replace(
            id=recorded.id,
            range=self._range(tensors),
            data=None,
            number=self._scalar(numbers) if varies(numbers) else recorded.number,
        )

    def _range(self, tensors: Tensors) -> tuple[int, int] | None:
        """The new range of values: the recorded one if all agree, or that of positions at the new size."""
        ranges, sizes = [ref.range for ref in tensors if ref.range], self._integers.sizes
        if len(ranges) < len(tensors) or not varies(ranges):
            return ranges[-1] if len(ranges) == len(tensors) else None
        ends, is_telling = [], sizes[0 if len(sizes) == 2 else -1] >= _FEWEST_POSITIONS
        for series in zip(*ranges, strict=True):
            offset = offset_from(series, sizes)
            if not varies(series):
                ends.append(series[0])
            elif offset is not None and abs(offset) <= LARGEST_OFFSET and is_telling:
                ends.append(self._integers.size + offset)
        return (ends[0], ends[1]) if len(ends) == 2 and ends[0] <= ends[1] else None

    def _scalar(self, values: Sequence[Any]) -> Any:
        return resized_scalar(tuple(values), self._integers)

    def _fitted(self, recorded: list[tuple[int, ...]], shapes: Shapes) -> tuple[int, ...]:
        return tuple(self._integers.value(series, shapes) for series in recorded)

    def _uncomputed_shape(
        self,
        tensors: Tensors,
        call: AlignedCall,
        operator: Operator | None,
        inputs: list[Any],
        shapes: Shapes,
    ) -> tuple[int, ...]:
        integers, dimensions = self._integers, tensors.dimensions
        if not (operator and shapes):
            return self._fitted(dimensions, shapes)
        if operator.dynamic_shape:
            return tuple(integers.estimate(series, shapes) for series in dimensions)
        if tensors[-1].dtype == "uint8" and len(dimensions) == 1:  # A library's workspace.
            [recorded] = dimensions
            formula = tuple(workspace_bytes(operator, node.inputs) for node in call.nodes)
            if formula == recorded and (nbytes := workspace_bytes(operator, inputs)):
                return (nbytes,)
            if varies(recorded) and not is_proportional(recorded, integers.sizes):
                integers.estimates += 1
                return (approximately(integers.sizes, recorded, integers.size),)
        return self._fitted(dimensions, shapes)

    def _check_against_fit(self, tensors: Tensors, shape: tuple[int, ...], shapes: Shapes) -> None:
        """A float such as a scale factor is not fitted exactly, so the shape that it gives proves nothing."""
        if (fitted := self._fitted(tensors.dimensions, shapes)) != shape:
            raise NoFitError(
                f"takes a float that differs between the recordings, and would return {list(shape)} where "
                f"they suggest {list(fitted)}. Give it sizes in place of that float, and record again"
            )


def _check_constants(tensors: Tensors, shape: tuple[int, ...]) -> None:
    """Later ops may repeat such a dimension as a number, and nothing would tell that from a constant."""
    for series, value in _dimensions(tensors, shape):
        if not varies(series) and value != series[0]:
            raise NoFitError(
                f"would have a dimension of {value:,} that is {series[0]:,} in all recordings. Record at "
                "sizes that lie further apart, so that it differs between them"
            )


def _key(tensors: Tensors) -> tuple:
    return tensors[-1].storage, tensors[-1].device, *((ref.offset, *ref[6:9]) for ref in tensors)


def _dimensions(tensors: Tensors, shape: tuple[int, ...]) -> list[Dimension]:
    return list(zip(tensors.dimensions, shape, strict=True))


def computed_results(fakes: FakeResults, operator: Operator, node: Node, inputs: list[Any]) -> list[Computed]:
    """The new layout of each tensor that `node` returned. Raises NoFitError if the op refuses."""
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
