"""The functions that generated code calls besides torch's own.

An exported script gets a copy of each one that it needs, so they use only torch and one another.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

# Around ops


def with_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    """A copy in the recorded layout, for an op that rejects the one that it would get here."""
    if list(tensor.stride()) == list(strides) or 0 in strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def with_grad_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return function(*args, **kwargs)


def set_storage(tensor: torch.Tensor, source: torch.Tensor, *layout: Any) -> torch.Tensor:
    return tensor.set_(source.untyped_storage(), *layout)


def wait_for(*works: Any) -> None:
    for work in works:
        work.wait()


def stand_in(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> "Pending":
    """A collective without other ranks. It makes up what they would send, beside the caller's stream."""
    fresh = [out for out in outputs if type(out) is torch.Tensor and not any(out is x for x in inputs)]
    if not (fresh and fresh[0].is_cuda):
        make_up(fresh)
        return Pending()
    current = torch.cuda.current_stream(fresh[0].device)
    side = stream_beside(current)
    side.wait_stream(current)
    with torch.cuda.stream(side):
        make_up(fresh)
    return Pending(side.record_event())


class Pending:
    def __init__(self, *events: torch.cuda.Event) -> None:
        self.events = events

    def wait(self) -> None:
        for event in self.events:
            event.wait()


@cache
def stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device)


def make_up(tensors: list[torch.Tensor]) -> None:
    """One copy fills each, from overlapping stretches of noise."""
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.is_contiguous() and tensor.numel():
            values, length = noise(tensor.dtype, tensor.device), math.gcd(tensor.numel(), 4096)
            rows = tensor.numel() // length
            shifted = values.as_strided((rows, length), (int(rows + length <= len(values)), 1))
            tensor.view(rows, length).copy_(shifted)
        else:
            tensor.zero_()


@cache
def noise(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    values = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0), device="cpu") * 0.02
    return values.to(dtype).to(device)


def mark_copy(on_gpu: torch.Tensor, on_host: torch.Tensor) -> torch.cuda.Event | None:
    """`on_host` is only there to keep this after the copy. A dry run's fake tensors get no event."""
    return torch.cuda.current_stream(on_gpu.device).record_event() if type(on_gpu) is torch.Tensor else None


def await_copy(event: torch.cuda.Event | None) -> None:
    if event is not None:
        event.synchronize()


class Streams:
    """CUDA streams by number. Stream 0 is the caller's; the others start after it, and join it at the end.

    Those in `early` run on from step to step without waiting for the rest.
    """

    def __init__(self, device: torch.device, count: int, early: Sequence[int] = ()) -> None:
        self.device, self.count, self.early = device, count, early
        self._streams: list[torch.cuda.Stream] = []  # Made on first use, so that planning needs no GPU.
        self._events: dict[int, torch.cuda.Event] = {}

    def sides(self) -> list[torch.cuda.Stream]:
        self._streams = self._streams or [torch.cuda.Stream(self.device) for _ in range(self.count)]
        return self._streams[1:]

    def fork(self) -> None:
        """Under capture the current stream is another one, and this draws the others into the capture."""
        self._streams = [torch.cuda.current_stream(self.device), *self.sides()]
        for number, side in enumerate(self._streams):
            if number and number not in self.early:
                side.wait_stream(self._streams[0])

    def join(self) -> None:
        main, *sides = self._streams
        torch.cuda.set_stream(main)
        for side in sides if 0 not in self.early else ():
            main.wait_stream(side)

    def switch(self, stream: int) -> None:
        torch.cuda.set_stream(self._streams[stream])

    def record(self, stream: int, event: int) -> None:
        if event not in self._events:
            self._events[event] = torch.cuda.Event()
        self._events[event].record(self._streams[stream])

    def wait(self, stream: int, event: int) -> None:
        self._streams[stream].wait_event(self._events[event])

    def hold(self, stream: int, tensor: torch.Tensor) -> None:
        """Without this the allocator would reuse the memory as soon as its own stream was done with it."""
        tensor.record_stream(self._streams[stream])


# Making inputs


def view(flat: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """Detached, it is a tensor in its own right, as a parameter is, and not a view that autograd tracks."""
    return flat.as_strided(shape, strides, offset).detach()


def reinterpret(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    raw = flat.view(torch.uint8)
    return raw[: raw.numel() // dtype.itemsize * dtype.itemsize].view(dtype)


def quantised(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.quantize_per_tensor(torch.rand(shape, device=device), 0.1, 0, dtype)


def packed_weights(
    seed: int,
    kind: str,
    dtype: torch.dtype,
    shape: Sequence[int],
    per_channel: bool,
    bias: bool,
    settings: Sequence[Sequence[int]],
) -> Any:
    """Made-up weights for a quantised op, packed for the current engine."""
    ops, generator = torch.ops.quantized, torch.Generator().manual_seed(seed)
    if kind == "cell":
        biases = [torch.zeros(shape[0], dtype=torch.float32)] * 2
        layers = [
            packed_weights(seed, "linear", dtype, [shape[0], size], per_channel, bias, [])
            for size in shape[1:]
        ]
        if dtype == torch.float16:
            return ops.make_quantized_cell_params_fp16(*layers)
        return ops.make_quantized_cell_params_dynamic(*layers, *biases, any(settings[0]))
    is_transposed = kind == "convolution" and settings[5][0]
    axis, groups = (1, settings[4][0]) if is_transposed else (0, 1)
    weight = torch.rand(shape, generator=generator, dtype=torch.float32).sub_(0.5).div_(shape[-1] ** 0.5)
    offsets = torch.zeros(shape[axis] * groups, dtype=torch.float32) if bias else None
    if dtype == torch.float16:
        return ops.linear_prepack_fp16(weight, offsets)
    scale = 1 / 254 / shape[-1] ** 0.5
    if per_channel:
        zero_points = torch.zeros(shape[axis], dtype=torch.float32 if kind == "embedding" else torch.int64)
        weight = torch.quantize_per_channel(
            weight, torch.full([shape[axis]], scale), zero_points, axis, dtype
        )
    else:
        weight = torch.quantize_per_tensor(weight, scale, 0, dtype)
    if kind != "convolution":
        return (
            ops.embedding_bag_prepack(weight) if kind == "embedding" else ops.linear_prepack(weight, offsets)
        )
    stride, padding, output_padding, dilation, [groups], _ = settings
    if is_transposed:
        pack = ops.conv_transpose3d_prepack if len(shape) == 5 else ops.conv_transpose2d_prepack
        return pack(weight, offsets, stride, padding, output_padding, dilation, groups)
    pack = ops.conv3d_prepack if len(shape) == 5 else ops.conv2d_prepack
    return pack(weight, offsets, stride, padding, dilation, groups)


def sparse(shape: Sequence[int], count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    indices = torch.stack([torch.randint(size, (count,), device=device) for size in shape])
    values = torch.ones(count, dtype=dtype, device=device)
    return torch.sparse_coo_tensor(indices, values, list(shape), check_invariants=False)


def dropout_state(seed: int, device: torch.device) -> torch.Tensor:
    """The random state of cuDNN's RNNs. The probability is no part of it: each call gives that again."""
    with torch.cuda.device(device):
        return torch.ops.aten._cudnn_init_dropout_state(0.5, True, seed, dtype=torch.uint8, device=device)


def normal(like: torch.Tensor, seed: int, period: int, std: float) -> torch.Tensor:
    """A pattern for `tile`, without denormals, which are slow."""
    values = torch.randn(period, 2, generator=torch.Generator().manual_seed(seed)) * std
    return pattern(like, values.abs().clamp_(min=torch.finfo(like.dtype).tiny).copysign_(values))


def uniform(like: torch.Tensor, seed: int, period: int, low: float, high: float) -> torch.Tensor:
    """A pattern for `tile`, which keeps clear of both ends of the range."""
    inside = torch.rand(period, 2, generator=torch.Generator().manual_seed(seed)) * 0.98 + 0.01
    return pattern(like, low + (high - low) * inside)


def pattern(like: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
    """Two periods, so that `tile` can start anywhere."""
    values = torch.view_as_complex(pairs.float()) if like.is_complex() else pairs[:, 0]
    return values.repeat(2).to(like.dtype).to(like.device)


def tile(flat: torch.Tensor, values: torch.Tensor, start: int) -> None:
    """Floats repeat a pattern, so that filling them again runs at the speed of a copy."""
    period = len(values) // 2
    rows, rest = divmod(len(flat), period)
    if rows:
        flat[: rows * period].view(rows, period).copy_(values[start : start + period])
    (flat[rows * period :] if rows else flat).copy_(values[start : start + rest])


def fill_integers(flat: torch.Tensor, seed: int, low: int, high: int) -> None:
    flat.copy_(torch.randint(low, high + 1, flat.shape, generator=torch.Generator().manual_seed(seed)))


def fill_mask(flat: torch.Tensor, seed: int, count: int) -> None:
    flat.copy_(torch.randperm(len(flat), generator=torch.Generator().manual_seed(seed)) < count)


def fill_positive_definite(flat: torch.Tensor, seed: int, shape: Sequence[int]) -> None:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    flat.copy_((noise @ noise.mT / shape[-1] + torch.eye(shape[-1])).reshape(-1))


def fill_encoded(flat: torch.Tensor, text: bytes) -> None:
    """Fill a tensor with contents that an exported script carries."""
    import base64
    import zlib

    flat.copy_(torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=flat.dtype))
