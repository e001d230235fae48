"""The batch normalisation of cuDNN, MIOpen and SyncBatchNorm on a CPU."""

from typing import Any

import torch
from torch import Tensor

from etreplay.operators.rules import Call, substitute
from etreplay.operators.substitutes.tensors import HALF_NAMES, WITHOUT_MIOPEN, cast, laid_out_like, wide_dtype

aten = torch.ops.aten


def _forward(input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any) -> tuple:
    """native_batch_norm with float32 statistics, as on CUDA. The CPU's would take the parameters' dtype."""
    wide = wide_dtype(input)
    weight = input.new_ones(input.shape[1], dtype=wide) if weight is None else weight.to(wide)
    wide_mean, wide_var = cast(mean, wide), cast(var, wide)
    result = torch.native_batch_norm(
        input, weight, cast(bias, wide), wide_mean, wide_var, training, *rest[:2]
    )
    for running, updated in (mean, wide_mean), (var, wide_var):
        if training and running is not None and running.dtype != wide:
            running.copy_(updated)
    return result[0], result[1].to(wide), result[2].to(wide)  # Only fake tensors need the cast.


@substitute("aten::cudnn_batch_norm", on="cpu", by="aten::native_batch_norm")
def cudnn(*arguments: Any, **_: Any) -> tuple:
    return *_forward(*arguments), None


@substitute("aten::miopen_batch_norm", on=WITHOUT_MIOPEN, by="aten::native_batch_norm")
def miopen(*arguments: Any, **_: Any) -> tuple:
    return _forward(*arguments)


@substitute("aten::cudnn_batch_norm_backward", on="cpu", by="aten::native_batch_norm_backward")
@substitute("aten::miopen_batch_norm_backward", on=WITHOUT_MIOPEN, by="aten::native_batch_norm_backward")
def cudnn_backward(input: Tensor, grad: Tensor, weight: Tensor, *rest: Any, **_: Any) -> tuple:
    *statistics, eps = rest[:5]  # What cuDNN calls save_var is the inverse standard deviation too.
    return native_backward(grad, input, weight, *statistics, True, eps, [True, True, True])


def _has_half_parameters(call: Call) -> bool:
    """Whether the CPU would keep the statistics in half precision, or refuse the mix of dtypes."""
    parameters = [call.get(name) for name in ("weight", "running_mean")]
    dtypes = [tensor.dtype for tensor in parameters if tensor is not None] or [call["input"].dtype]
    return any(dtype in HALF_NAMES for dtype in dtypes)


def _has_cuda_statistics(call: Call) -> bool:
    saved = call.outputs[1]
    if not call.get("training", True):
        return tuple(saved.shape) != (0,)  # The CPU saves nothing in evaluation.
    return saved.dtype == "float32" and _has_half_parameters(call)


@substitute(
    "aten::native_batch_norm",
    "aten::_native_batch_norm_legit.default",
    on="cpu",
    by="the same op with CUDA's saved statistics",
    when=_has_cuda_statistics,
)
def native(input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any, **_: Any) -> tuple:
    training, momentum, eps = rest[:3]
    result = _forward(input, weight, bias, mean, var, training, momentum, eps)
    if training:
        return result
    wide = wide_dtype(input)
    return result[0], mean.to(wide, copy=True), (var.to(wide) + eps).rsqrt()


def _reads_cuda_statistics(call: Call) -> bool:
    saved = call["save_mean"]
    return saved is not None and saved.dtype == "float32" and _has_half_parameters(call)


@substitute(
    "aten::native_batch_norm_backward",
    on="cpu",
    by="the same op with float32 parameters",
    when=_reads_cuda_statistics,
)
def native_backward(grad: Tensor, input: Tensor, weight: Any, *rest: Any, **_: Any) -> tuple:
    *statistics, training, eps, wanted = rest[:7]
    wide, dtype = wide_dtype(input), input.dtype if weight is None else weight.dtype
    weight = input.new_ones(input.shape[1], dtype=wide) if weight is None else weight.to(wide)
    statistics = [cast(tensor, wide) for tensor in statistics]
    grad = laid_out_like(grad, input)  # The CPU's fast path needs both in one layout.
    grads = aten.native_batch_norm_backward(grad, input, weight, *statistics, training, eps, wanted)
    return grads[0], cast(grads[1], dtype), cast(grads[2], dtype)


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _per_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (input.dim() - 2))


@substitute("aten::batch_norm_stats", on="cpu", by="aten::var_mean")
def statistics(input: Tensor, eps: float, *_: Any, **__: Any) -> tuple:
    var, mean = torch.var_mean(input.to(wide_dtype(input)), _all_but_channels(input), correction=0)
    return mean, (var + eps).rsqrt()


@substitute("aten::batch_norm_elemt", on="cpu", by="aten::addcmul")
def normalize(input: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, *_: Any, **__: Any) -> Any:
    scale = invstd if weight is None else invstd * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    result = torch.addcmul(_per_channel(shift, input), input, _per_channel(scale, input))
    return laid_out_like(result.to(input.dtype), input)


@substitute(
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
    on="cpu",
    by="weighted means of the ranks' statistics",
)
def gather(_input: Tensor, means: Tensor, invstds: Tensor, *rest: Any, **_: Any) -> tuple:
    running_mean, running_var, momentum, eps, counts = rest[:5]
    if not isinstance(counts, Tensor):
        counts = means.new_full((means.shape[0],), counts)
    # The clamps change nothing for real statistics, and keep made-up ones finite.
    counts = counts.to(means.dtype).clamp_min(0).reshape(-1, 1)
    total = counts.sum()
    shares = counts / total.clamp_min(1)
    variances = (invstds.square().clamp_min(1e-30).reciprocal() - eps).clamp_min(0)
    mean = (means * shares).sum(0)
    var = ((variances + (means - mean).square()) * shares).sum(0)
    for running, latest in (running_mean, mean), (running_var, var * total / (total - 1).clamp_min(1)):
        if running is not None:
            running.lerp_(latest.to(running.dtype), momentum)
    return mean, (var + eps).rsqrt()


@substitute("aten::batch_norm_backward_reduce", on="cpu", by="aten::sum")
def backward_reduce(grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, *rest: Any, **_: Any) -> tuple:
    weight, for_input, for_weight, for_bias = rest[:4]
    dims, dtype = _all_but_channels(input), mean.dtype if weight is None else weight.dtype
    total = grad.sum(dims, dtype=mean.dtype)
    centered = (grad * (input - _per_channel(mean, input))).sum(dims)
    return (
        total if for_input else None,
        centered if for_input else None,
        (centered * invstd).to(dtype) if for_weight else None,
        total.to(dtype, copy=True) if for_bias else None,
    )


@substitute("aten::batch_norm_backward_elemt", on="cpu", by="elementwise arithmetic")
def backward_input(grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, *rest: Any, **_: Any) -> Tensor:
    weight, total, centered, counts = rest[:4]
    count = counts.sum().clamp_min(1)
    scale = invstd if weight is None else invstd * weight
    slope = -centered / count * invstd.square() * scale
    shift = -total / count * scale - mean * slope
    result = torch.addcmul(_per_channel(shift, input), input, _per_channel(slope, input))
    return laid_out_like(result.addcmul(grad, _per_channel(scale, input)).to(input.dtype), input)
