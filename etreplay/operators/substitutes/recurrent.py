"""Whole recurrent layers: cuDNN's and MIOpen's on a CPU, oneDNN's on CUDA."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etreplay.operators.rules import substitute
from etreplay.operators.substitutes.tensors import gradients

aten = torch.ops.aten

FORWARD = "aten::lstm, gru or rnn"
BACKWARD = "aten::lstm, gru or rnn, run again and differentiated"
LSTM = 2
KERNELS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # By mode.


class _Network(NamedTuple):
    """Inputs are time-major, or packed. States are the hidden one and, in an LSTM, the cell."""

    mode: int
    per_layer: int  # Weight tensors in one direction of one layer.
    layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: Sequence[int] = ()

    def run(self, input: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The output, then the last states."""
        if self.batch_sizes:
            return self._run_packed(input, states, weights)
        kernel = getattr(aten, KERNELS[self.mode]).input
        initial = list(states) if self.mode == LSTM else states[0]
        settings = self.layers, self.dropout, self.train, self.bidirectional, False
        return kernel(input, initial, list(weights), self.per_layer >= 4, *settings)

    def _run_packed(self, input: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """torch's packed overloads read the batch sizes from a tensor, which a fake one cannot offer."""
        directions, last = 1 + self.bidirectional, []
        for layer in range(self.layers):
            if layer:
                input = torch.dropout(input, self.dropout, self.train)
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                own = weights[index * self.per_layer : (index + 1) * self.per_layer]
                initial = [state[index : index + 1] for state in states]
                output, final = self._sweep(input, initial, own, reverse=index % directions == 1)
                outputs.append(output)
                last.append(final)
            input = torch.cat(outputs, 1)
        return [input, *(torch.cat(parts) for parts in zip(*last, strict=True))]

    def _sweep(self, input: Tensor, states: list[Tensor], weights: Sequence[Tensor], reverse: bool) -> tuple:
        """One direction of one layer, as a dense call for each stretch of steps with one batch size."""
        single = self._replace(layers=1, dropout=0.0, bidirectional=False, batch_sizes=())
        shapes = [(len(list(steps)), batch) for batch, steps in groupby(self.batch_sizes)]
        stretches = list(zip(input.split([steps * batch for steps, batch in shapes]), shapes, strict=True))
        outputs = []
        for stretch, (steps, batch) in stretches[::-1] if reverse else stretches:
            stretch = stretch.unflatten(0, (steps, batch))
            active = [state[:, :batch] for state in states]
            output, *active = single.run(stretch.flip(0) if reverse else stretch, active, weights)
            states = [torch.cat([new, old[:, batch:]], 1) for new, old in zip(active, states, strict=True)]
            outputs.append((output.flip(0) if reverse else output).flatten(0, 1))
        return torch.cat(outputs[::-1] if reverse else outputs), states


def _cudnn_network(per_layer: int, settings: Sequence[Any]) -> tuple[_Network, bool]:
    """The network, and whether its input and output must be transposed."""
    mode, _hidden, _projection, layers, batch_first, dropout, train, bidirectional, batch_sizes = settings[:9]
    network = _Network(mode, per_layer, layers, dropout, train, bidirectional, batch_sizes)
    return network, batch_first and not batch_sizes


def _swapped(tensor: Any, swap: bool) -> Any:
    return tensor.transpose(0, 1) if swap and tensor is not None else tensor


@substitute("aten::_cudnn_rnn", on="cpu", by=FORWARD)
def cudnn(input: Tensor, weights: list[Tensor], per_layer: int, _packed: Any, *rest: Any, **_: Any) -> tuple:
    hx, cx, *settings = rest
    network, swap = _cudnn_network(per_layer, settings)
    output, hy, *cy = network.run(_swapped(input, swap), [hx, cx] if network.mode == LSTM else [hx], weights)
    return _swapped(output.contiguous(), swap), hy, cy[0] if cy else hx.new_empty(0), None, None


@substitute("aten::_cudnn_rnn_backward", on="cpu", by=BACKWARD)
def cudnn_backward(input: Tensor, weights: list[Tensor], per_layer: int, *rest: Any, **_: Any) -> tuple:
    _packed, hx, cx, _output, grad_output, grad_hy, grad_cy, *settings = rest
    network, swap = _cudnn_network(per_layer, settings)
    states = [hx, cx] if network.mode == LSTM else [hx]
    first = 1 + len(states)  # Where the weights start.
    grads = gradients(
        lambda *values: network.run(values[0], values[1:first], values[first:]),
        [_swapped(input, swap), *states, *weights],
        [_swapped(grad_output, swap), grad_hy, grad_cy],
    )
    grads = [grad.contiguous() for grad in grads]
    wanted = settings[11]
    grad_cx = grads[2] if network.mode == LSTM else None
    return _swapped(grads[0], swap), grads[1], grad_cx, grads[first:] if wanted[3] else []


@substitute("aten::miopen_rnn", on="cpu", by=FORWARD)
def miopen(input: Tensor, weights: list[Tensor], per_layer: int, *rest: Any, **_: Any) -> tuple:
    return cudnn(input, weights, per_layer, None, *rest[:4], 0, *rest[4:])  # It has no projection size.


@substitute("aten::miopen_rnn_backward", on="cpu", by=BACKWARD)
def miopen_backward(*arguments: Any, **_: Any) -> tuple:
    return cudnn_backward(*arguments[:12], 0, *arguments[12:])


@substitute(
    "aten::_cudnn_rnn_flatten_weight",
    "aten::_cudnn_init_dropout_state",
    on="cpu",
    by="nothing: only cuDNN needs this buffer",
)
def cudnn_buffer(*_: Any, **__: Any) -> None:
    return None


def _onednn_layer(input: Tensor, values: Sequence[Tensor], reverse: bool, train: bool) -> tuple:
    """One direction of one LSTM layer, the only kind that torch hands to oneDNN. It is always time-major."""
    hx, cx, *weights = (value.to(input.dtype) for value in values)
    network = _Network(LSTM, len(weights), 1, 0.0, train, False)
    states = [hx.unsqueeze(0), cx.unsqueeze(0)]
    output, hy, cy = network.run(input.flip(0) if reverse else input, states, weights)
    return output.flip(0) if reverse else output, hy.squeeze(0), cy.squeeze(0)


@substitute("aten::mkldnn_rnn_layer", on="cuda", by=FORWARD)
def onednn(input: Tensor, *rest: Any, **_: Any) -> tuple:
    *weights, hx, cx, reverse = rest[:7]
    has_biases = rest[11]
    return *_onednn_layer(input, [hx, cx, *weights[: 4 if has_biases else 2]], reverse, False), None


@substitute("aten::mkldnn_rnn_layer_backward", on="cuda", by=BACKWARD)
def onednn_backward(input: Tensor, *rest: Any, **_: Any) -> tuple:
    *weights, hx, cx = rest[:6]
    *incoming, reverse, _mode, _hidden, _layers, has_biases = rest[9:17]
    if not has_biases:  # The op is passed the matrices again, and still returns gradients for biases.
        weights[2:] = [weights[0].new_zeros(weights[0].shape[0]) for _ in range(2)]
    grads = gradients(
        lambda *values: _onednn_layer(values[0], values[1:], reverse, True),
        [input, hx, cx, *weights],
        incoming,
    )
    return tuple(grad.float().contiguous() for grad in (grads[0], *grads[3:], *grads[1:3]))
