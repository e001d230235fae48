"""CUDA's fused LSTM and GRU cells on a CPU. The workspaces hold what CUDA keeps in them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from etreplay.operators.rules import substitute

aten = torch.ops.aten

BY = "elementwise arithmetic"


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@substitute("aten::_thnn_fused_lstm_cell", on="cpu", by=BY)
def lstm(from_input: Tensor, from_hidden: Tensor, cx: Tensor, *biases: Any, **_: Any) -> tuple:
    gates = _biased(from_input, biases[0]) + _biased(from_hidden, biases[1])
    admit, forget, cell, emit = gates.chunk(4, 1)
    admit, forget, cell, emit = admit.sigmoid(), forget.sigmoid(), cell.tanh(), emit.sigmoid()
    cy = forget * cx + admit * cell
    return (emit * cy.tanh()).contiguous(), cy.contiguous(), torch.cat([admit, forget, cell, emit], 1)


@substitute("aten::_thnn_fused_lstm_cell_backward_impl", on="cpu", by=BY)
def lstm_backward(grad_hy: Any, grad_cy: Any, cx: Tensor, cy: Tensor, *rest: Any, **_: Any) -> tuple:
    workspace, has_bias = rest[:2]
    if grad_hy is None and grad_cy is None:
        return None, None, None
    admit, forget, cell, emit = workspace.chunk(4, 1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    squashed = cy.tanh()
    grad_cell = _biased(aten.tanh_backward(grad_hy * emit, squashed), grad_cy)
    parts = [
        aten.sigmoid_backward(grad_cell * cell, admit),
        aten.sigmoid_backward(grad_cell * cx, forget),
        aten.tanh_backward(grad_cell * admit, cell),
        aten.sigmoid_backward(grad_hy * squashed, emit),
    ]
    grad_gates = torch.cat(parts, 1)
    return grad_gates, (grad_cell * forget).contiguous(), grad_gates.sum(0) if has_bias else None


@substitute("aten::_thnn_fused_lstm_cell_backward", on="cpu", by=BY)
def lstm_backward_for_both(*arguments: Any, **_: Any) -> tuple:
    grad_gates, grad_cx, grad_bias = lstm_backward(*arguments)
    return grad_gates, grad_gates, grad_cx, grad_bias, grad_bias


@substitute("aten::_thnn_fused_gru_cell", on="cpu", by=BY)
def gru(from_input: Tensor, from_hidden: Tensor, hx: Tensor, *biases: Any, **_: Any) -> tuple:
    inputs, hiddens = _biased(from_input, biases[0]).chunk(3, 1), _biased(from_hidden, biases[1]).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return (new + update * (hx - new)).contiguous(), torch.cat([reset, update, new, hx, hiddens[2]], 1)


@substitute("aten::_thnn_fused_gru_cell_backward", on="cpu", by=BY)
def gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool, *_: Any, **__: Any) -> tuple:
    reset, update, new, hx, hidden_new = workspace.chunk(5, 1)
    grad_update = aten.sigmoid_backward(grad * (hx - new), update)
    grad_new = aten.tanh_backward(grad * (1 - update), new)
    grad_reset = aten.sigmoid_backward(grad_new * hidden_new, reset)
    to_input = torch.cat([grad_reset, grad_update, grad_new], 1)
    to_hidden = torch.cat([grad_reset, grad_update, grad_new * reset], 1)
    biases = (to_input.sum(0), to_hidden.sum(0)) if has_bias else (None, None)
    return to_input, to_hidden, (grad * update).contiguous(), *biases
