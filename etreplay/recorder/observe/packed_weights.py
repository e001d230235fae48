"""What it takes to make quantised weights again. Ops get them as C++ objects, which no trace shows."""

import re
from typing import Any

import torch

from etreplay.torch_private.recording import class_of

_TYPES = re.compile(r"classes\.(quantized\.\w+PackedParamsBase|rnn\.CellParamsBase)")
_CONVOLUTION_SETTINGS = ("stride", "padding", "output_padding", "dilation", "groups", "transpose")


def holds_packed_weights(parameter_type: str) -> bool:
    return _TYPES.search(parameter_type) is not None


def describe_packed(packed: Any) -> dict[str, Any] | None:
    """Their layout, and none of their values. None for a kind that is not known."""
    kind = class_of(packed).removesuffix("Base").removesuffix("Params").removesuffix("Packed")
    try:
        return _DESCRIBERS[kind](packed)
    except (LookupError, RuntimeError, ValueError):
        return None


def _linear(packed: Any) -> dict[str, Any]:
    weight, bias = packed.unpack()
    return {"kind": "linear", **_weight(weight), "bias": bias is not None}


def _convolution(packed: Any) -> dict[str, Any]:
    settings = (getattr(packed, name)() for name in _CONVOLUTION_SETTINGS)
    listed = [list(each) if isinstance(each, list | tuple) else [int(each)] for each in settings]
    return _linear(packed) | {"kind": "convolution", "settings": listed}


def _embedding(packed: Any) -> dict[str, Any]:
    return {"kind": "embedding", **_weight(packed.unpack()), "bias": False}


def _cell(packed: Any) -> dict[str, Any]:
    """One layer and direction of an LSTM or a GRU, which is two linear layers."""
    (_, _, _, flags, (on_input, on_hidden)), _ = packed.__getstate__()
    first, second = _linear(on_input), _linear(on_hidden)
    return first | {"kind": "cell", "shape": first["shape"] + second["shape"][1:], "settings": [list(flags)]}


def _weight(weight: torch.Tensor) -> dict[str, Any]:
    """The layout of a packed weight. One in float16 is unpacked to float32."""
    dtype = str(weight.dtype).removeprefix("torch.") if weight.is_quantized else "float16"
    per_channel = weight.is_quantized and "channel" in str(weight.qscheme())
    return {"dtype": dtype, "shape": list(weight.shape), "per_channel": per_channel}


_DESCRIBERS = {
    "Linear": _linear,
    "Conv2d": _convolution,
    "Conv3d": _convolution,
    "Embedding": _embedding,
    "Cell": _cell,
}
