"""What Python's frames and modules show of torch.compile and of nn.Module. It imports no compiler."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch

from etreplay.core.script_clock import script_clock

Function = TypeVar("Function", bound=Callable[..., Any])

_CALL_MODULE = torch.nn.Module._call_impl.__code__
_COMPILE_WRAPPERS = {"compile_wrapper": True, "_fn": False}  # Those of `compile`, and of `disable`.
_SETTERS = {
    *("__set__", "__setattr__", "set_flags", "preferred_blas_library", "preferred_linalg_library"),
    *("set_default_dtype", "set_float32_matmul_precision", "use_deterministic_algorithms"),
}
NOTABLE_NAMES = {_CALL_MODULE.co_name, "forward", "backward", *_COMPILE_WRAPPERS, *_SETTERS}


def never_compiled(function: Function, nor_its_calls: bool = True) -> Function:
    """Keep torch.compile off a function that runs in the midst of the program's code, at no cost per call."""
    frames = torch._C._dynamo.eval_frame
    inner = frames._FrameAction.SKIP if nor_its_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, inner)
    )
    return function


class Uncompiled:
    """The context that `make` gives. torch.compile sees none of its own code, but does see its block."""

    @never_compiled
    def __init__(self, make: Callable[..., AbstractContextManager[None]], *args: Any) -> None:
        with script_clock:
            self._context = make(*args)

    @never_compiled
    def __enter__(self) -> None:
        with script_clock:
            self._context.__enter__()

    @never_compiled
    def __exit__(self, *error: Any) -> bool | None:
        with script_clock:
            return self._context.__exit__(*error)


@partial(never_compiled, nor_its_calls=False)
def call_in_stance(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A compiled call reads the stance as it starts, and a step that begins within it sets that later."""
    dynamo, switch = sys.modules.get("torch._dynamo.eval_frame"), torch._C._dynamo.eval_frame.set_eval_frame
    if not (dynamo and dynamo._stance.stance == "force_eager"):
        return function(*args, **kwargs)
    before = switch(None)
    try:
        return function(*args, **kwargs)
    finally:
        switch(before)


def stack() -> Iterator[FrameType]:
    """This thread's frames, the innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the copy that it gives out, and so tensors that its code deletes.

    Inductor's graphs fail if a tensor dies later than it did in their capture. In 3.10, emptying that copy
    would delete the variables, but there a caller keeps its arguments alive anyway.
    """
    found = dict(kept := frame.f_locals)
    if (3, 11) <= sys.version_info < (3, 13) and sys.getrefcount(kept) == 3:  # Or else `locals()` has it too.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)  # It is written back only once.
        kept.clear()
    return found


def module_called(frame: FrameType) -> torch.nn.Module | None:
    """If the frame is a module's call, hooks included, or a `forward` that was called directly."""
    code, caller = frame.f_code, frame.f_back
    is_direct = code.co_name == "forward" and not (caller and caller.f_code is _CALL_MODULE)
    if code is not _CALL_MODULE and not is_direct:
        return None
    module = locals_of(frame).get("self")
    return module if issubclass(type(module), torch.nn.Module) else None


def turns_compiling(frame: FrameType) -> bool | None:
    """Whether the frame turns torch.compile on or off for what it calls; None if neither."""
    is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
    turns_on = _COMPILE_WRAPPERS.get(frame.f_code.co_name) if is_dynamos else None
    disabled = locals_of(frame).get("fn") if turns_on is False else None
    # `checkpoint` is disabled too, but Dynamo has a way of its own to compile it.
    return None if getattr(disabled, "__module__", None) == "torch.utils.checkpoint" else turns_on


def sets_switch(frame: FrameType) -> bool:
    """Whether the frame may change one of torch's global switches, other than the attention backends."""
    if frame.f_code.co_name not in _SETTERS:
        return False
    module = str(frame.f_globals.get("__name__"))
    return module == "torch" or module.startswith("torch.backends")


def is_generated(frame: FrameType) -> bool:
    """Whether Inductor generated the frame's code, which it keeps in files."""
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


def compilations() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def compiled_mode() -> str:
    """The mode of a replay that matches the backends which it has used."""
    code, trees = (sys.modules.get(f"torch._inductor.{name}") for name in ("codecache", "cudagraph_trees"))
    has_inductor = bool(code and code.PyCodeCache.modules)
    containers = trees.get_obj(trees.local, "tree_manager_containers").values() if trees else ()
    if any(each.tree_manager for each in containers):
        return "pt2-cuda-graph" if has_inductor else "cuda-graph"
    return "pt2" if has_inductor else "eager"


@contextmanager
def before_compiling(callback: Callable[[], None]) -> Iterator[None]:
    def on_start(arguments: object) -> None:
        callback()

    if (callbacks := sys.modules.get("torch._dynamo.callback")) is None:
        yield
        return
    callbacks.callback_handler.register_start_callback(on_start)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset` has removed it.
            callbacks.callback_handler.remove_start_callback(on_start)
