"""The tensors that a call returns: new ones, views of its arguments, or those arguments themselves."""

import math
import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from etreplay.core.recorded import leaves, map_leaves
from etreplay.core.text import first_line
from etreplay.operators import traits
from etreplay.operators.enums import ENUMS, TORCH_DTYPES, name_of
from etreplay.operators.plausible_values import lost_number
from etreplay.operators.resolve import Operator
from etreplay.torch_private.modes import fake_tensors, outside_callers_modes, quiet_failures
from etreplay.torch_private.recording import without_cpp_warnings
from etreplay.trace.kineto.arguments import Layout
from etreplay.trace.model import Block, Node
from etreplay.transforms.infer.inner_calls import true_elements
from etreplay.transforms.infer.tensors import Storage, Tensor

_MASKS = ("bool", "uint8")


class Argument(NamedTuple):
    """A tensor in a call."""

    layout: Layout
    device: str


class PythonNumber(NamedTuple):
    """One that stands in a tensor's place. The profile shows only its dtype."""

    dtype: str


class Returned(NamedTuple):
    """A tensor among the results."""

    layout: Layout
    offset: int = 0  # From the start of `base`.
    base: int | None = None  # The place, among the call's tensors, of the one whose storage it shares.
    is_base: bool = False  # It is that very object.
    is_sparse: bool = False


class FakeResults:
    """Each distinct call is made once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Any] | None] = {}
        self._errors: dict[Hashable, str] = {}

    @cached_property
    def _mode(self) -> Any:
        """The first one imports torch's compiler, which takes a second."""
        return fake_tensors()

    def of(self, operator: Operator, arguments: list[Any]) -> list[Any] | None:
        """The op's results, with a Returned for each tensor. None if only real data can tell."""
        key = operator, _hashable(arguments)
        if key not in self._known:
            # A build without CUDA refuses some calls on fake GPU tensors. Meta tensors still give shapes.
            self._known[key] = self._call(operator, arguments, None) or self._call(
                operator, arguments, "meta"
            )
        return self._known[key]

    def error(self, operator: Operator, arguments: list[Any]) -> str | None:
        """What the call raised, if `of` gave None for that reason."""
        return self._errors.get((operator, _hashable(arguments)))

    def _call(self, operator: Operator, arguments: list[Any], device: str | None) -> list[Any] | None:
        if operator.live is None or (device and operator.dynamic_shape and operator.name != traits.INDEX):
            return None
        mode = nullcontext() if device else self._mode
        try:
            with _quietly(), mode:
                return _results(operator, arguments, device)
        except Exception as error:  # Whatever it raises, the op can still run. Its results are then inputs.
            self._errors.setdefault((operator, _hashable(arguments)), first_line(error))
            return None


class Results:
    def __init__(
        self, fake: FakeResults, default_device: str, blocks: list[Block], assumed: Counter[str]
    ) -> None:
        self._default_device, self._blocks, self._assumed = default_device, blocks, assumed
        self._fake = fake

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
                new.guessed_strides = not operator.view and bool(traits.CHOOSES_STRIDES.search(node.name))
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


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), quiet_failures(), without_cpp_warnings(), outside_callers_modes():
        warnings.simplefilter("ignore")
        yield


def _results(operator: Operator, arguments: list[Any], device: str | None) -> list[Any] | None:
    given: list[torch.Tensor] = []

    def convert(value: Any, type_name: str) -> Any:
        if type(value) is list:
            return [convert(item, "") for item in value]
        if type(value) is Argument:
            given.append(_empty(value.layout, device or value.device))
            return given[-1]
        if type(value) is PythonNumber:
            return lost_number(operator.name, value.dtype)
        if value is not None and type_name == "Device":
            return torch.device(device or value)
        return ENUMS[type_name][value] if value is not None and type_name in ENUMS else value

    def describe(result: Any) -> Any:
        if isinstance(result, list | tuple):
            return list(map(describe, result))
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided or result.is_nested:
            return None
        layout = Layout(
            name_of(result.dtype), tuple(map(int, result.shape)), tuple(map(int, result.stride()))
        )
        same = [at for at, each in enumerate(given) if each is result]
        bases = same or [
            at for at, each in enumerate(given) if each.untyped_storage() is result.untyped_storage()
        ]
        return Returned(layout, int(result.storage_offset()), bases[0] if bases else None, bool(same))

    # Without a device among its arguments, a call would make real tensors outside the fake mode.
    has_device = any(parameter.bare_type == "Device" for parameter in operator.recorded)
    if device and not (has_device or leaves(arguments, Argument)):
        return None
    args, kwargs = [], {}
    for parameter, value in zip(operator.recorded, arguments, strict=False):
        converted = convert(None if parameter.name == "pin_memory" else value, parameter.bare_type)
        if parameter.keyword_only:
            kwargs[parameter.name] = converted
        else:
            args.append(converted)
    function = operator.equivalent.substitute.function if operator.equivalent else operator.handle
    assert function is not None and operator.live is not None
    returned = function(*args, **kwargs)
    return describe(returned if operator.live.returns > 1 else [returned])


def _empty(layout: Layout, device: str) -> torch.Tensor:
    dtype = TORCH_DTYPES[layout.dtype or "float32"]
    if layout.strides is None:
        return torch.empty(layout.shape, dtype=dtype, device=device)
    return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=device)


def _hashable(value: Any) -> tuple:
    """1, 1.0 and True are equal, but give different dtypes."""
    return tuple(map(_hashable, value)) if type(value) is list else (type(value), value)
