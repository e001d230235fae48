"""What torch.compile does not tell through its public interface. Importing this takes seconds."""

import linecache
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

_modules = count()


def graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


def cache_hits() -> int:
    return counters["inductor"]["fxgraph_cache_hit"]


def is_switched_off() -> bool:
    return bool(torch._dynamo.config.disable)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def trains_channels_last(forward: Callable[[list[Any]], Any], inputs: list[Any]) -> bool:
    """Whether Inductor would change the layout of this forward pass, if a backward pass were to follow."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.graph import GraphLowering
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(forward, select_decomp_table())(inputs)
    return GraphLowering.decide_layout_opt(traced, is_inference=False)


def in_a_module(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo in torch 2.11 finds a function's globals by importing its module, which emitted code lacks."""
    module = ModuleType(f"etreplay_region_{next(_modules)}")
    vars(module).update(function.__globals__)
    sys.modules[module.__name__] = module
    # It also sends every function without a source file through one wrapper, which may compile only 8 times.
    filename = function.__code__.co_filename
    linecache.cache.setdefault(filename, (0, None, [], filename))
    return FunctionType(function.__code__.replace(), vars(module), closure=function.__closure__)


def forget(function: Callable[..., Any]) -> None:
    """Dynamo holds on to what it compiled for as long as the process lives."""
    torch._dynamo.eval_frame.remove_from_cache(function)
    sys.modules.pop(function.__module__, None)


def cause_of(error: BaseException) -> BaseException:
    return getattr(error, "inner_exception", None) or error


def line_of(error: BaseException, filename: str) -> int | None:
    """The line that Dynamo was tracing when it gave up."""
    stack = getattr(error, "real_stack", None) or ()
    return next((frame.lineno for frame in stack if frame.filename == filename), None)


@contextmanager
def ordered_after_scatters() -> Iterator[None]:
    """Before torch 2.14, Inductor forgets that a loop must follow an in-place scatter if it reshapes the loop
    to fuse it on a CPU. The loop then reads the tensor as it was before."""
    if torch.__version__ >= "2.14":
        yield
        return
    from torch._inductor.scheduler import SchedulerNode

    recompute = SchedulerNode.recompute_size_and_body

    def recompute_and_rename(node: Any, *args: Any, **kwargs: Any) -> None:
        recompute(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    tag = f"{torch.compiler.config.cache_key_tag}etreplay"  # Inductor's cache may hold the faulty code.
    with (
        patch.object(SchedulerNode, "recompute_size_and_body", recompute_and_rename),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
    ):
        yield


@contextmanager
def raising_quietly() -> Iterator[None]:
    """A failure must come as an exception, never as a log entry and a silent return to eager."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            yield
    finally:
        logging.disable(disabled)
