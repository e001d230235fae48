"""The tensors that a call returns: new ones, views of its arguments, or those arguments themselves."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import replace
from typing import Any

from etreplay.core.recorded import leaves, map_leaves
from etreplay.operators import traits
from etreplay.operators.resolve import Operator
from etreplay.trace.kineto.arguments import Layout
from etreplay.trace.model import Block, Node
from etreplay.transforms.infer.fake_results import Argument, FakeResults, Returned
from etreplay.transforms.infer.inner_calls import true_elements
from etreplay.transforms.infer.tensors import Storage, Tensor

_CHOOSES_STRIDES = re.compile("conv|attention|rnn|(layer_norm|softmax)_backward")
_MASKS = ("bool", "uint8")


class Results:
    def __init__(self, default_device: str, blocks: list[Block], assumed: Counter[str]) -> None:
        self._default_device, self._blocks, self._assumed = default_device, blocks, assumed
        self._fake = FakeResults()

    def expected(
        self, node: Node, operator: Operator, arguments: list[Any], device: str | None
    ) -> list[Any] | None:
        """The op's results, with a Returned for each tensor. None if they cannot be known."""
        tensors = leaves(arguments, Tensor)
        if operator.refused:
            return None
        if node.name == traits.MAKES_SPARSE or any(each.is_sparse for each in tensors):
            return _sparse_results(node, dict(zip(operator.names, arguments, strict=False)), tensors)
        if operator.reads_on_host or node.name.startswith((traits.C10D, traits.PROFILER)):
            return []
        if node.name.endswith(("::wait_tensor", "::_wrap_tensor_autograd")) and tensors:
            return [Returned(tensors[0].layout, 0, 0, True)]
        if node.name in traits.COUNTS_A_MASK and tensors:
            count, source = self._selected(node, tensors[-1]), tensors[0]
            if node.name == traits.MASKED_SELECT:
                return [Returned(Layout(source.dtype, (count,), (1,)))]
            return [Returned(Layout("int64", (count, len(source.shape)), (1, max(count, 1))))]
        if node.name == traits.REPEAT_INTERLEAVE and not operator.composite and tensors:
            return [Returned(Layout(tensors[0].dtype, (self._length(node, tensors[0]),), (1,)))]
        if node.name == traits.BINCOUNT and tensors:
            dtype = tensors[1].dtype if tensors[1:] else "int64"
            return [Returned(Layout(dtype, (self._length(node, tensors[0]),), (1,)))]
        device = device or next((each.storage.device for each in tensors), None) or self._default_device

        def argument(tensor: Tensor) -> Argument:
            return Argument(tensor.layout, tensor.storage.device or device)

        given = map_leaves(arguments, Tensor, argument)
        if node.name == traits.INDEX and len(given) > 1 and type(given[1]) is list:
            given[1] = [each for index in given[1] for each in self._without_mask(node, index)]
        for position in device_positions(operator, arguments):
            given[position] = device
        return self._fake.of(operator, given)

    def made(
        self, node: Node, operator: Operator, arguments: list[Any], expected: list[Any], device: str | None
    ) -> list[Any]:
        given = leaves(arguments, Tensor)
        named = dict(zip(operator.names, arguments, strict=False))
        if device is None and node.name not in traits.ALLOCATES:
            device = next((each.storage.device for each in given), None)

        def tensor(returned: Returned) -> Tensor | None:
            dtype, shape, strides = returned.layout
            assert dtype is not None
            if returned.base is None or returned.base >= len(given):
                new = Tensor(dtype, shape, strides, Storage(device), returned.offset)
                new.is_sparse = returned.is_sparse
                new.storage.nbytes = 0 if new.is_sparse else new.extent_bytes
                new.is_read_once = node.name == traits.POW
                new.guessed_strides = not operator.view and bool(_CHOOSES_STRIDES.search(node.name))
                return new
            base = given[returned.base]
            base.guessed_strides = False
            if returned.is_base and (base.shape == shape and base.strides in (None, strides)):
                return base
            if returned.is_base:
                return replace(base, shape=shape, strides=strides)
            start = 0 if named.get("storage_offset") is not None else base.offset * base.itemsize
            view = Tensor(dtype, shape, strides, base.storage, returned.offset)
            view.offset += start // view.itemsize
            return view

        results = map_leaves(expected, Returned, tensor)
        if self._blocks:
            self._note_frees(
                node, {each.storage for each in leaves(results, Tensor)} - {each.storage for each in given}
            )
        return results

    def _note_frees(self, node: Node, storages: set[Storage]) -> None:
        """Tie each new storage to the smallest block that holds it, of those that the op left allocated."""
        assert node.timing is not None
        start_us, end_us = node.timing.start_us, node.timing.start_us + node.timing.host_us
        during = self._blocks[
            bisect_left(self._blocks, (start_us,)) : bisect_right(self._blocks, (end_us, math.inf))
        ]
        left = sorted((each.nbytes, each.freed_us) for each in during if each.freed_us > end_us)
        for storage in storages:
            if storage.nbytes and (at := bisect_left(left, (storage.nbytes,))) < len(left):
                # Blocks of one size cannot be told apart, so each lasts as long as the last of them.
                storage.freed_us = left[bisect_right(left, (left[at][0], math.inf)) - 1][1]

    def _selected(self, node: Node, mask: Tensor | Layout) -> int:
        count, size = true_elements(node), math.prod(mask.shape)
        if count is None or count > size:
            self._assumed[f"that {node.name} finds half of the elements"] += 1
            return (size + 1) // 2
        return count

    def _length(self, node: Node, given: Tensor) -> int:
        if (count := true_elements(node)) is None:
            self._assumed[f"that {node.name} returns as many elements as it takes"] += 1
        return math.prod(given.shape) if count is None else count

    def _without_mask(self, node: Node, index: Argument | None) -> list[Argument | None]:
        """A mask acts as one index for each of its dimensions."""
        if index is None or index.layout.dtype not in _MASKS:
            return [index]
        layout = Layout("int64", (self._selected(node, index.layout),), (1,))
        return [index._replace(layout=layout)] * len(index.layout.shape)


def _sparse_results(node: Node, named: dict[str, Any], tensors: list[Tensor]) -> list[Any] | None:
    """The op's results if they are sparse. Their indices and values depend on data, so become inputs."""
    if node.name == traits.MAKES_SPARSE:
        size, values = named.get("size"), named.get("values")
        if type(size) is not list or type(values) is not Tensor:
            return None
        return [Returned(Layout(values.dtype, tuple(size), None), is_sparse=True)]
    keeps = node.name in traits.KEEPS_SPARSE or (
        node.name == traits.ADD and all(each.is_sparse for each in tensors)
    )
    return (
        [Returned(next(each for each in tensors if each.is_sparse).layout, is_sparse=True)] if keeps else None
    )


def device_positions(operator: Operator, arguments: list[Any]) -> list[int]:
    return [at for at, each in enumerate(operator.recorded[: len(arguments)]) if each.bare_type == "Device"]
