"""What an op returns, found by calling it on fake tensors."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from etreplay.core.recorded import leaves
from etreplay.core.text import first_line
from etreplay.operators import traits
from etreplay.operators.enums import ENUMS, TORCH_DTYPES, name_of
from etreplay.operators.plausible_values import lost_number
from etreplay.operators.resolve import Operator
from etreplay.torch_private.modes import fake_tensors, outside_callers_modes, quiet_failures
from etreplay.trace.kineto.arguments import Layout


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
        self._mode = fake_tensors()
        self._known: dict[Hashable, list[Any] | None] = {}
        self._errors: dict[Hashable, str] = {}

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
        if operator.handle is None or (device and operator.dynamic_shape and operator.name != traits.INDEX):
            return None
        try:
            with _quietly(), nullcontext() if device else self._mode:
                return _results(operator, arguments, device)
        except Exception as error:  # Whatever it raises, the op can still run. Its results are then inputs.
            self._errors.setdefault((operator, _hashable(arguments)), first_line(error))
            return None


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), quiet_failures(), outside_callers_modes():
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
    assert operator.handle is not None and operator.live is not None
    returned = operator.handle(*args, **kwargs)
    return describe(returned if operator.live.returns > 1 else [returned])


def _empty(layout: Layout, device: str) -> torch.Tensor:
    dtype = TORCH_DTYPES[layout.dtype or "float32"]
    if layout.strides is None:
        return torch.empty(layout.shape, dtype=dtype, device=device)
    return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=device)


def _hashable(value: Any) -> tuple:
    """1, 1.0 and True are equal, but give different dtypes."""
    return tuple(map(_hashable, value)) if type(value) is list else (type(value), value)
