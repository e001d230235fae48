import pytest
import torch
from torch.nn import functional

from etreplay.operators import rules
from tests.operators.substituting import applies, close, differentiate, layout, overload, prepared, run

PADDING, STRIDE, DILATION, FLAGS = [2, 1], [1, 2], [2, 1], (False, False)
FLOAT8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="some of the ops are newer")
def test_every_substituted_op_exists():
    names = [
        name for name, found in rules._substitutes.items() if "substitutes" in found[-1].function.__module__
    ]
    packets = {name.removeprefix("aten::").partition(".")[0] for name in names if name.startswith("aten::")}
    assert len(packets) > 50
    assert [packet for packet in packets if not hasattr(torch.ops.aten, packet)] == []


@pytest.mark.parametrize("last", [None, 0, 1])
def test_convolutions(last):
    x, weight = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last)
        if index == last
        else torch.randn(shape)
        for index, shape in enumerate([(2, 4, 7, 6), (4, 2, 3, 3)])
    )
    bias, settings = torch.randn(4), (PADDING, STRIDE, DILATION, 2)
    usual = STRIDE, PADDING, DILATION, 2
    expected = functional.conv2d(x, weight, bias, *usual)
    out = run("cudnn_convolution", x, weight, *settings, *FLAGS, True)
    close(out + bias[:, None, None], expected)
    assert out.is_contiguous(memory_format=torch.contiguous_format if last is None else torch.channels_last)
    close(run("mkldnn_convolution", x, weight, bias, *settings, on="cuda"), expected)
    for name in "miopen_convolution", "miopen_depthwise_convolution":
        close(run(name, x, weight, bias, *settings, *FLAGS), expected)
    for library in "cudnn", "miopen":
        close(run(f"{library}_convolution_relu", x, weight, bias, *usual), expected.relu())
        added = run(f"{library}_convolution_add_relu", x, weight, out, 0.5, bias, *usual)
        close(added, (expected + out / 2).relu())

    expected = functional.conv_transpose2d(x, weight, None, STRIDE, PADDING, [0, 1], 2, DILATION)
    settings = PADDING, [0, 1], STRIDE, DILATION, 2, *FLAGS
    close(run("cudnn_convolution_transpose", x, weight, *settings, True), expected)
    close(run("miopen_convolution_transpose", x, weight, None, *settings), expected)


def test_native_convolutions():
    x, weight, bias = torch.randn(2, 3, 7, 6, 5), torch.randn(6, 1, 3, 3, 3), torch.randn(6)
    settings = bias, [1, 2, 1], [1, 0, 1], [2, 1, 1]
    close(run("conv_depthwise3d", x, weight, [3] * 3, *settings), functional.conv3d(x, weight, *settings, 3))
    args = x, torch.randn(6, 3, 3, 3, 3), [3] * 3, *settings[:3]
    close(run("slow_conv3d_forward", *args, on="cuda"), overload("slow_conv3d_forward")(*args))
    x, weight, settings = x[..., 0], weight[..., 0], (bias, STRIDE, PADDING, DILATION)
    close(run("_conv_depthwise2d", x, weight, [3, 3], *settings), functional.conv2d(x, weight, *settings, 3))
    actual = run("_nnpack_spatial_convolution", x[:, :1], weight, bias, PADDING, STRIDE, on="cuda")
    close(actual, functional.conv2d(x[:, :1], weight, bias, STRIDE, PADDING))


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_products_with_an_output_dtype(name):
    batch, adds = (2,) * name.startswith("b"), "add" in name
    given = [torch.randn(*batch, *shape).bfloat16() for shape in [(3, 5), (3, 4), (4, 5)]][not adds :]
    options = {"beta": 2, "alpha": 3} if adds else {}
    expected = getattr(torch, name)(*(tensor.double() for tensor in given), **options)
    actual, out = run(f"{name}.dtype", *given, torch.float32, **options), torch.empty(expected.shape)
    run(f"{name}.dtype_out", *given, torch.float32, out=out, **options)
    assert actual.dtype == torch.float32
    close([actual, out], [expected, expected])


def test_product_with_block_scales():
    left, right = torch.randn(16, 256).to(FLOAT8), torch.randn(128, 256).to(FLOAT8).t()
    rows, blocks = torch.rand(16, 2), torch.rand(2, 1)
    halves = zip(left.float().chunk(2, 1), right.float().chunk(2), rows.t(), blocks, strict=True)
    args = left, right, rows, blocks, None, None, torch.float32
    close(run("_scaled_mm", *args), sum(a @ b * row[:, None] * block for a, b, row, block in halves))
    assert applies("_scaled_mm", "cpu", args, [])
    assert not applies("_scaled_mm", "cpu", (left, right, torch.rand(16, 1), torch.rand(1, 128)), [])


@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_scaled_grouped_product(ranks):
    left, right = torch.randn(2, 16, 32).to(FLOAT8), torch.randn(2, 48, 32).to(FLOAT8)
    rows, columns = torch.rand(2, 16), torch.rand(2, 48)
    expected = left.float() @ right.float().mT * rows[..., None] * columns[:, None]
    if ranks == (2, 3):
        left, rows, expected, size = left.flatten(0, 1), rows.flatten(), expected.flatten(0, 1), 16
    elif ranks == (3, 2):
        right, columns, expected, size = right.flatten(0, 1), columns.flatten(), torch.cat([*expected], 1), 48
    elif ranks == (2, 2):
        left, right = (tensor.transpose(0, 1).flatten(1) for tensor in (left, right))
        rows, columns, size = rows.flatten(), columns.flatten(), 32
    offsets = None if ranks == (3, 3) else torch.tensor([size, 2 * size], dtype=torch.int32)
    close(run("_scaled_grouped_mm", left, right.mT, rows, columns, offsets), expected, 0.02)


def test_int4_weights():
    values, x = torch.randint(16, (64, 128), dtype=torch.uint8), torch.randn(3, 128)
    packed = run("_convert_weight_to_int4pack", values[:, ::2] << 4 | values[:, 1::2], 8, like_real=[0])
    scales = torch.rand(4, 64, 2)
    scale, zero = scales.repeat_interleave(32, 0).unbind(-1)
    close(run("_weight_int4pack_mm", x, packed, 32, scales), x @ ((values.t() - 8.0) * scale + zero), 1e-3)


def test_fused_dropout_is_given_the_share_to_keep():
    x = torch.randn(4000)
    out, mask = run("_fused_dropout", x, 0.8, like_real=[0, 1])
    assert mask.float().mean() == pytest.approx(0.8, abs=0.03)
    close([out, run("_masked_scale", x, mask, 1.25)], [torch.where(mask.bool(), x / 0.8, 0)] * 2)


@pytest.mark.parametrize("name", ["_cudnn_ctc_loss", "_cudnn_ctc_loss.Tensor"])
def test_ctc_loss(name):
    log_probs = torch.randn(6, 2, 4).log_softmax(2).requires_grad_()
    targets, lengths = torch.tensor([1, 2, 3, 1, 2], dtype=torch.int32), [[6, 6], [3, 2]]
    loss = functional.ctc_loss(log_probs, targets, *lengths, reduction="none")
    if "." in name:
        lengths = torch.tensor(lengths, dtype=torch.int32)
    actual = run(name, log_probs.detach(), targets, *lengths, 0, True, False, fake=False)
    close(actual, [loss, *torch.autograd.grad(loss.sum(), log_probs)])


def test_spatial_transformer():
    size, theta, x = (2, 3, 4, 5), torch.randn(2, 2, 3), torch.randn(2, 3, 6, 6)
    [grid], [grad], grads = differentiate(lambda t: functional.affine_grid(t, size, True), [theta])
    close(run("cudnn_affine_grid_generator", theta, *size), grid)
    close(run("cudnn_affine_grid_generator_backward", grad, *size), grads)
    out, [grad], grads = differentiate(lambda *t: functional.grid_sample(*t, align_corners=True), [x, grid])
    close(run("cudnn_grid_sampler", x, grid), out)
    close(run("cudnn_grid_sampler_backward", x, grid, grad), grads)


def test_log_sigmoid_without_a_buffer():
    x = torch.randn(3, 4)
    expected, [grad], grads = differentiate(functional.logsigmoid, [x])
    out, buffer = run("log_sigmoid_forward", x, like_real=[0, 1])
    close([out, run("log_sigmoid_backward", grad, x, buffer)], expected + grads)
    assert applies("log_sigmoid_forward", "cpu", [x], [out, buffer])
    assert not applies("log_sigmoid_backward", "cpu", [grad, x, x], grads)


def test_add_relu():
    x, other = torch.randn(2, 6)
    expected = overload("_add_relu.Tensor")(x, other, alpha=2)
    close(run("_add_relu.Tensor", x, other, alpha=2, on="cuda"), expected)
    run("_add_relu_.Tensor", x, other, alpha=2, on="cuda")
    close(x, expected)


def test_pinning_copies_and_recording_a_stream_does_nothing():
    x = torch.randn(3, 4).t()
    pinned = run("_pin_memory", x)
    assert run("record_stream", pinned, None) is None
    assert torch.equal(pinned, x) and layout(pinned) == layout(x) and pinned.data_ptr() != x.data_ptr()


def compile_cases():
    x, vector, state = torch.randn(2, 4, 6, 8), torch.rand(4) + 1, torch.zeros((), dtype=torch.int64)
    tokens, offsets = torch.randn(6, 2, 8), torch.tensor([0, 2, 6], dtype=torch.int32)
    saved = x, torch.randn(2, 4, 32), state, state, 0.0, [True] * 4, True
    extents = offsets, offsets, 4, 4, 0.0, True
    return {
        "cudnn_batch_norm": (x, vector, vector, None, None, True, 0.1, 1e-5),
        "cudnn_batch_norm_backward": (x, x, vector, None, None, vector, vector, 1e-5, None),
        "cudnn_convolution": (x, x[..., :2, :2], PADDING, STRIDE, DILATION, 1, *FLAGS, True),
        "_scaled_dot_product_flash_attention": (x, x, x, 0.0, True),
        "_scaled_dot_product_efficient_attention_backward": (x, x, x, x, torch.randn(2, 4, 6, 6), *saved),
        "_flash_attention_backward": (*[tokens] * 5, torch.randn(2, 6), *extents, state, state),
        "mm.dtype": (tokens[0].half(), tokens[1].t().half(), torch.float32),
    }


@pytest.mark.parametrize("name", compile_cases())
def test_compiles_to_one_graph(name):
    function, positional, keywords = prepared(name, "cpu", compile_cases()[name], {})
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)
    with torch.no_grad():
        close(compiled(*positional, **keywords), function(*positional, **keywords))
