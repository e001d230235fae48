"""Each library's convolution kernels, through the op that chooses a kernel for the device."""

from typing import Any

import torch
from torch import Tensor

from etreplay.operators.rules import substitute
from etreplay.operators.substitutes.tensors import WITHOUT_MIOPEN

BY = "aten::convolution"


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    output_padding: list[int] | None = None,
) -> Tensor:
    """Transposed if there is an output padding. Channels come last if they do in the input or weight."""
    transposed, extra = output_padding is not None, output_padding or [0] * len(stride)
    result = torch.convolution(input, weight, bias, stride, padding, dilation, transposed, extra, groups)
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    for tensor in input, weight:
        if layout and tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous():
            return result.contiguous(memory_format=layout)
    return result


@substitute("aten::cudnn_convolution", on="cpu", by=BY)
def cudnn(input: Tensor, weight: Tensor, *rest: Any, **_: Any) -> Tensor:
    return with_bias(input, weight, None, *rest)


@substitute("aten::cudnn_convolution_transpose", on="cpu", by=BY)
def cudnn_transposed(input: Tensor, weight: Tensor, *rest: Any, **_: Any) -> Tensor:
    return miopen_transposed(input, weight, None, *rest)


@substitute("aten::mkldnn_convolution", on="cuda", by=BY)
@substitute("aten::miopen_convolution", "aten::miopen_depthwise_convolution", on=WITHOUT_MIOPEN, by=BY)
def with_bias(input: Tensor, weight: Tensor, bias: Any, *rest: Any, **_: Any) -> Tensor:
    padding, stride, dilation, groups = rest[:4]
    return _convolve(input, weight, bias, stride, padding, dilation, groups)


@substitute("aten::miopen_convolution_transpose", on=WITHOUT_MIOPEN, by=BY)
def miopen_transposed(input: Tensor, weight: Tensor, bias: Any, *rest: Any, **_: Any) -> Tensor:
    padding, output_padding, stride, dilation, groups = rest[:5]
    return _convolve(input, weight, bias, stride, padding, dilation, groups, output_padding)


@substitute("aten::cudnn_convolution_relu", on="cpu", by=f"{BY} and relu")
@substitute("aten::miopen_convolution_relu", on=WITHOUT_MIOPEN, by=f"{BY} and relu")
def then_relu(*arguments: Any, **_: Any) -> Tensor:
    return _convolve(*arguments[:7]).relu_()


@substitute("aten::cudnn_convolution_add_relu", on="cpu", by=f"{BY}, add and relu")
@substitute("aten::miopen_convolution_add_relu", on=WITHOUT_MIOPEN, by=f"{BY}, add and relu")
def then_add_relu(input: Tensor, weight: Tensor, other: Tensor, alpha: Any, *rest: Any, **_: Any) -> Tensor:
    return _convolve(input, weight, *rest[:5]).add_(other, alpha=1 if alpha is None else alpha).relu_()


@substitute("aten::_conv_depthwise2d", "aten::conv_depthwise3d", on="cpu", by=BY)
def depthwise(input: Tensor, weight: Tensor, _size: list[int], *rest: Any, **_: Any) -> Tensor:
    bias, stride, padding, dilation = rest[:4]
    return _convolve(input, weight, bias, stride, padding, dilation, input.shape[1]).contiguous()


@substitute("aten::slow_conv3d_forward", "aten::slow_conv3d", on="cuda", by=BY)
def slow_3d(input: Tensor, weight: Tensor, _size: list[int], *rest: Any, **_: Any) -> Tensor:
    bias, stride, padding = rest[:3]
    groups = input.shape[1] // weight.shape[1]
    return _convolve(input, weight, bias, stride, padding, [1, 1, 1], groups).contiguous()


@substitute("aten::_nnpack_spatial_convolution", on="cuda", by=BY)
def nnpack(input: Tensor, weight: Tensor, bias: Any, *rest: Any, **_: Any) -> Tensor:
    padding, stride = rest[:2]
    return _convolve(input, weight, bias, stride, padding, [1, 1], 1).contiguous()
