"""Hooks on optimizers and modules, for finding the steps of an unmodified script."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from etreplay.torch_private.frames import Uncompiled, call_in_stance, never_compiled


class _Nesting(threading.local):
    depth = 0


def after_optimizer_steps(
    callback: Callable[[torch.optim.Optimizer], None], on_new_class: Callable[[], None]
) -> None:
    """Call back after each outermost `step()` of any optimizer made from now on, unless backward runs it.

    torch's public hooks run inside the Optimizer.step label, which a step that ended there would cut in two.
    """
    add_label = torch.optim.Optimizer.profile_hook_step
    nesting = _Nesting()

    def add_label_and_callback(method: Callable[..., Any]) -> Callable[..., Any]:
        on_new_class()
        labelled, notify = add_label(method), torch.compiler.disable(callback)

        @functools.wraps(labelled)
        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            nesting.depth += 1
            try:
                result = labelled(optimizer, *args, **kwargs)
            finally:
                nesting.depth -= 1
            if nesting.depth == 0 and torch._C._current_graph_task_id() == -1:
                notify(optimizer)
            return result

        return never_compiled(step, nor_its_calls=False)

    torch.optim.Optimizer.profile_hook_step = staticmethod(add_label_and_callback)  # type: ignore


def around_outermost_modules(
    context: Callable[[nn.Module], AbstractContextManager[None]],
) -> Callable[[], None]:
    """Run each call of a module that no other module made within `context`. Returns what undoes that.

    A global forward hook would slow every inner call down, and make torch.compile warn and compile again.
    """
    original, nesting, is_compiling = nn.Module.__call__, _Nesting(), torch.compiler.is_dynamo_compiling

    @functools.wraps(original)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self._call_impl(*args, **kwargs)
        run = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
        if nesting.depth or torch._C._current_graph_task_id() != -1:  # A checkpoint calls it in backward.
            return run(*args, **kwargs)
        if torch.jit.is_tracing() or torch.compiler.is_compiling():  # Being converted is no step.
            return run(*args, **kwargs)
        with Uncompiled(context, self):
            nesting.depth += 1
            try:
                return call_in_stance(run, *args, **kwargs)
            finally:
                nesting.depth -= 1

    def undo() -> None:
        if nn.Module.__call__ is call:
            _set_module_call(original)

    _set_module_call(never_compiled(call, nor_its_calls=False))
    return undo


def _set_module_call(function: Callable[..., Any]) -> None:
    nn.Module.__call__ = function  # type: ignore[method-assign]
    # Dynamo takes a slower way, with more guards, through a `__call__` that is not the one it first saw.
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if hasattr(module := sys.modules.get(name), "unpatched_nn_module_call"):
            module.unpatched_nn_module_call = function  # type: ignore[union-attr]


def class_name(module: nn.Module) -> str:
    """The class of the user's own module, even if torch.compile or TorchScript has wrapped it."""
    if isinstance(module, torch.jit.ScriptModule):
        return module.original_name
    return type(dict(module.named_children()).get("_orig_mod", module)).__name__
