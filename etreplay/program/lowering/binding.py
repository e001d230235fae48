"""Choosing the function that an instruction calls."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from etreplay.operators.enums import TORCH_DTYPES
from etreplay.program.instructions import Var
from etreplay.torch_private import dispatcher
from etreplay.torch_private.dispatcher import Overload

_PLAIN_DTYPES = ("bool", "int64", "int32")
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


class Binder:
    """Finds torch's own binding for a call, since that is what the original paid for.

    A binding picks its overload from its arguments, so each kind of call is tried once on tiny tensors.
    """

    def __init__(self) -> None:
        self._found: dict[tuple, Callable[..., Any]] = {}

    def function(
        self, name: str, overload: Overload, args: list[Any], kwargs: dict[str, Any]
    ) -> Callable[..., Any]:
        key = (overload, *map(_kind, args), *kwargs, *map(_kind, kwargs.values()))
        function = self._found.get(key)
        if function is None:
            function = self._found[key] = _find(name, overload, args, kwargs)
        return function


def _find(name: str, overload: Overload, args: list[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for binding in dispatcher.bindings(name):
            samples = {key: _sample(value) for key, value in kwargs.items()}
            reached = dispatcher.call_reached(binding, _sample(args), samples)
            if reached and reached[0] is overload and _same_arguments(args, kwargs, *reached[1:]):
                return binding
    return dispatcher.builtin(overload)


def _same_arguments(args: list[Any], kwargs: dict[str, Any], reached: tuple, reached_kwargs: dict) -> bool:
    """A binding may have other defaults than the schema: `mse_loss` then reduces nothing."""
    if len(reached) > len(args) or not reached_kwargs.keys() <= kwargs.keys() | _TENSOR_OPTIONS:
        return False
    pairs = zip(args, reached, strict=False)
    return all(given == arrived for given, arrived in pairs if type(given) in (bool, int, str))


def _kind(value: Any) -> Any:
    if type(value) is Var:
        return value.ref.dtype, not value.ref.shape
    if type(value) is list:
        return min(len(value), 2), *dict.fromkeys(map(_kind, value))
    return type(value)


def _sample(value: Any) -> Any:
    if type(value) is Var:
        dtype = TORCH_DTYPES[value.ref.dtype] if value.ref.dtype in _PLAIN_DTYPES else torch.float32
        return torch.zeros((2,) * min(len(value.ref.shape), 2), dtype=dtype, device="cpu")
    return [_sample(item) for item in value] if type(value) is list else value
