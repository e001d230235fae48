"""Watching CUDA graphs: their captures and launches, and what the allocator and the driver do meanwhile."""

import ctypes
import functools
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from etreplay.torch_private.frames import never_compiled

Context = AbstractContextManager[Any]

_COPY_NODES = (1, 2)  # A graph's copies and memsets. A profile shows those and its kernels, which are 0.
_MOST_EVENTS = 1 << 24
_ADDRESS = ctypes.c_void_p


def around_graphs(capturing: Callable[[object], Context], launching: Callable[[object], Context]) -> None:
    """Each of torch's ways to use a graph goes through these three methods.

    `capturing` gives a context around the whole capture. What that yields is a context for just its inside.
    """
    graph_class: Any = torch.cuda.CUDAGraph
    begin, end, launch = graph_class.capture_begin, graph_class.capture_end, graph_class.replay
    open_captures: dict[int, tuple[ExitStack, ExitStack]] = {}

    @functools.wraps(begin)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as around, ExitStack() as within:
            inside = around.enter_context(capturing(graph))
            begin(graph, *args, **kwargs)
            within.enter_context(inside)
            open_captures[id(graph)] = around.pop_all(), within.pop_all()

    @functools.wraps(end)
    def capture_end(graph: object, *args: Any, **kwargs: Any) -> None:
        around, within = open_captures.pop(id(graph), (ExitStack(), ExitStack()))
        with around:
            within.close()
            end(graph, *args, **kwargs)

    @functools.wraps(launch)
    def replay(graph: object) -> None:
        with launching(graph):
            launch(graph)

    for method in (capture_begin, capture_end, replay):
        setattr(graph_class, method.__name__, never_compiled(method))


class Work(NamedTuple):
    """A graph's kernel as a profile will show it. It is empty for a copy, or if the driver does not tell."""

    name: str = ""
    grid: tuple[int, ...] = ()  # And the block.


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (("function", _ADDRESS), ("grid", ctypes.c_uint * 6), ("rest", _ADDRESS * 5))


class GrowingGraph:
    """The graph that the current stream is capturing. The driver allows reading it meanwhile."""

    def __init__(self) -> None:
        is_amd = torch.version.hip is not None
        library, prefix = (
            (ctypes.CDLL(torch._C.__file__), "hip") if is_amd else (ctypes.CDLL("libcuda.so.1"), "cu")
        )
        info, self._nodes, self._type = (
            getattr(library, prefix + name)
            for name in ("StreamGetCaptureInfo_v2", "GraphGetNodes", "GraphNodeGetType")
        )
        self._driver = None if is_amd else library
        self._graph, status = _ADDRESS(), ctypes.c_int()
        stream = _ADDRESS(torch.cuda.current_stream().cuda_stream)
        _check(info(stream, ctypes.byref(status), None, ctypes.byref(self._graph), None, None))

    def __len__(self) -> int:
        count = ctypes.c_size_t()
        _check(self._nodes(self._graph, None, ctypes.byref(count)))
        return count.value

    def work(self) -> list[Work | None]:
        """For each node so far; None for one that a profile will not show."""
        count, kind, found = ctypes.c_size_t(len(self)), ctypes.c_int(), []
        if nodes := (_ADDRESS * count.value)():
            _check(self._nodes(self._graph, nodes, ctypes.byref(count)))
        for node in map(_ADDRESS, nodes):
            _check(self._type(node, ctypes.byref(kind)))
            found.append(
                self._kernel(node) if kind.value == 0 else Work() if kind.value in _COPY_NODES else None
            )
        return found

    def _kernel(self, node: ctypes.c_void_p) -> Work:
        launch, name = _KernelNode(), ctypes.c_char_p()
        with suppress(AttributeError, RuntimeError):  # Names came with CUDA 12.3.
            if driver := self._driver:
                _check(driver.cuGraphKernelNodeGetParams_v2(node, ctypes.byref(launch)))
                _check(driver.cuFuncGetName(ctypes.byref(name), _ADDRESS(launch.function)))
        return Work(torch._C._demangle(name.value.decode()), tuple(launch.grid)) if name.value else Work()


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"the driver's error {status}")


class Block(NamedTuple):
    """Memory that the caching allocator has handed out."""

    device: int
    address: int
    nbytes: int  # In a history, negative for a free.


def active_blocks() -> list[Block]:
    blocks = []
    for segment in torch.cuda.memory_snapshot():
        for block in (each for each in segment["blocks"] if each["state"] == "active_allocated"):
            blocks.append(Block(segment["device"], block["address"], block["size"]))
    return blocks


def storage_at(block: Block) -> Any:
    """An untyped storage that does not own the memory."""
    device = torch.device("cuda", block.device)
    return torch._C._construct_storage_from_data_pointer(block.address, device, block.nbytes)


def give_back(storage: torch.UntypedStorage) -> None:
    """Frees its memory, which a graph's pool keeps mapped. Its tensors go on pointing there."""
    torch._C._free_And_Remove_DeleterFn(storage._cdata)


def allocator_events(device: int) -> int:
    """How many blocks have been handed out or given back."""
    counts = torch.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]
    return counts["allocated"] + counts["freed"]


@contextmanager
def allocator_history(device: int) -> Iterator[list[Block]]:
    """The list is filled as the block ends. A history that the program keeps is read, and left running."""
    is_programs = torch._C._cuda_isHistoryEnabled()  # type: ignore[attr-defined]
    if not is_programs:
        torch.cuda.memory._record_memory_history(context=None, max_entries=_MOST_EVENTS)
    try:
        before, found, signs = allocator_events(device), list[Block](), {"alloc": 1, "free_requested": -1}
        yield found
        entries = [e for e in torch.cuda.memory._snapshot()["device_traces"][device] if e["action"] in signs]
        if 0 < (count := allocator_events(device) - before) <= len(entries):
            found += [Block(device, e["addr"], signs[e["action"]] * e["size"]) for e in entries[-count:]]
    finally:
        if not is_programs:
            torch.cuda.memory._record_memory_history(None)


class _Callback(ctypes.Structure):
    """at::RecordFunctionCallback. Its scopes begin with that of ops, and are followed by a few flags."""

    _fields_ = (
        ("start", _ADDRESS),
        ("end", _ADDRESS),
        ("share", ctypes.c_double),
        ("scopes", ctypes.c_bool * 40),
    )


_op_listeners: list[Callable[[bool], None]] = []


def tell_op_listeners(has_ended: bool) -> None:
    for listener in _op_listeners:
        listener(has_ended)


@never_compiled
def _on_start(result: int, call: int) -> int:
    """It returns an empty unique_ptr, in the way of x86-64."""
    _ADDRESS.from_address(result).value = None
    tell_op_listeners(has_ended=False)
    return result


@never_compiled
def _on_end(call: int, context: int) -> None:
    tell_op_listeners(has_ended=True)


# They live for ever, since torch hands a thread's callbacks on to other threads.
_START = ctypes.CFUNCTYPE(_ADDRESS, _ADDRESS, _ADDRESS)(_on_start) if platform.machine() == "x86_64" else None
_END = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS)(_on_end)


@contextmanager
def around_ops(listener: Callable[[bool], None]) -> Iterator[None]:
    """Call back, with whether it has ended, once the observer has seen an op begin or end.

    That is on this thread and in its backward passes. Unlike a profiler, it leaves CUPTI alone.
    """
    library = ctypes.PyDLL(torch._C.__file__)
    add, remove = (
        library._ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE,
        library._ZN2at14removeCallbackEm,
    )
    add.restype = ctypes.c_uint64
    callback = _Callback(ctypes.cast(_START, _ADDRESS), ctypes.cast(_END, _ADDRESS), 1.0, (True,))  # type: ignore[arg-type]
    handle = add(callback)
    _op_listeners.append(listener)
    try:
        yield
    finally:
        _op_listeners.remove(listener)
        remove(ctypes.c_uint64(handle))
