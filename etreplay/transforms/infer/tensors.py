"""The tensors that inference invents: their devices, and the pools in which an argument looks for its own."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from etreplay.core.dtypes import DTYPES
from etreplay.core.recorded import TensorRef
from etreplay.operators import traits
from etreplay.trace.kineto.arguments import Layout, shown_tensors
from etreplay.trace.model import Node, inner_ops, walk
from etreplay.transforms.infer.inner_calls import redispatches
from etreplay.transforms.infer.overloads import Overloads

_MOST_CANDIDATES = 64  # Looking no further back keeps the work linear.
UNREAD, READ, DONE = range(3)  # A tensor that is done has been read, and is unlikely to be read again.
_ids = count(1)
GPU = "cuda:0"


@dataclass(eq=False, slots=True)
class Storage:
    device: str | None  # None until an op shows it.
    nbytes: float = math.inf  # An input's is as large as its views need.
    freed_us: float = math.inf  # Known from memory events.
    busy_until_us: float = -math.inf  # A collective has it until then.
    is_read_only: bool = False
    is_gradient: bool = False  # A backward function made it, and not by recomputing.
    is_compiled: bool = False  # Compiled code made it.

    @property
    def is_input(self) -> bool:
        return self.nbytes == math.inf


@dataclass(eq=False, slots=True)
class Tensor:
    """Later calls may still correct its layout, its storage and its device."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    storage: Storage
    offset: int = 0
    is_sparse: bool = False
    guessed_strides: bool = False  # They are the kernel's choice, which fake tensors may get wrong.
    is_computed_with: bool = False  # An op has read it for more than to reshape it.
    is_read_once: bool = False  # It is a power, which only ever goes into a sum.
    identity: int = field(default_factory=_ids.__next__)  # An op that reshapes it in place keeps this.

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape, self.strides)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def extent_bytes(self) -> int:
        """How large its storage must be."""
        count = math.prod(self.shape)
        if count and self.strides:
            count = 1 + sum(
                (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
            )
        return (self.offset + count) * self.itemsize if count else 0


class Wanted(NamedTuple):
    """An argument that is looking for its tensor."""

    layout: Layout
    device: str | None
    at_us: float
    avoided: Collection[Storage] = ()
    touched_us: float = math.inf  # When the op first touches contents, if ever.
    is_written: bool = False
    is_sparse: bool = False
    is_gradient: bool = False

    def is_for(self, tensor: Tensor) -> bool:
        return tensor.shape == self.layout.shape and self.fits(tensor)

    def fits(self, tensor: Tensor) -> bool:
        """The shape is taken to be equal."""
        dtype, storage = self.layout.dtype, tensor.storage
        if dtype not in (None, tensor.dtype) or storage.freed_us < self.at_us or storage in self.avoided:
            return False
        if (self.is_gradient and not storage.is_gradient) or self.touched_us < storage.busy_until_us:
            return False
        if self.is_sparse != tensor.is_sparse or (self.is_written and storage.is_read_only):
            return False
        if self.device and storage.device not in (None, self.device):
            return False
        return tensor.guessed_strides or self.has_strides_of(tensor)

    def has_strides_of(self, tensor: Tensor) -> bool:
        _, shape, strides = self.layout
        if strides == tensor.strides or not (strides and tensor.strides):
            return True
        return all(size < 2 or a == b for size, a, b in zip(shape, strides, tensor.strides, strict=True))


class Pool:
    """Tensors that an op may read. Most are read soon, so the latest that is unread is the likeliest."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        # By state and shape. Each is an ordered set, with the latest made or read at its end.
        self._tensors: dict[tuple[int, tuple[int, ...]], dict[Tensor, None]] = defaultdict(dict)
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor, state: int = UNREAD) -> None:
        self.remove(tensor)
        self._tensors[state, tensor.shape][tensor] = None

    def remove(self, tensor: Tensor) -> None:
        for state in (UNREAD, READ, DONE):
            self._tensors[state, tensor.shape].pop(tensor, None)

    def clear(self) -> None:
        self._tensors.clear()

    def is_unread(self, tensor: Tensor) -> bool:
        return tensor in self._tensors[UNREAD, tensor.shape]

    def find(self, wanted: Wanted, state: int) -> Tensor | None:
        candidates = reversed(self._tensors[state, wanted.layout.shape])
        doubtful = None
        for tensor in filter(wanted.fits, islice(candidates, _MOST_CANDIDATES)):
            if not tensor.guessed_strides or wanted.has_strides_of(tensor):
                return tensor
            doubtful = doubtful or tensor
        return doubtful


class Inputs:
    """The tensors that no op made. Weights of one shape differ, until the model is run once more."""

    def __init__(self) -> None:
        self.made: list[Tensor] = []
        self._reusable: dict[Layout, deque[Tensor]] = {}

    def new(self, layout: Layout, device: str | None, is_sparse: bool = False) -> Tensor:
        assert layout.dtype is not None
        earlier = self._reusable.get(layout)
        if (
            earlier
            and earlier[0].is_sparse == is_sparse
            and (device is None or earlier[0].storage.device in (None, device))
        ):
            return earlier.popleft()
        self.made.append(Tensor(layout.dtype, layout.shape, layout.strides, Storage(device), 0, is_sparse))
        return self.made[-1]

    def disown(self, tensor: Tensor) -> bool:
        """Whether it was just taken for an input. It is then a result instead."""
        if is_new := tensor.storage.is_input and tensor in self.made[-_MOST_CANDIDATES:]:
            self.made.remove(tensor)
            tensor.storage.nbytes = tensor.extent_bytes
        return is_new

    def start_again(self) -> None:
        self._reusable = defaultdict(deque)
        for tensor in self.made:
            self._reusable[tensor.layout].append(tensor)


class Reinterpreted:
    """The latest results of compiled code, which it may pass on in any shape of their size."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str | None, int], deque[Storage]] = defaultdict(lambda: deque(maxlen=8))

    def add(self, tensor: Tensor) -> None:
        tensor.storage.is_compiled = True
        self._latest[tensor.dtype, math.prod(tensor.shape)].appendleft(tensor.storage)

    def clear(self) -> None:
        self._latest.clear()

    def find(self, wanted: Wanted) -> Tensor | None:
        dtype, shape, strides = wanted.layout
        for storage in self._latest.get((dtype, math.prod(shape)), ()):
            view = Tensor(dtype or "", shape, strides, storage)
            if view.extent_bytes <= storage.nbytes and wanted.fits(view):
                return view
        return None


class Numbering:
    """Turns tensors into the references that a trace holds."""

    def __init__(self, default_device: str) -> None:
        self.default_device = default_device
        self._ids: dict[object, int] = defaultdict(count(1).__next__)

    def ref(self, tensor: Tensor) -> TensorRef:
        storage = 0 if tensor.is_sparse else self._ids[tensor.storage]
        size = math.prod(tensor.shape), tensor.itemsize
        # Inference takes every accelerator for CUDA, of which torch can make fake tensors.
        device = tensor.storage.device if tensor.storage.device in ("cpu", "meta") else self.default_device
        return TensorRef(self._ids[tensor.identity], storage, tensor.offset, *size, device, *tensor.layout)  # type: ignore[arg-type]


class Devices(NamedTuple):
    """None where the op does not show it, as a view does not."""

    first: str | None
    others: str | None
    result: str | None


ON_CPU, ON_GPU, UNKNOWN = Devices("cpu", "cpu", "cpu"), Devices(GPU, GPU, GPU), Devices(None, None, None)


def devices_in_gpu_profile(node: Node, overloads: Overloads) -> Devices:
    assert node.timing is not None
    kernels = [kernel for kernel in node.timing.kernels if kernel.stream is not None]
    if not kernels and node.timing.device_us is not None:
        return ON_CPU if _computes(node, overloads) else UNKNOWN
    copies = [kernel.name for kernel in kernels if "HtoD" in kernel.name or "DtoH" in kernel.name]
    if not (copies and node.name in traits.TRANSFERS):
        return ON_GPU
    source, target = ("cpu", GPU) if "HtoD" in copies[0] else (GPU, "cpu")
    return (
        Devices(target, source, target)
        if node.name in traits.COPIES_INTO_FIRST
        else Devices(source, target, target)
    )


def _computes(node: Node, overloads: Overloads) -> bool:
    """Whether it would have launched a kernel on a GPU."""
    pending = [node]
    while pending:
        node = pending.pop()
        operator = overloads.of(node).operator if node.schema else None
        if operator is None or operator.composite or redispatches(node):
            pending += inner_ops(node)
            continue
        touches_nothing = operator.view or operator.reshapes_in_place or node.name in traits.ONLY_METADATA
        is_empty = any(0 in each.shape for call in walk([node]) for each in shown_tensors(call))
        if node.name.startswith(traits.ATEN) and not (touches_nothing or is_empty):
            return True
    return False
