"""Seeing each launch of a Triton kernel, Inductor's or hand-written, and giving it a node in the trace."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from etreplay.torch_private.frames import never_compiled, stack
from etreplay.torch_private.graphs import tell_op_listeners
from etreplay.torch_private.profiler import is_profiling
from etreplay.torch_private.recording import close_label, open_label

_homes: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


class Generated(NamedTuple):
    """A kernel of Inductor's, just after a launch."""

    name: str
    module: str  # The file of the code that calls it, which holds its source.
    variable: str  # Its name there.
    config: dict[str, Any]  # The one that tuning chose.
    arguments: tuple[Any, ...]
    parameters: list[str]  # Their names. A grid may follow them.


class ByHand(NamedTuple):
    """A launch of a `triton.jit` function, once any autotuner has chosen."""

    function: Any
    arguments: dict[str, Any]  # Each parameter's.
    options: dict[str, Any]  # Such as num_warps.
    grid: list[int]


@contextmanager
def watching_launches(
    around: Callable[[ByHand], AbstractContextManager[None]], after: Callable[[Generated], None] | None = None
) -> Iterator[None]:
    """Neither library is imported here, since one that is not loaded launches nothing."""
    with ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if jit := sys.modules.get("triton.runtime.jit"):
            replace(jit.JITFunction, "run", _watching_by_hand(jit.JITFunction.run, around))
        if compiler := sys.modules.get("triton.compiler.compiler"):
            kernel = compiler.CompiledKernel
            replace(kernel, "__getitem__", _watching_warmed_up(kernel.__getitem__, around))
        if after and (runtime := sys.modules.get("torch._inductor.runtime.triton_heuristics")):
            replace(runtime.CachingAutotuner, "run", _watching_generated(runtime.CachingAutotuner.run, after))
        yield


def kernel_node(name: str, arguments: list[Any]) -> AbstractContextManager[Any]:
    """An op's, as Inductor makes them. That takes a profiler, and without one it is a label's."""
    return (
        torch._C._profiler._RecordFunctionFast(name, arguments) if is_profiling() else _label(name, arguments)
    )


@contextmanager
def _label(name: str, arguments: list[Any]) -> Iterator[None]:
    label = open_label(name, *arguments)
    try:
        tell_op_listeners(has_ended=False)
        yield
    finally:
        close_label(label)
    tell_op_listeners(has_ended=True)


def _watching_by_hand(
    run: Callable[..., Any], around: Callable[[ByHand], AbstractContextManager[None]]
) -> Callable[..., Any]:
    @functools.wraps(run)
    def watched(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:  # It only compiles.
            return run(self, *args, grid=grid, warmup=warmup, **kwargs)
        given = dict(zip(self.arg_names, args, strict=False)) | kwargs
        arguments = {each.name: given.pop(each.name, each.default) for each in self.params}
        grid = grid(arguments) if callable(grid) else grid
        with around(ByHand(self, arguments, given, list(map(int, grid)))):
            return run(self, *args, grid=grid, warmup=warmup, **kwargs)

    return never_compiled(watched)


def _watching_warmed_up(
    on_grid: Callable[..., Any], around: Callable[[ByHand], AbstractContextManager[None]]
) -> Callable[..., Any]:
    """For `kernel.warmup(...)[grid](...)`, which bypasses the function."""

    def watched_on_grid(self: Any, grid: Any) -> Any:
        run, function = on_grid(self, grid), getattr(self.src, "fn", None)
        if function is None:  # It was compiled from Triton's IR.
            return run

        def watched(*args: Any, **kwargs: Any) -> Any:
            options = {name: getattr(self.metadata, name) for name in ("num_warps", "num_stages")}
            arguments = dict(zip(function.arg_names, args, strict=False))
            with around(ByHand(function, arguments, options, list(map(int, grid)))):
                return run(*args, **kwargs)

        return never_compiled(watched)

    return never_compiled(watched_on_grid)


def _watching_generated(run: Callable[..., Any], after: Callable[[Generated], None]) -> Callable[..., Any]:
    @functools.wraps(run)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        name, has_node = (
            self.inductor_meta.get("kernel_name", "triton_"),
            torch.autograd.profiler._is_profiler_enabled,
        )
        with nullcontext() if has_node else kernel_node(name, list(args)):
            result = run(self, *args, **kwargs)
        for chosen in (launcher.config for launcher in self.launchers[:1]):
            config = chosen.kwargs | {"num_warps": chosen.num_warps, "num_stages": chosen.num_stages}
            after(Generated(name, *_home_of(self), config, args, list(self.triton_meta["signature"])))
        return result

    return never_compiled(watched)


def _home_of(kernel: Any) -> tuple[str, str]:
    """Its own file will not do: a template names none, and a kernel from a remote cache has none."""
    if kernel not in _homes:
        for namespace in (frame.f_globals for frame in stack() if "AsyncCompile" in frame.f_globals):
            kernels = {name: each for name, each in namespace.items() if type(each) is type(kernel)}
            _homes.update({each: (namespace["__file__"], name) for name, each in kernels.items()})
    return _homes.get(kernel, ("", ""))


class Definition(NamedTuple):
    """Of a function that Triton compiles."""

    source: str  # Without its decorators.
    scope: dict[str, Any]
    decorator: str


def definition_of(value: Any) -> Definition | None:
    """None for anything but a `triton.jit` or `triton.constexpr_function` function."""
    jit = sys.modules["triton.runtime.jit"]
    if type(value) is jit.JITFunction:
        names = "do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug"
        settings = ", ".join(f"{name}={own!r}" for name in names if (own := getattr(value, name)))
        return Definition(value.src, value.get_capture_scope(), f"triton.jit({settings})")
    if type(value) is jit.ConstexprFunction:
        return Definition(value.src, value.get_capture_scope(), "triton.constexpr_function")
    return None


def constant_parameters(function: Any) -> set[str]:
    return {each.name for each in function.params if each.is_constexpr}
