"""Watching operator calls for what the Execution Trace observer leaves out.

A dispatch mode would show in the trace, and changes the path that autograd and torch.compile take. A kernel
at the BackendSelect key does neither: it runs just before the backend's, also for calls made from C++, and
passing the call on from there adds no node.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from etreplay.torch_private.frames import never_compiled

Operator = torch._ops.OpOverload
Watcher = Callable[[Operator, list[Any]], None]
RangeOf = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_LOG_ERRORS_ONLY = 2
_KEY = torch._C.DispatchKey.BackendSelect
# The observer calls the first on each integer input, or in torch 2.11 the others. Each with what it returns.
_RANGE_QUERIES: dict[Operator, Any] = {
    torch.ops.aten.aminmax.default: slice(2),
    torch.ops.aten.min.default: 0,
    torch.ops.aten.max.default: 1,
}
_RANGE_KEYS = (
    _KEY,
    torch._C.DispatchKey.PythonTLSSnapshot,
)  # A tensor subclass gets a call after the second.
_COMPOSITE_KEYS = (
    torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional,
    torch._C.DispatchKey.CompositeExplicitAutograd,
)

# Another thread may still be inside a kernel when it is unregistered, so none is ever freed.
_kernels_in_use: list[object] = []


def operators_named(wanted: Callable[[str], bool]) -> Iterator[Operator]:
    """Every overload whose name, such as aten::add, is wanted and whose calls can be watched."""
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        if not wanted(name):
            continue
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        if not has_kernel(full_name, _KEY) and not has_kernel(full_name, "CompositeImplicitAutograd"):
            namespace, short_name = name.split("::")
            yield getattr(getattr(getattr(torch.ops, namespace), short_name), overload or "default")


def name_of(operator: Operator) -> str:
    return operator._schema.name


def parameters_of(operator: Operator) -> list[Any]:
    return operator._schema.arguments


def takes_numbers_as_tensors(operator: Operator) -> bool:
    return operator.namespace == "aten" and torch._C._should_allow_numbers_as_tensors(operator._opname)


@contextmanager
def watching(
    operators: Iterable[Operator],
    watcher: Watcher,
    range_of: RangeOf,
    others_paused: Callable[[], AbstractContextManager[None]],
) -> Iterator[None]:
    """Show `watcher` each call first, with the arguments in schema order and None for defaults.

    `range_of` answers the observer's own calls. The dispatcher's tables change only within `others_paused`.
    """
    kernels = {(operator, _KEY): _watching_kernel(operator, watcher) for operator in operators}
    for operator, key in product(_RANGE_QUERIES, _RANGE_KEYS) if _is_observed() else ():
        usual = kernels.get((operator, key)) or _passing_on(operator, key)
        kernels[operator, key] = _range_kernel(usual, range_of, _RANGE_QUERIES[operator])
    libraries = {name: torch.library.Library(name, "IMPL") for name in {op.namespace for op, _ in kernels}}
    try:
        with others_paused():
            for (operator, key), kernel in kernels.items():
                libraries[operator.namespace].impl(operator, kernel, key.name, with_keyset=True)
                _kernels_in_use.append(torch.library.get_kernel(operator, key))
        yield
    finally:
        with others_paused():
            for library in libraries.values():
                library._destroy()


@functools.cache
def _is_observed() -> Callable[[], bool] | None:
    """The function that tells whether this thread's ops are observed, which the observer's own are not."""
    function = getattr(ctypes.PyDLL(torch._C.__file__), "_ZN2at23isRecordFunctionEnabledEv", None)
    if function:
        function.restype = ctypes.c_bool
    return function


def _passing_on(operator: Operator, key: torch._C.DispatchKey) -> Callable[..., Any]:
    if key == _KEY:
        return lambda keys, *args, **kwargs: operator.redispatch(keys.remove(_KEY), *args, **kwargs)
    return torch.library.get_kernel(operator, key).call_boxed


def _range_kernel(usual: Callable[..., Any], range_of: RangeOf, part: Any) -> Callable[..., Any]:
    is_observed = _is_observed()

    def kernel(keys: torch._C.DispatchKeySet, tensor: torch.Tensor, **kwargs: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):  # A number that C++ had wrapped, as in `x * 2`.
            tensor = torch.tensor(tensor, device="cpu")
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        if kwargs or not (is_integer and is_observed) or is_observed():
            return usual(keys, tensor, **kwargs)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return range_of(tensor)[part]

    return never_compiled(kernel)


def _watching_kernel(operator: Operator, watcher: Watcher) -> Callable[..., Any]:
    names = [parameter.name for parameter in parameters_of(operator)]
    tensor_slots = [
        i for i, parameter in enumerate(parameters_of(operator)) if str(parameter.type) == "Tensor"
    ]

    def kernel(keys: torch._C.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *(kwargs.get(name) for name in names[len(args) :])]
        numbers = [i for i in tensor_slots if not isinstance(arguments[i], torch.Tensor | None)]
        with torch._C.DisableTorchFunction():
            watcher(operator, arguments)
            if numbers:
                return _call_with_numbers(operator, keys.remove(_KEY), list(args), kwargs, numbers)
        return operator.redispatch(keys.remove(_KEY), *args, **kwargs)

    return never_compiled(kernel)


def _call_with_numbers(
    operator: Operator,
    keys: torch._C.DispatchKeySet,
    args: list[Any],
    kwargs: dict[str, Any],
    slots: list[int],
) -> Any:
    """Pass on a call that has Python numbers as Tensor arguments, which `redispatch` refuses."""
    if takes_numbers_as_tensors(operator):
        for key in (keys.highestPriorityTypeId(), *_COMPOSITE_KEYS):
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
                return operator._op_dk(key, *args, **kwargs)
    other = next((value for value in args if isinstance(value, torch.Tensor)), args[slots[0]])
    for slot in slots:
        args[slot] = torch.scalar_tensor(args[slot], dtype=torch.result_type(other, args[slot]))
    return operator.redispatch(keys, *args, **kwargs)


@contextmanager
def custom_ops_observable() -> Iterator[None]:
    """Turn off the shortcut by which newer releases call a `custom_op`, since profilers miss it."""
    operators = [definition._opoverload for definition in torch._library.custom_ops.OPDEFS.values()]
    shortcut: list[Any] = [each for each in operators if getattr(each, "_pyobj_dispatcher", None) is not None]
    for operator in shortcut:
        operator._enable_pyobj_dispatch(False)
    try:
        yield
    finally:
        for operator in shortcut:
            operator._enable_pyobj_dispatch(True)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The real memory behind a tensor, if it is dense. Fake tensors have none."""
    if is_traceable_wrapper_subclass(tensor):  # Such as a DTensor.
        inner = (getattr(tensor, name, None) for name in tensor.__tensor_flatten__()[0])
        return [storage for each in inner if isinstance(each, torch.Tensor) for storage in storages_of(each)]
    with torch._C.DisableTorchFunction(), suppress(RuntimeError):  # As for a sparse tensor.
        if takes_over_dispatch(tensor):
            return []
        storage = torch.Tensor.untyped_storage(tensor)
        if storage.device.type in ("cpu", "cuda") and storage.nbytes() and storage.data_ptr():
            return [storage]
    return []


def takes_over_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class handles ops in Python, as a DTensor or a fake tensor does."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def gradients_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors' gradients. Autograd alone may hold them, with no Python object yet."""
    with torch._C.DisableTorchFunction():
        return [each.grad for each in tensors if each.is_leaf and each.grad is not None]


def mark(label: str, *tensors: torch.Tensor) -> None:
    """Leave an empty node in the trace, below the op that is running."""
    close_label(open_label(label, *tensors))


def open_label(label: str, *tensors: torch.Tensor) -> Any:
    return torch.autograd._record_function_with_args_enter(label, *tensors)


def close_label(handle: Any) -> None:
    torch.autograd._record_function_with_args_exit(handle)


@contextmanager
def without_cpp_warnings() -> Iterator[None]:
    """Silence C++ warnings: the observer logs a stack trace for each tensor that it cannot describe."""
    with ExitStack() as undo:
        with suppress(OSError, ValueError):  # A build with glog has no such variable.
            level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
            undo.callback(setattr, level, "value", level.value)
            level.value = max(level.value, _LOG_ERRORS_ONLY)
        yield


def set_observed(observed: bool) -> None:
    """Set whether profilers and observers see this thread's ops."""
    torch.autograd._enable_record_function(observed)


def class_of(script_object: Any) -> str:
    return script_object._type().name()


def registration_of(name: str) -> tuple[str | None, list[str]]:
    """The module of an operator's `custom_op`, and the files that torch says registered it."""
    definition = torch._library.custom_ops.OPDEFS.get(name)
    overloads = [each for each in torch._C._dispatch_get_all_op_names() if each.partition(".")[0] == name]
    files = re.findall(r"registered at (.+?):\d+", "".join(map(torch._C._dispatch_dump, overloads)))
    return getattr(definition and definition._init_fn, "__module__", None), files


def group_name(boxed_group: Any) -> str:
    return dist.ProcessGroup.unbox(boxed_group).group_name


def reduce_op_name(boxed_op: Any) -> str:
    return dist.ReduceOp.RedOpType(boxed_op.op()).name.lower()


def process_groups() -> list[Any]:
    """The groups that this rank belongs to, oldest first."""
    return list(dist.distributed_c10d._world.pg_map)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def has_backward_threads() -> bool:
    """Whether autograd has started its threads. Once it has, a forked child cannot differentiate."""
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has ended.
            names.append(path.read_bytes())
    return any(name.startswith(b"pt_autograd") for name in names)


def forget_registration(observer: torch.profiler.ExecutionTraceObserver) -> None:
    """Keep `observer` from unregistering, which would remove whichever observer the process has."""
    observer._registered = False


def gpus_in_use() -> list[int]:
    """The GPUs that have a context. Synchronising any other would create one, and take memory there."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch._C._cuda_hasPrimaryContext(index)]  # type: ignore[attr-defined]


@contextmanager
def watching_profilers(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Call back around every profiler's life. torch allows only one at a time."""
    profile: Any = torch.autograd.profiler.profile
    prepare, leave = profile._prepare_trace, profile.__exit__

    def prepare_watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        before()
        return prepare(self, *args, **kwargs)

    def leave_watched(self: Any, *args: Any) -> Any:
        try:
            return leave(self, *args)
        finally:
            after()

    profile._prepare_trace, profile.__exit__ = prepare_watched, leave_watched
    try:
        yield
    finally:
        profile._prepare_trace, profile.__exit__ = prepare, leave
