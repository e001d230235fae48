import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from tests.operators.substituting import close, differentiate, layout, overload, prepared, run

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
RESERVE = torch.empty(0, dtype=torch.uint8)
MODES = {"RNN_RELU": 0, "RNN_TANH": 1, "LSTM": 2, "GRU": 3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("form", ["time_first", "batch_first", "packed"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True}),
        (nn.LSTM, {"proj_size": 2}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"bidirectional": True, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {}),
    ],
)
def test_cudnn_and_miopen(kind, options, form):
    batch_first, sizes = form == "batch_first", [3, 3, 2, 1] if form == "packed" else []
    net = kind(5, 4, 2, batch_first=batch_first, **options)
    stacked, named = 2 + 2 * net.bidirectional, dict(net.named_parameters())
    x = torch.randn({"time_first": (2, 3, 5), "batch_first": (3, 2, 5), "packed": (9, 5)}[form])
    states = [torch.randn(stacked, 3, net.proj_size or 4), torch.randn(stacked, 3, 4)][
        : 1 + (kind is nn.LSTM)
    ]

    def module(x, *rest):
        given = PackedSequence(x, torch.tensor(sizes)) if sizes else x
        parameters = dict(zip(named, rest[len(states) :], strict=True))
        out, last = torch.func.functional_call(
            net, parameters, (given, rest[:2] if kind is nn.LSTM else rest[0])
        )
        return out.data if sizes else out, last

    weights = [weight.detach() for weight in named.values()]
    expected, incoming, grads = differentiate(module, [x, *states, *weights])
    head, hidden = (x, weights, len(weights) // stacked), [*states, None][:2]
    mode, tail = (MODES[net.mode], 4), (2, batch_first, 0.0, True, net.bidirectional, sizes, None)
    saved = torch.empty(0), *hidden, expected[0], *[*incoming, None][:3]

    result = run("_cudnn_rnn", *head, None, *hidden, *mode, net.proj_size, *tail)
    close(result[: len(expected)], expected)
    assert (result[0].transpose(0, 1) if batch_first else result[0]).is_contiguous()
    close(run("_cudnn_rnn_backward", *head, *saved, *mode, net.proj_size, *tail, RESERVE, [True] * 4), grads)
    if not net.proj_size and not sizes:
        close(run("miopen_rnn", *head, *hidden, *mode, *tail, fake=False)[: len(expected)], expected)
        close(run("miopen_rnn_backward", *head, *saved, *mode, *tail, RESERVE, [True] * 4, fake=False), grads)


@pytest.mark.parametrize("mode", [2, 3])
def test_backward_compiles_whole_and_takes_missing_gradients(mode):
    weights = [weight.detach() for weight in (nn.LSTM if mode == 2 else nn.GRU)(5, 4).parameters()]
    x, state, out = torch.randn(2, 3, 5), torch.randn(1, 3, 4), torch.randn(2, 3, 4)
    saved = torch.empty(0), state, state.clone() if mode == 2 else None, out, out, None, None
    args = x, weights, 4, *saved, mode, 4, 0, 1, False, 0.0, True, False, [], None, RESERVE, [True] * 4
    function, positional, _ = prepared("_cudnn_rnn_backward", "cpu", args, {})
    with torch.no_grad():
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)
        close(compiled(*positional), function(*positional))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_onednn_layer_matches_the_real_kernel(biased, reverse):
    weights = [weight.detach() for weight in nn.LSTM(5, 4, bias=biased).parameters()]
    given = torch.randn(2, 3, 5), *(weights * 2)[:4], torch.randn(3, 4), torch.randn(3, 4)
    args = *given, reverse, [], 2, 4, 1, biased, False, True, True
    *outputs, workspace = overload("mkldnn_rnn_layer")(*args)
    close(run("mkldnn_rnn_layer", *args, on="cuda"), outputs)
    incoming = [torch.randn_like(output) for output in outputs]
    args = *given, *outputs, *incoming, reverse, 2, 4, 1, biased, True, False, [], True, workspace
    actual = run("mkldnn_rnn_layer_backward", *args, on="cuda")
    expected = overload("mkldnn_rnn_layer_backward")(*args)
    close(actual, expected)
    assert list(map(layout, actual)) == list(map(layout, expected))


def test_lstm_cell():
    def cell(from_input, from_hidden, cx, one, other):
        return torch.lstm_cell(
            from_input + from_hidden, [cx, cx], torch.eye(16), torch.zeros(16, 4), one, other
        )

    given = [torch.randn(shape) for shape in [(3, 16), (3, 16), (3, 4), 16, 16]]
    expected, incoming, grads = differentiate(cell, given)
    hy, cy, workspace = run("_thnn_fused_lstm_cell", *given, like_real=[0, 1, 2])
    close([hy, cy], expected)
    saved = given[2], cy, workspace, True
    close(run("_thnn_fused_lstm_cell_backward", *incoming, *saved), grads)
    name = "_thnn_fused_lstm_cell_backward_impl"
    parts = run(name, incoming[0], None, *saved, like_real=[0, 1, 2]), run(name, None, incoming[1], *saved)
    close([a + b for a, b in zip(*parts, strict=True)], grads[1:4])


def test_gru_cell():
    def cell(from_input, from_hidden, hx, one, other):
        rows = zip(from_input, from_hidden, hx, strict=True)
        weights = torch.eye(12), torch.zeros(12, 4)
        return torch.cat([torch.gru_cell(i[None], h[None], *weights, one, other + g) for i, g, h in rows])

    given = [torch.randn(shape) for shape in [(3, 12), (3, 12), (3, 4), 12, 12]]
    expected, [grad], grads = differentiate(cell, given)
    hy, workspace = run("_thnn_fused_gru_cell", *given)
    close(hy, expected)
    assert workspace.shape == (3, 20)
    close(run("_thnn_fused_gru_cell_backward", grad, workspace, True), grads)
