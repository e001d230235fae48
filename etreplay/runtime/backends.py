"""What gloo and NCCL can do, and what runs in the place of what they cannot."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from etreplay.core.collectives import REDUCING, kind_of
from etreplay.core.recorded import TensorRef
from etreplay.operators.enums import TORCH_DTYPES, name_of
from etreplay.torch_private.collectives import Request, Start, Tensors, starter

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
_NCCL_DTYPES = ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class Works:
    """Several works as one, with something left to do once they are over."""

    def __init__(self, works: list[Any], then: Callable[[], object] | None = None) -> None:
        self._works, self._then = works, then

    def wait(self) -> None:
        for work in self._works:
            if work is not None:
                work.wait()
        if self._then:
            self._then()


class Nccl:
    name = "NCCL"

    def offers(self, form: str, dtype: str = "float32", reduce_op: str | None = None) -> bool:
        return form != "all_gather_lists" and dtype in _NCCL_DTYPES and reduce_op not in _REDUCTIONS[-3:]


class Gloo:
    """Each release of torch teaches gloo more, so this tries calls out, on a group of this rank alone."""

    name = "gloo"

    def __init__(self, own_group: Any) -> None:
        self._group = own_group
        self._known: dict[tuple[str, str, str | None], bool] = {}

    def offers(self, form: str, dtype: str = "float32", reduce_op: str | None = None) -> bool:
        key = form, dtype, reduce_op
        if key not in self._known:
            self._known[key] = form in ("send", "recv", "barrier") or self._try(*key)
        return self._known[key]

    def _try(self, form: str, dtype: str, reduce_op: str | None) -> bool:
        inputs, outputs = ([torch.empty(2, dtype=TORCH_DTYPES[dtype], device="cpu")] for _ in range(2))
        try:
            starter(self._group, Request(form, reduce_op))(inputs, outputs).wait()
        except (RuntimeError, ValueError, TypeError):
            return False
        return True


def adapt(
    backend: Gloo | Nccl,
    group: Any,
    request: Request,
    sides: tuple[list[TensorRef], list[TensorRef]],
    uneven: bool,
) -> tuple[Start, list[str]]:
    """A way to start `request` on this backend, and how it differs from what was recorded.

    Every member must come to the same way, so that follows only from what the members agree on.
    """
    notes: list[str] = []
    inputs, outputs = sides
    dtype = next((ref.dtype for ref in inputs + outputs), "float32")
    reduces, averages = kind_of(request.form) in REDUCING, False
    if reduces and request.reduce_op not in _REDUCTIONS:
        notes.append(f"a sum in place of {request.reduce_op}")
        request = request._replace(reduce_op="sum")
    wire_dtype = None
    form = "all_reduce" if reduces else request.form
    if backend.offers(form) and not backend.offers(form, dtype):
        wire_dtype = TORCH_DTYPES[dtype].to_real() if TORCH_DTYPES[dtype].is_complex else torch.uint8
        notes.append(f"the same bytes as {name_of(wire_dtype)}, since {backend.name} lacks {dtype}")
        if reduces and wire_dtype == torch.uint8:
            request = request._replace(reduce_op="max")  # Sums of bytes would make invalid numbers.
    elif reduces and not backend.offers(_probed(request.form), dtype, request.reduce_op):
        averages = request.reduce_op == "avg"
        other = "a sum and a division" if averages else "max"
        notes.append(f"{other}, since {backend.name} lacks {request.reduce_op}")
        request = request._replace(reduce_op="sum" if averages else "max")
    flattens = wire_dtype is not None or (
        backend.name == "gloo" and _needs_flat(request.form, inputs, outputs)
    )
    if request.form == "all_to_all_base" and uneven:
        scale = TORCH_DTYPES[dtype].itemsize // wire_dtype.itemsize if wire_dtype else 1
        request = request._replace(
            input_splits=_splits(request.input_splits, inputs[0], group.size(), scale if flattens else 0),
            output_splits=_splits(request.output_splits, outputs[0], group.size(), scale if flattens else 0),
        )
    if request.form in ("all_gather", "reduce_scatter"):
        uneven = len({ref.numel for ref in max(sides, key=len)}) > 1
    lacks_shares = uneven and backend.name == "gloo"
    if request.form in _REBUILT and (lacks_shares or not backend.offers(request.form)):
        rebuild, means = _REBUILT[request.form]
        notes.append(f"{means}, since {backend.name} lacks this form of {kind_of(request.form)}")
        start, flattens = rebuild(group, request._replace(is_async=True)), True
    else:
        start = starter(group, request)
    start = _averaged(start, group.size()) if averages else start
    return _flattened(start, wire_dtype) if flattens else start, notes


def flat(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A dense tensor's memory, whatever the order of its dimensions."""
    is_dense = tensor.is_contiguous() or _is_dense(tensor.shape, tensor.stride())
    view = tensor.as_strided([tensor.numel()], [1]) if is_dense else tensor.reshape(-1)
    return view.view(dtype) if dtype else view


def _probed(form: str) -> str:
    return form if form not in _REBUILT else "all_reduce"


def _is_dense(shape: Any, strides: Any) -> bool:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) == prod(shape)


def _needs_flat(form: str, inputs: list[TensorRef], outputs: list[TensorRef]) -> bool:
    """NCCL looks only at how many elements there are, and gloo at shapes and strides too."""
    if form in ("send", "recv"):
        return any(
            ref.strides is None or list(ref.strides) != sorted(ref.strides, reverse=True)
            for ref in inputs + outputs
        )
    if form in ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"):
        return len({ref.shape for ref in inputs + outputs}) > 1
    if kind_of(form) in ("all_gather", "reduce_scatter") and form != "all_gather_lists":
        pairs = zip(inputs, outputs, strict=False)
        return any(
            one.shape[1:] != other.shape[1:] or not (one.shape and other.shape) for one, other in pairs
        )
    return False


def _splits(recorded: Any, ref: TensorRef, members: int, scale: int) -> list[int]:
    """Each member's part, in rows, or with a `scale` in elements of the flat tensor."""
    rows = list(recorded) or [ref.shape[0] // members] * members
    return [count * prod(ref.shape[1:]) * scale for count in rows] if scale else rows


def _flattened(start: Start, dtype: torch.dtype | None) -> Start:
    return lambda ins, outs: start([flat(each, dtype) for each in ins], [flat(each, dtype) for each in outs])


def _averaged(start: Start, members: int) -> Start:
    def divide(outputs: Tensors) -> None:
        for output in outputs:
            output.div_(members, rounding_mode=None if output.is_floating_point() else "trunc")

    return lambda inputs, outputs: Works([start(inputs, outputs)], lambda: divide(outputs))


def _by_broadcasts(group: Any, request: Request) -> Start:
    starts = [starter(group, Request("broadcast", peer=root)) for root in range(group.size())]

    def start(inputs: Tensors, outputs: Tensors) -> Works:
        for position, own in enumerate(inputs):
            outputs[group.rank() * len(inputs) + position].copy_(own)
        return Works([starts[at // len(inputs)]([each], [each]) for at, each in enumerate(outputs)])

    return start


def _by_reduces(group: Any, request: Request) -> Start:
    starts = [starter(group, Request("reduce", request.reduce_op, root)) for root in range(group.size())]

    def start(inputs: Tensors, outputs: Tensors) -> Works:
        own = group.rank()
        parts = [outputs[0].copy_(each) if root == own else each.clone() for root, each in enumerate(inputs)]
        return Works([reduce([part], [part]) for reduce, part in zip(starts, parts, strict=True)])

    return start


def _by_one_exchange(group: Any, request: Request) -> Start:
    def start(inputs: Tensors, outputs: Tensors) -> Works:
        sent, received = ([each.numel() for each in side] for side in (inputs, outputs))
        arrived = outputs[0].new_empty(sum(received))
        exchange = starter(group, Request("all_to_all_base", input_splits=sent, output_splits=received))
        work = exchange([torch.cat(inputs)], [arrived])
        return Works([work], lambda: torch.split_with_sizes_copy(arrived, received, out=outputs))

    return start


_REBUILT = {
    "all_gather": (_by_broadcasts, "a broadcast from each rank"),
    "all_gather_lists": (_by_broadcasts, "a broadcast from each rank"),
    "reduce_scatter": (_by_reduces, "a reduce to each rank"),
    "all_to_all": (_by_one_exchange, "all_to_all_single"),
}
