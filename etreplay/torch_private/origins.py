"""The module and the line behind each kernel that Inductor calls, which only its compiler knows.

They are left as comments in the code that calls the kernels, so they last in Inductor's cache. That code
has an entry of its own there. The kernels, and what tuning has chosen for them, are the same as without it.
"""

import functools
import importlib.util
import json
import linecache
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import FrameType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from etreplay.torch_private.frames import locals_of

FUNCTIONS = ("call", "partition_")  # Those of Inductor's that call kernels.
_COMMENT = "# etreplay: "
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_MOST_NESTED = 3  # As in L['args'][0]['model'].
_watchers: list[object] = []


class Origin(NamedTuple):
    modules: Sequence[str] = ()  # The outermost first, each as in L['self'].layers.0.
    frames: Sequence[tuple[str, int]] = ()  # Likewise, each with its file and line.


@contextmanager
def noting_origins() -> Iterator[None]:
    """For what is compiled meanwhile. Nothing is imported, since that takes seconds."""
    _watch_imports()
    _watchers.append(None)
    try:
        yield
    finally:
        _watchers.pop()


@functools.cache
def origins_in(file: str) -> dict[int, Origin]:
    """By line, for a module that Inductor generated."""
    found, origin = {}, None
    for number, line in enumerate(linecache.getlines(file), start=1):
        if line.lstrip().startswith(_COMMENT):
            origin = Origin(*json.loads(line.partition(_COMMENT)[2]))
        elif line.lstrip().startswith("def "):
            origin = None
        if origin:
            found[number] = origin
    return found


class Scope:
    """Where an `Origin`'s paths start, in one call of a compiled function. It keeps nothing alive."""

    def __init__(self, frame: FrameType) -> None:
        self._globals, self._locals = frame.f_globals, _weakly(locals_of(frame), _MOST_NESTED)

    def module_at(self, path: str) -> torch.nn.Module | None:
        with suppress(Exception):  # An attribute may run any code.
            table, *steps = re.findall(r"\w+", path.replace("getattr(", ""))
            value: Any = self._locals if table == "L" else self._globals
            for step in steps:
                value = _part_of(value, step)
            return value if issubclass(type(value), torch.nn.Module) else None
        return None


def _weakly(value: Any, depth: int) -> Any:
    if depth and type(value) in (tuple, list):
        return [_weakly(each, depth - 1) for each in value]
    if depth and type(value) is dict:
        return {key: _weakly(each, depth - 1) for key, each in value.items() if type(key) is str}
    if type(value) is MethodType:  # It lives only for the call.
        return {"__self__": _weakly(value.__self__, 0)}
    return weakref.ref(value) if type(value).__weakrefoffset__ else None


def _part_of(value: Any, step: str) -> Any:
    if isinstance(value, list | tuple):
        found = value[int(step)]
    else:
        found = value[step] if isinstance(value, dict) else getattr(value, step)
    return found() if type(found) is weakref.ref else found


def calls_compiled_code(frame: FrameType) -> bool:
    """Whether Dynamo has rewritten the frame's code."""
    return any(name.startswith("__compiled_fn") for name in frame.f_code.co_names)


def autograd_context(frame: FrameType) -> object | None:
    """What ties the frames around a compiled forward and its backward together."""
    is_around = frame.f_code.co_name in ("forward", "backward")
    is_aots = is_around and str(frame.f_globals.get("__name__")).startswith("torch._functorch.")
    return locals_of(frame).get("ctx") if is_aots else None


@functools.cache
def _watch_imports() -> None:
    if not (torch.version.cuda or torch.version.hip):  # On a CPU, compiled code is traced uncompiled.
        return
    patches = {"torch._inductor.codecache": _keep_apart, "torch._inductor.scheduler": _write_comments}
    for name in [name for name in patches if name in sys.modules]:
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        patch = self._patches.pop(name, None)
        if not (patch and (spec := importlib.util.find_spec(name)) and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            with suppress(AttributeError):  # Then kernels have the site of the compiled call.
                patch(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _keep_apart(codecache: Any) -> None:
    """The public `cache_key_tag` would have every kernel tuned again, and perhaps otherwise."""
    fill = codecache.FxGraphHashDetails.__init__

    @functools.wraps(fill)
    def fill_and_tag(details: Any, *args: Any, **kwargs: Any) -> None:
        fill(details, *args, **kwargs)
        if _watchers:
            details.etreplay_origins = 1

    codecache.FxGraphHashDetails.__init__ = fill_and_tag


def _write_comments(scheduler: Any) -> None:
    enter = scheduler.Scheduler.enter_context

    @functools.wraps(enter)
    def enter_and_comment(self: Any, node: Any) -> None:
        enter(self, node)
        with suppress(Exception):  # The program must compile, whatever a release has changed.
            if _watchers and not scheduler.V.graph.cpp_wrapper:
                scheduler.V.graph.wrapper_code.make_comment(_COMMENT + json.dumps(_origin_of(node)))

    scheduler.Scheduler.enter_context = enter_and_comment


def _origin_of(node: Any) -> Origin:
    """Of a fused kernel, that of its template or else its reduction, or else of its last op."""
    parts = [each for each in node.get_nodes() if each.node is not None]
    for part in sorted(parts, key=lambda each: (each.is_template(), each.is_reduction()))[::-1]:
        own = part.node.get_origin_node()
        for op in [own] * bool(own) + sorted(part.node.get_origins(), reverse=True):
            modules = op.meta.get("nn_module_stack") or op.meta.get("fwd_nn_module_stack") or {}
            frames = [(file, int(line)) for file, line in _FRAME.findall(op.meta.get("stack_trace") or "")]
            if modules or frames:
                return Origin([path for path, _ in modules.values()], frames)
    return Origin()
