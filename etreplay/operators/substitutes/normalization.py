"""Softmax and layer, group and RMS normalisation, where the devices take different dtypes or layouts."""

from typing import Any

import torch
from torch import Tensor

from etreplay.operators.rules import Call, substitute
from etreplay.operators.substitutes.tensors import HALF_NAMES, cast, laid_out_like, wide_dtype

aten = torch.ops.aten

IN_FLOAT = "the same op in float32"
FLOAT_PARAMETERS = "the same op with float32 parameters"
CUDA_FORM = "the same op with CUDA's dtypes and layout"


def _widens(call: Call) -> bool:
    return bool(call["half_to_float"])


def _narrows(call: Call) -> bool:
    return call.outputs[0].dtype != call["grad_output"].dtype


@substitute("aten::_softmax", on="cpu", by=IN_FLOAT, when=_widens)
def softmax(input: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    return aten._softmax(input.float(), dim, False)


@substitute("aten::_log_softmax", on="cpu", by=IN_FLOAT, when=_widens)
def log_softmax(input: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    return aten._log_softmax(input.float(), dim, False)


@substitute("aten::_softmax_backward_data", on="cpu", by=IN_FLOAT, when=_narrows)
def softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: Any, *_: Any, **__: Any) -> Tensor:
    return aten._to_copy(aten._softmax_backward_data(grad, output, dim, grad.dtype), dtype=dtype)


@substitute("aten::_log_softmax_backward_data", on="cpu", by=IN_FLOAT, when=_narrows)
def log_softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: Any, *_: Any, **__: Any) -> Tensor:
    return aten._to_copy(aten._log_softmax_backward_data(grad, output, dim, grad.dtype), dtype=dtype)


def _statistics_dtype(call: Call) -> str:
    return (call["mean"] if "mean" in call else call.outputs[1]).dtype


def _is_mixed(call: Call) -> bool:
    parameters = [call.get(name) for name in ("weight", "bias")]
    return any(tensor is not None and tensor.dtype != call["input"].dtype for tensor in parameters)


def _has_cuda_only_dtypes(call: Call) -> bool:
    """Half-precision input and parameters, with float32 statistics."""
    return call["input"].dtype in HALF_NAMES and not _is_mixed(call) and _statistics_dtype(call) == "float32"


def _has_cpu_only_dtypes(call: Call) -> bool:
    return _is_mixed(call) or _statistics_dtype(call) in HALF_NAMES


def _float_weight(weight: Tensor | None, input: Tensor, shape: list[int]) -> Tensor:
    """A float32 weight is what makes the CPU's kernels keep float32 statistics."""
    return input.new_ones(shape, dtype=torch.float32) if weight is None else weight.float()


def _parameter_dtype(input: Tensor, *parameters: Tensor | None) -> torch.dtype:
    return next(tensor.dtype for tensor in (*parameters, input) if tensor is not None)


def _with_dtype(result: tuple, dtype: torch.dtype) -> tuple:
    """Cast all but the first output: the statistics, or the parameters' gradients."""
    return result[0], cast(result[1], dtype), cast(result[2], dtype)


@substitute("aten::native_layer_norm", on="cpu", by=FLOAT_PARAMETERS, when=_has_cuda_only_dtypes)
def layer_norm(input: Tensor, shape: list, weight: Any, bias: Any, eps: float, *_: Any, **__: Any) -> tuple:
    weight = _float_weight(weight, input, shape)
    result = torch.native_layer_norm(input, shape, weight, cast(bias, torch.float32), eps)
    return _with_dtype(result, torch.float32)  # Only fake tensors need the cast.


@substitute("aten::native_layer_norm_backward", on="cpu", by=FLOAT_PARAMETERS, when=_has_cuda_only_dtypes)
def layer_norm_backward(grad: Tensor, input: Tensor, shape: list, *rest: Any, **_: Any) -> tuple:
    mean, rstd, weight, bias, wanted = rest[:5]
    parameters = _float_weight(weight, input, shape), cast(bias, torch.float32)
    grads = aten.native_layer_norm_backward(grad, input, shape, mean, rstd, *parameters, wanted)
    return _with_dtype(grads, input.dtype)


@substitute("aten::native_layer_norm", on="cuda", by=CUDA_FORM, when=_has_cpu_only_dtypes)
def cpu_layer_norm(input: Tensor, shape: list, weight: Any, bias: Any, *rest: Any, **_: Any) -> tuple:
    parameters = cast(weight, input.dtype), cast(bias, input.dtype)
    result = aten.native_layer_norm(input, shape, *parameters, rest[0])
    return _with_dtype(result, _parameter_dtype(input, weight, bias))


@substitute("aten::native_layer_norm_backward", on="cuda", by=CUDA_FORM, when=_has_cpu_only_dtypes)
def cpu_layer_norm_backward(grad: Tensor, input: Tensor, shape: list, *rest: Any, **_: Any) -> tuple:
    mean, rstd, weight, bias, wanted = rest[:5]
    parameters = cast(weight, input.dtype), cast(bias, input.dtype)
    grads = aten.native_layer_norm_backward(
        grad, input, shape, mean.float(), rstd.float(), *parameters, wanted
    )
    return _with_dtype(grads, _parameter_dtype(input, weight, bias))


def _is_mixed_or_channels_last(call: Call) -> bool:
    """Whether a call recorded on the CPU mixes dtypes or is channels-last, which CUDA's kernel drops."""
    if call["input"].ref.device != "cpu":
        return False
    shape, strides = call["input"].shape, call["input"].strides
    return _is_mixed(call) or bool(strides and len(shape) > 3 and shape[1] > 1 and strides[1] < strides[-1])


@substitute("aten::native_group_norm", on="cuda", by=CUDA_FORM, when=_is_mixed_or_channels_last)
def cpu_group_norm(input: Tensor, weight: Any, bias: Any, *rest: Any, **_: Any) -> tuple:
    parameters = cast(weight, input.dtype), cast(bias, input.dtype)
    out, *statistics = aten.native_group_norm(input.contiguous(), *parameters, *rest)
    return _with_dtype((laid_out_like(out, input), *statistics), _parameter_dtype(input, weight, bias))


@substitute("aten::native_group_norm_backward", on="cuda", by=CUDA_FORM, when=_is_mixed_or_channels_last)
def cpu_group_norm_backward(grad: Tensor, input: Tensor, *rest: Any, **_: Any) -> tuple:
    narrowed = [cast(tensor, input.dtype) for tensor in rest[:3]]  # The mean, rstd and weight.
    first, *grads = aten.native_group_norm_backward(
        grad.contiguous(), input.contiguous(), *narrowed, *rest[3:]
    )
    first = None if first is None else laid_out_like(first, input)
    return _with_dtype((first, *grads), _parameter_dtype(input, rest[2]))


@substitute("aten::_fused_rms_norm_backward", on="cpu", by="elementwise arithmetic")
def rms_norm_backward(grad: Tensor, input: Tensor, shape: list, rstd: Tensor, *rest: Any, **_: Any) -> tuple:
    weight, wanted = rest[:2]
    dims = list(range(-len(shape), 0))
    grad = grad.to(wide_dtype(input))
    rstd = rstd.reshape(*input.shape[: dims[0]], *[1] * len(shape))
    normalized = input * rstd
    grad_input = grad_weight = None
    if wanted[0]:
        scaled = grad if weight is None else grad * weight
        grad_input = (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True)) * rstd
        grad_input = grad_input.to(input.dtype).contiguous()
    if wanted[1] and weight is not None:
        grad_weight = (grad * normalized).sum_to_size(weight.shape).to(weight.dtype)
    return grad_input, grad_weight
