"""Dropout, CTC loss, spatial transformers, pinned memory and other ops that one device lacks."""

from typing import Any

import torch
from torch import Tensor

from etreplay.operators.rules import Call, substitute

aten = torch.ops.aten

# The only form of sampling that torch hands to cuDNN: bilinear, zeros outside, corners aligned.
CUDNN_SAMPLING = (0, 0, True)


@substitute("aten::_fused_dropout", on="cpu", by="aten::native_dropout")
def fused_dropout(input: Tensor, keep: float, *_: Any, **__: Any) -> tuple:
    out, mask = torch.native_dropout(input, 1 - keep, True)
    return out, mask.to(torch.uint8)


@substitute("aten::_masked_scale", on="cpu", by="aten::mul")
def masked_scale(input: Tensor, mask: Tensor, scale: float, *_: Any, **__: Any) -> Tensor:
    return input * mask * scale


@substitute("aten::_cudnn_ctc_loss", "aten::miopen_ctc_loss", on="cpu", by="aten::_ctc_loss and its backward")
def ctc_loss(log_probs: Tensor, targets: Tensor, *rest: Any, **_: Any) -> tuple:
    """These kernels give the gradient together with the loss."""
    *lengths, blank, _deterministic, zero_infinity = rest[:5]
    loss, alpha = aten._ctc_loss(log_probs, targets, *lengths, blank, zero_infinity)
    ones = torch.ones_like(loss)
    return loss, aten._ctc_loss_backward(
        ones, log_probs, targets, *lengths, loss, alpha, blank, zero_infinity
    )


@substitute("aten::_use_cudnn_ctc_loss", "aten::_use_miopen_ctc_loss", on="cpu", by="the answer False")
def has_library_ctc_loss(*_: Any, **__: Any) -> bool:
    return False


@substitute("aten::cudnn_grid_sampler", on="cpu", by="aten::grid_sampler_2d")
def grid_sample(input: Tensor, grid: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.grid_sampler_2d(input, grid, *CUDNN_SAMPLING)


@substitute("aten::cudnn_grid_sampler_backward", on="cpu", by="aten::grid_sampler_2d_backward")
def grid_sample_backward(input: Tensor, grid: Tensor, grad: Tensor, *_: Any, **__: Any) -> tuple:
    return aten.grid_sampler_2d_backward(grad, input, grid, *CUDNN_SAMPLING, [True, True])


@substitute("aten::cudnn_affine_grid_generator", on="cpu", by="aten::affine_grid_generator")
def affine_grid(theta: Tensor, *size: Any, **_: Any) -> Tensor:
    return torch.affine_grid_generator(theta, size[:4], True).contiguous()


@substitute("aten::cudnn_affine_grid_generator_backward", on="cpu", by="aten::affine_grid_generator_backward")
def affine_grid_backward(grad: Tensor, *size: Any, **_: Any) -> Tensor:
    return aten.affine_grid_generator_backward(grad, size[:4], True).contiguous()


def _has_no_buffer(call: Call) -> bool:
    """The CPU's log-sigmoid keeps a value per element for its backward. CUDA's keeps none."""
    buffer = call["buffer"] if "buffer" in call else call.outputs[1]
    return tuple(buffer.shape) != tuple(call["self"].shape)


@substitute("aten::log_sigmoid_forward", on="cpu", by="aten::log_sigmoid", when=_has_no_buffer)
def log_sigmoid(input: Tensor, *_: Any, **__: Any) -> tuple:
    return aten.log_sigmoid(input), input.new_empty(0)


@substitute("aten::log_sigmoid_backward", on="cpu", by="aten::sigmoid", when=_has_no_buffer)
def log_sigmoid_backward(grad: Tensor, input: Tensor, *_: Any, **__: Any) -> Tensor:
    return grad * input.neg().sigmoid()


@substitute("aten::_add_relu", on="cuda", by="aten::add and relu")
def add_relu(input: Tensor, other: Any, alpha: Any = 1, *_: Any, **__: Any) -> Tensor:
    return torch.add(input, other, alpha=alpha).relu_()


@substitute("aten::_add_relu_", on="cuda", by="aten::add_ and relu_")
def add_relu_in_place(input: Tensor, other: Any, alpha: Any = 1, *_: Any, **__: Any) -> Tensor:
    return input.add_(other, alpha=alpha).relu_()


@substitute("aten::pin_memory", "aten::_pin_memory", on="cpu", by="a copy in ordinary memory")
def pin_memory(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input.clone()


@substitute("aten::record_stream", by="nothing: the trace does not name the stream")
def record_stream(*_: Any, **__: Any) -> None:
    return None
