"""Giving each call its arguments and results at the new size."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from etreplay.inference.fake_results import FakeResults
from etreplay.operators.resolve import Operator
from etreplay.operators.workspaces import workspace_bytes
from etreplay.recorded import TensorRef, leaves, map_leaves
from etreplay.resizing.alignment import AlignedCall, Numbers, Tensors
from etreplay.resizing.arguments import with_new_numbers
from etreplay.resizing.computed import Computed, computed_results
from etreplay.resizing.integers import Dimension, Integers, NoFitError, Shapes
from etreplay.resizing.polynomials import approximately, is_proportional, varies
from etreplay.resizing.scalars import resized_scalar


class Resized(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]


class Calls:
    """It takes calls in the order in which they ran, since each reads the results of those before it."""

    def __init__(self, integers: Integers, fakes: FakeResults) -> None:
        self._integers, self._fakes = integers, fakes
        self._latest: MutableMapping[tuple, TensorRef] = {}  # For each address and recorded layout.
        self._is_apart = False

    def apart(self) -> "Calls":
        """For calls that a replay does not make. What they produce has no bearing on the others."""
        other = Calls(self._integers, self._fakes)
        other._latest, other._is_apart = ChainMap({}, self._latest), True
        return other

    def resize(self, call: AlignedCall, operator: Operator | None) -> Resized:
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

        arguments, made = {_key(tensors): ref for tensors, ref in given}, []
        for tensors, known in zip(results, computed, strict=True):
            if known.shape is None and _key(tensors) in arguments:
                made.append(self._like(tensors, arguments[_key(tensors)]))
                continue
            if known.shape is None:
                known = Computed(self._uncomputed_shape(tensors, call, operator, inputs, shapes))
            elif any(isinstance(each[-1], float) for each in numbers):
                self._check_against_fit(tensors, known.shape, shapes)
            made.append(self._remembered(tensors, known, shapes))
        remaining = iter(made)
        outputs = map_leaves(call.outputs, Tensors, lambda _: next(remaining))
        return Resized(inputs, map_leaves(outputs, Numbers, self._scalar))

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
                "below 2. Choose a larger size"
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
        """Saved contents are dropped, and so is a range of values that is not the same in all."""
        recorded, numbers = tensors[-1], [ref.number for ref in tensors]
        return layout._replace(
            id=recorded.id,
            range=None if varies([ref.range for ref in tensors]) else recorded.range,
            data=None,
            number=self._scalar(numbers) if varies(numbers) else recorded.number,
        )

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
        if operator and shapes and tensors[-1].dtype == "uint8" and len(dimensions) == 1:
            formula = tuple(workspace_bytes(operator, node.inputs) for node in call.nodes)
            if formula == dimensions[0] and (nbytes := workspace_bytes(operator, inputs)):
                return (nbytes,)
        if operator and shapes and operator.dynamic_shape:
            return tuple(integers.estimate(series, shapes) for series in dimensions)
        is_workspace = operator and shapes and tensors[-1].dtype == "uint8" and len(dimensions) == 1
        if is_workspace and varies(dimensions[0]) and not is_proportional(dimensions[0], integers.sizes):
            integers.estimates += 1
            return (approximately(integers.sizes, dimensions[0], integers.size),)
        return self._fitted(dimensions, shapes)

    def _check_against_fit(self, tensors: Tensors, shape: tuple[int, ...], shapes: Shapes) -> None:
        """A float such as a scale factor is not fitted exactly, so the shape that it gives proves nothing."""
        if (fitted := self._fitted(tensors.dimensions, shapes)) != shape:
            raise NoFitError(
                f"takes a float that differs between the recordings, and would return {list(shape)} where "
                f"they suggest {list(fitted)}. Give it sizes in place of that float, and record again"
            )


def _key(tensors: Tensors) -> tuple:
    return tensors[-1].storage, tensors[-1].device, *((ref.offset, *ref[6:9]) for ref in tensors)


def _dimensions(tensors: Tensors, shape: tuple[int, ...]) -> list[Dimension]:
    return list(zip(tensors.dimensions, shape, strict=True))
