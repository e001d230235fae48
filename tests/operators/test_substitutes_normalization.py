import pytest
import torch
from torch.nn import functional

from tests.operators.substituting import applies, close, differentiate, layout, overload, run

RESERVE = torch.empty(0, dtype=torch.uint8)
ALL = [True, True, True]
HALVES = [torch.float16, torch.bfloat16]
LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def image(memory_format=torch.contiguous_format, dtype=torch.float32):
    return torch.randn(6, 4, 3, 2, dtype=dtype).contiguous(memory_format=memory_format)


def batch_norm_reference(x, weight, bias):
    """The output, its gradient, the inputs' gradients and the running statistics."""
    running = torch.zeros(4), torch.ones(4)
    wide = [tensor.float() for tensor in (x, weight, bias)]
    out, [grad], grads = differentiate(lambda x, *p: functional.batch_norm(x, *running, *p, True), wide)
    return out, grad.to(x.dtype), grads, running


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
@pytest.mark.parametrize("memory_format", LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.01)])
def test_library_batch_norm(library, memory_format, dtype, tolerance):
    x, weight, bias = image(memory_format, dtype), torch.randn(4), torch.randn(4)
    expected, grad, grads, statistics = batch_norm_reference(x, weight, bias)
    name, running = f"{library}_batch_norm", (torch.zeros(4), torch.ones(4))
    real = [0, 1, 2] if library == "miopen" else []  # A fake cudnn_batch_norm needs a CUDA build.
    out, mean, invstd = run(name, x, weight, bias, *running, True, 0.1, 1e-5, like_real=real)[:3]
    reserve = [RESERVE] if library == "cudnn" else []
    saved = weight, *running, mean, invstd, 1e-5, *reserve
    actual = run(f"{name}_backward", x, grad.contiguous(), *saved)
    close([out, running, actual], [expected, statistics, grads], tolerance)
    assert layout(actual[0]) == layout(x)
    out = run(name, x, weight, bias, *running, False, 0.1, 1e-5, like_real=real)[0]
    close(out, functional.batch_norm(x.float(), *running, weight, bias), tolerance)


@pytest.mark.parametrize("dtype", HALVES)
def test_batch_norm_with_half_parameters(dtype):
    x, weight, bias = image(dtype=dtype), torch.randn(4, dtype=dtype), torch.randn(4, dtype=dtype)
    expected, grad, grads, statistics = batch_norm_reference(x, weight, bias)
    running = torch.zeros(4, dtype=dtype), torch.ones(4, dtype=dtype)
    args = x, weight, bias, *running, True, 0.1, 1e-5
    result = run("native_batch_norm", *args)
    assert [tensor.dtype for tensor in result] == [dtype, torch.float32, torch.float32]
    back = grad, x, weight, *running, *result[1:], True, 1e-5, ALL
    actual = run("native_batch_norm_backward", *back)
    assert [tensor.dtype for tensor in actual] == [dtype] * 3
    close([result[0], running, actual], [expected, statistics, grads], 0.05)
    assert applies("native_batch_norm", "cpu", args, result)
    assert applies("native_batch_norm_backward", "cpu", back, actual)
    assert not applies("native_batch_norm", "cpu", args, torch.native_batch_norm(*args))


def test_batch_norm_saves_statistics_in_evaluation_as_cuda_does():
    args = image(), None, None, torch.randn(4), torch.rand(4) + 1, False, 0.1, 1e-5
    result, native = run("native_batch_norm", *args, like_real=[0, 1, 2]), torch.native_batch_norm(*args)
    close(result[0], native[0])
    assert applies("native_batch_norm", "cpu", args, result)
    assert not applies("native_batch_norm", "cpu", args, native)


@pytest.mark.parametrize("memory_format", LAYOUTS)
def test_sync_batch_norm_over_two_uneven_ranks(memory_format):
    x, weight, bias = image(memory_format), torch.randn(4), torch.randn(4)
    expected, grad, grads, statistics = batch_norm_reference(x, weight, bias)
    ranks = list(zip(grad.split([2, 4]), x.split([2, 4]), strict=True))
    counts, running = torch.tensor([12, 24], dtype=torch.int32), (torch.zeros(4), torch.ones(4))
    local = map(torch.stack, zip(*(run("batch_norm_stats", part, 1e-5) for _, part in ranks), strict=True))
    shared = run("batch_norm_gather_stats_with_counts", x, *local, *running, 0.1, 1e-5, counts.float())
    outs = [run("batch_norm_elemt", part, weight, bias, *shared, 1e-5) for _, part in ranks]
    sums = [run("batch_norm_backward_reduce", *rank, *shared, weight, *ALL) for rank in ranks]
    sums = [one + other for one, other in zip(*sums, strict=True)]
    back = [run("batch_norm_backward_elemt", *rank, *shared, weight, *sums[:2], counts) for rank in ranks]
    close([torch.cat(outs), running, torch.cat(back), sums[2:]], [expected, statistics, grads])
    assert layout(outs[0]) == layout(back[0]) == layout(ranks[0][1])


def test_gathering_made_up_statistics_stays_finite():
    running, made_up = (torch.zeros(4), torch.ones(4)), (torch.randn(2, 4), torch.randn(2, 4).relu())
    result = run("batch_norm_gather_stats", image(), *made_up, *running, 0.1, 1e-5, 0)
    assert all(tensor.isfinite().all() for tensor in (*result, *running))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_from_half_to_float(name):
    x = torch.randn(3, 5).half()
    expected, [grad], grads = differentiate(lambda x: getattr(torch, name)(x, 1), [x.float()])
    out = run(f"_{name}", x, 1, True, like_real=[0])
    back = grad, out, 1, torch.float16
    actual = run(f"_{name}_backward_data", *back, like_real=[0])
    close([out, actual], expected + grads, 1e-3)
    assert applies(f"_{name}", "cpu", (x, 1, True), [out])
    assert not applies(f"_{name}", "cpu", (x, 1, False), [x])
    assert applies(f"_{name}_backward_data", "cpu", back, [actual])
    assert not applies(f"_{name}_backward_data", "cpu", (grad, out, 1, torch.float32), [grad])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("affine", [True, False])
def test_layer_norm_with_cuda_statistics(dtype, affine):
    given = [torch.randn(shape, dtype=dtype) for shape in [(3, 8), 8, 8]][: 3 if affine else 1]
    wide = [tensor.float() for tensor in given]
    expected, [grad], grads = differentiate(lambda x, *p: functional.layer_norm(x, [8], *p), wide)
    x, *parameters = [*given, None, None][:3]
    args = x, [8], *parameters, 1e-5
    result = run("native_layer_norm", *args, like_real=[0, 1, 2])
    back = grad.to(dtype), x, [8], *result[1:], *parameters, [True, affine, affine]
    actual = run("native_layer_norm_backward", *back, like_real=range(len(given)))
    close([result[0], actual], expected + grads, 0.05)
    assert applies("native_layer_norm", "cpu", args, result)
    assert applies("native_layer_norm_backward", "cpu", back, actual)
    assert not applies("native_layer_norm", "cuda", args, result)
    assert not applies("native_layer_norm", "cpu", args, torch.native_layer_norm(*args))


def test_mixed_channels_last_group_norm_matches_the_cpu(device="cpu"):
    def both(name, *args):
        expected = overload(name)(*args)
        actual = run(name, *(a.to(device) if torch.is_tensor(a) else a for a in args), on="cuda")
        assert applies(name, "cuda", args, expected)
        assert list(map(layout, actual)) == list(map(layout, expected))
        close([tensor.cpu() for tensor in actual], expected, 0.02)
        return expected

    x, grad = (image(torch.channels_last, torch.float16) for _ in range(2))
    weight, sizes = torch.randn(4), (6, 4, 6, 2)
    result = both("native_group_norm", x, weight, weight, *sizes, 1e-5)
    both("native_group_norm_backward", grad, x, *result[1:], weight, *sizes, ALL)
    assert not applies("native_group_norm", "cuda", (image(), weight, weight, *sizes, 1e-5), result)


def test_mixed_layer_norm_keeps_the_cpu_dtypes(device="meta"):
    x, weight = torch.randn(3, 8).bfloat16(), torch.randn(8)
    args = x, [8], weight, weight, 1e-5
    result = torch.native_layer_norm(*args)
    back = x, x, [8], *result[1:], weight, weight, ALL
    for name, given in ("native_layer_norm", args), ("native_layer_norm_backward", back):
        expected = overload(name)(*given)
        actual = run(name, *(a.to(device) if torch.is_tensor(a) else a for a in given), on="cuda")
        assert applies(name, "cuda", given, expected)
        assert list(map(layout, actual)) == list(map(layout, expected))


@pytest.mark.parametrize("shape", [[2], [3, 2], [6, 4, 3, 2]])
def test_rms_norm_backward(shape):
    x, weight = image(), torch.randn(shape)
    _, [grad], grads = differentiate(lambda x, w: functional.rms_norm(x, shape, w, 1e-5), [x, weight])
    rstd = overload("_fused_rms_norm")(x, shape, weight, 1e-5)[1]
    close(
        run("_fused_rms_norm_backward", grad, x, shape, rstd, weight, [True, True], like_real=[0, 1]), grads
    )
