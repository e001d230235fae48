"""The plain values that a trace records: tensors, parameters, timings and process groups.

Every stage passes them on as they are, so they belong to none. `leaves` and `map_leaves` walk argument lists.
"""

import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any, Literal, NamedTuple

_LISTED_LAYOUTS = 8
_SHAPE = re.compile(r"\[(\d{1,18}(?:, ?\d{1,18}){0,63})\]", re.ASCII)


class TensorRef(NamedTuple):
    """A tensor as one node saw it. Both ids are addresses, which later tensors reuse."""

    id: int
    storage: int  # 0: it has none (sparse, MKLDNN, jagged).
    offset: int  # In elements.
    numel: int
    itemsize: int
    device: str
    dtype: str  # torch's name, such as "float32"; an unknown spelling is kept as written.
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None in traces that lack them.
    range: tuple[int, int] | None = None  # Inclusive bounds of its values.
    data: Callable[[], bytes] | None = None  # Its elements in row-major order, where saved and sound.
    number: bool | int | float | complex | None = None  # The Python number that it stood for, if saved.


class Opaque(NamedTuple):
    """An argument of which the trace kept only the type: Object, Generator, ComplexDouble and the like."""

    type: str


class Packed(NamedTuple):
    """Quantised weights, which an op takes as a C++ object. This is their layout, without their values."""

    id: int
    kind: str  # linear, convolution, embedding, or cell: one layer and direction of an LSTM or a GRU.
    dtype: str
    shape: tuple[int, ...]  # A cell's is the sizes of its gates, its input and its hidden state.
    per_channel: bool
    bias: bool
    # A convolution's stride, padding, output padding, dilation, groups and transpose; a cell's reduce_range.
    settings: tuple[tuple[int, ...], ...]


class Library(NamedTuple):
    """What registered a custom operator in the original. It is only ever shown, never loaded."""

    module: str | None
    file: str | None


class Exact(float):
    """A float known at full precision. A plain float in a trace was rounded to six decimals."""


JITTER_US = 5.0  # A kernel's timestamps are rounded, and converted from another clock.
LATENCY_US = 20.0  # Once nothing holds it back, a kernel starts within this time.
# The kernels of NCCL and its ports, of symmetric memory, and the all-reduces that LLM servers bring along.
COMMUNICATION = re.compile(r"[nr]ccl|mscclpp|all_?reduce|multimem_|cross_device_reduce|^gloo:", re.IGNORECASE)


@lru_cache(maxsize=8192)
def is_transfer(kernel_name: str) -> bool:
    return bool(COMMUNICATION.search(kernel_name))


KernelKey = tuple[int | None, float]  # The stream and the start, which no two kernels share.


class Kernel(NamedTuple):
    """A span of work that ran apart from the calling thread: on a GPU stream, or in a gloo worker."""

    name: str
    start_us: float
    duration_us: float
    stream: int | None
    thread: int | None = None  # The system's number for a gloo worker.
    grid: tuple[int, ...] = ()  # Three numbers for the grid, then three for the block.
    nbytes: int | None = None  # For a copy or a memset.
    held_by: tuple[KernelKey, ...] = ()  # It was kept from starting until one of these had ended.

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us

    @property
    def key(self) -> KernelKey:
        return self.stream, self.start_us


def fingerprint(name: str, grid: tuple[int, ...]) -> int:
    """A short form of a kernel, by which a graph's capture finds it in a profile. It is 0 for a copy."""
    return zlib.crc32(f"{name}{grid}".encode(errors="replace")) if grid else 0


@dataclass(slots=True)
class Timing:
    """What a node cost in the original run, the nodes below it included."""

    start_us: float  # On the profile's clock; only differences within one trace mean anything.
    host_us: float
    device_us: float | None = None  # None if the profile has no GPU activity, or lost some of this node's.
    kernels: tuple[Kernel, ...] = ()
    other_shapes: bool = False  # The profiled step gave this op other shapes than the traced one.
    other_size: bool = False  # The trace was resized. Its kernels still tell streams, but no time holds.


@dataclass(frozen=True)
class Group:
    """A process group."""

    name: str
    description: str
    ranks: tuple[int, ...]  # Global ranks, written out in full.
    backend: str


class Module(NamedTuple):
    """An nn.Module of the original."""

    path: str  # As `named_modules` gives it. An outermost module, which has none, goes by its class.
    type: str
    parent: "Module | None" = None

    def lineage(self) -> "list[Module]":
        """Itself, and then the modules around it."""
        found = [self]
        while found[-1].parent:
            found.append(found[-1].parent)
        return found


def with_ancestors(modules: Iterable[Module | None]) -> list[Module]:
    """These modules and all around them, each once and after its parent."""
    distinct = filter(None, dict.fromkeys(modules))
    return list(dict.fromkeys(each for module in distinct for each in module.lineage()[::-1]))


class CallSite(NamedTuple):
    """Where in the original's code a call was made."""

    module: Module | None = None
    source: str | None = None  # The innermost line of the user's own code, such as "model.py:88".
    compiled: bool = False  # Within a function that torch.compile wraps.

    @property
    def module_path(self) -> str | None:
        return self.module.path if self.module else None


NO_SITE = CallSite()


CALL_LABEL = re.compile(r"\w+\.forward#\d+")


def call_label(module_class: str, number: int) -> str:
    """The recorder puts it around each call of an outermost module within a function that is the step."""
    return f"{module_class}.forward#{number}"


def describe_op(node: int | None, name: str, module: str | None, source: str | None) -> str:
    """For messages: "node 812 (aten::addmm) in blocks.3.mlp.up at model.py:88"."""
    return f"node {node} ({name}){describe_site(module, source)}"


def describe_site(module: str | None, source: str | None) -> str:
    return (f" in {module}" if module else "") + (f" at {source}" if source else "")


MemoryKind = Literal["parameters", "gradients", "optimizer state", "activations", "other"]


@dataclass(frozen=True, eq=False)
class Allocation:
    """One block of the original's tensor memory. A place in the step is the id of the latest node begun."""

    nbytes: int
    made_at: int | None  # None: before the step.
    freed_at: int | None  # None: it outlived the step.
    storage: int | None = None  # Its id in the trace, if it is older than the step.
    kind: MemoryKind | None = None

    @property
    def is_permanent(self) -> bool:
        return self.made_at is None and self.freed_at is None


@dataclass(frozen=True)
class DeviceMemory:
    """What the recorder saw of the tensor memory on one device during the traced step."""

    peak_bytes: int
    unknown_bytes: int  # Alive throughout, and in none of the allocations. Only a GPU's allocator tells.
    allocations: tuple[Allocation, ...]


def leaves(tree: list[Any], kind: type) -> list[Any]:
    """The items of one type in nested argument lists."""
    found = []
    for item in tree:
        if type(item) is kind:
            found.append(item)
        elif type(item) is list:
            found += leaves(item, kind)
    return found


def map_leaves(tree: list[Any], kind: type, change: Callable[[Any], Any]) -> list[Any]:
    """A copy of nested argument lists, with `change` applied to the items of one type."""
    return [
        map_leaves(item, kind, change) if type(item) is list else change(item) if type(item) is kind else item
        for item in tree
    ]


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def extent(ref: TensorRef) -> int:
    """How many elements a storage needs to hold this view."""
    if not ref.numel:
        return 0
    if ref.strides is None:
        return ref.offset + ref.numel
    return ref.offset + 1 + sum(map(mul, ref.shape, ref.strides)) - sum(ref.strides)


def strides_of(ref: TensorRef) -> tuple[int, ...]:
    """The recorded strides, or contiguous ones where the trace has none."""
    if ref.strides is not None:
        return ref.strides
    strides, step = [], 1
    for size in reversed(ref.shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def may_be_offsets(shape: tuple[int, ...], low: int, high: int, rows: Iterable[int]) -> bool:
    """A vector that runs from 0 to another argument's row count holds offsets: no index reaches that far."""
    return low == 0 and len(shape) == 1 and 1 < shape[0] < high and high in rows


def byte_range(ref: TensorRef) -> range:
    """The part of its storage that a view spans."""
    return range(ref.offset * ref.itemsize, extent(ref) * ref.itemsize)


def layout_text(ref: TensorRef) -> str:
    """Such as "float32[8, 64]"."""
    return f"{ref.dtype}{list(ref.shape)}"


def shapes_text(layouts: list[str]) -> str:
    """A call's tensors in one line, from their `layout_text`s."""
    if len(layouts) > 3 and len(set(layouts)) == 1:
        return f"{len(layouts)} of {layouts[0]}"
    rest = len(layouts) - _LISTED_LAYOUTS
    return ", ".join(layouts[:_LISTED_LAYOUTS]) + f" and {rest} more" * (rest > 0)


@lru_cache(maxsize=8192)
def elements_in(shapes: str) -> int:
    """The elements of the shapes in any text that gives each as a list of numbers."""
    return sum(prod(map(int, sizes.split(","))) for sizes in _SHAPE.findall(shapes))


class Parameter(NamedTuple):
    """A parameter in an operator's schema."""

    name: str
    type: str  # As the schema means it, such as "Optional[ScalarType]".
    keyword_only: bool
    written: bool
    is_out: bool
    has_default: bool
    default: Any

    @property
    def bare_type(self) -> str:
        """Without its `Optional[...]`."""
        return self.type[len("Optional[") : -1] if self.type.startswith("Optional[") else self.type
