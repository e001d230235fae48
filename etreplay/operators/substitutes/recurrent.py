"""Recurrent layers (cuDNN's and MIOpen's on a CPU, oneDNN's on CUDA), and CUDA's fused cells on a CPU.

A fused cell's workspace holds what CUDA keeps in it.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etreplay.operators.rules import substitute
from etreplay.operators.substitutes.tensors import WITHOUT_MIOPEN, gradients

aten = torch.ops.aten

FORWARD = "aten::lstm, gru or rnn"
BACKWARD = "aten::lstm, gru or rnn, run again and differentiated"
LSTM = 2
KERNELS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # By mode.
ELEMENTWISE = "elementwise arithmetic"


class _Network(NamedTuple):
    """An RNN's settings. Inputs are time-major or packed, and states are [h], or [h, c] in an LSTM."""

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
        """Run packed input layer by layer: torch's own overloads read a tensor's data, so fail on fakes."""
        directions = 2 if self.bidirectional else 1
        last = []
        for layer in range(self.layers):
            if layer:
                input = torch.dropout(input, self.dropout, self.train)
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                own = weights[index * self.per_layer : (index + 1) * self.per_layer]
                initial = [state[index : index + 1] for state in states]
                output, final = self._run_direction(input, initial, own, reverse=index % directions == 1)
                outputs.append(output)
                last.append(final)
            input = torch.cat(outputs, 1)
        return [input, *(torch.cat(parts) for parts in zip(*last, strict=True))]

    def _run_direction(
        self, input: Tensor, states: list[Tensor], weights: Sequence[Tensor], reverse: bool
    ) -> tuple:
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


@substitute("aten::miopen_rnn", on=WITHOUT_MIOPEN, by=FORWARD)
def miopen(input: Tensor, weights: list[Tensor], per_layer: int, *rest: Any, **_: Any) -> tuple:
    return cudnn(input, weights, per_layer, None, *rest[:4], 0, *rest[4:])  # It has no projection size.


@substitute("aten::miopen_rnn_backward", on=WITHOUT_MIOPEN, by=BACKWARD)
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


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@substitute("aten::_thnn_fused_lstm_cell", on="cpu", by=ELEMENTWISE)
def lstm_cell(from_input: Tensor, from_hidden: Tensor, cx: Tensor, *biases: Any, **_: Any) -> tuple:
    gates = _biased(from_input, biases[0]) + _biased(from_hidden, biases[1])
    in_gate, forget_gate, cell, out_gate = gates.chunk(4, 1)
    in_gate = in_gate.sigmoid()
    forget_gate = forget_gate.sigmoid()
    cell = cell.tanh()
    out_gate = out_gate.sigmoid()
    cy = forget_gate * cx + in_gate * cell
    return (
        (out_gate * cy.tanh()).contiguous(),
        cy.contiguous(),
        torch.cat([in_gate, forget_gate, cell, out_gate], 1),
    )


@substitute("aten::_thnn_fused_lstm_cell_backward_impl", on="cpu", by=ELEMENTWISE)
def lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Tensor, cy: Tensor, *rest: Any, **_: Any) -> tuple:
    workspace, has_bias = rest[:2]
    if grad_hy is None and grad_cy is None:
        return None, None, None
    in_gate, forget_gate, cell, out_gate = workspace.chunk(4, 1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    tanh_cy = cy.tanh()
    grad_cell = _biased(aten.tanh_backward(grad_hy * out_gate, tanh_cy), grad_cy)
    parts = [
        aten.sigmoid_backward(grad_cell * cell, in_gate),
        aten.sigmoid_backward(grad_cell * cx, forget_gate),
        aten.tanh_backward(grad_cell * in_gate, cell),
        aten.sigmoid_backward(grad_hy * tanh_cy, out_gate),
    ]
    grad_gates = torch.cat(parts, 1)
    return grad_gates, (grad_cell * forget_gate).contiguous(), grad_gates.sum(0) if has_bias else None


@substitute("aten::_thnn_fused_lstm_cell_backward", on="cpu", by=ELEMENTWISE)
def lstm_cell_backward_for_both(*arguments: Any, **_: Any) -> tuple:
    grad_gates, grad_cx, grad_bias = lstm_cell_backward(*arguments)
    return grad_gates, grad_gates, grad_cx, grad_bias, grad_bias


@substitute("aten::_thnn_fused_gru_cell", on="cpu", by=ELEMENTWISE)
def gru_cell(from_input: Tensor, from_hidden: Tensor, hx: Tensor, *biases: Any, **_: Any) -> tuple:
    inputs, hiddens = _biased(from_input, biases[0]).chunk(3, 1), _biased(from_hidden, biases[1]).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return (new + update * (hx - new)).contiguous(), torch.cat([reset, update, new, hx, hiddens[2]], 1)


@substitute("aten::_thnn_fused_gru_cell_backward", on="cpu", by=ELEMENTWISE)
def gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool, *_: Any, **__: Any) -> tuple:
    reset, update, new, hx, hidden_new = workspace.chunk(5, 1)
    grad_update = aten.sigmoid_backward(grad * (hx - new), update)
    grad_new = aten.tanh_backward(grad * (1 - update), new)
    grad_reset = aten.sigmoid_backward(grad_new * hidden_new, reset)
    to_input = torch.cat([grad_reset, grad_update, grad_new], 1)
    to_hidden = torch.cat([grad_reset, grad_update, grad_new * reset], 1)
    biases = (to_input.sum(0), to_hidden.sum(0)) if has_bias else (None, None)
    return to_input, to_hidden, (grad * update).contiguous(), *biases
