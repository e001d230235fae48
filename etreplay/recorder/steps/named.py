"""--step-on: each call of a named function is a step.

Importing the function's module here could upset the script's own imports. So this follows the top-level code
of the modules that may define it, as a debugger would, and wraps the function as soon as it exists.
"""

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

from etreplay.recorder.steps.modules import CallLabels
from etreplay.recorder.steps.script import ScriptRecorder
from etreplay.torch_private import frames

_MAIN = ("__main__", "__mp_main__")  # The second is the script in a process that `spawn` started.


class NamedSteps:
    def __init__(self, name: str, recorder: ScriptRecorder, labels: CallLabels) -> None:
        self._parts, self._recorder, self._labels = name.replace(":", ".").split("."), recorder, labels
        self._wrappers: list[object] = []
        self._earlier_tracer = sys.gettrace()

    def look_out(self) -> None:
        for module in list(sys.modules.values()):
            if type(module) is ModuleType:
                self._try_to_wrap(vars(module))
        for frame in frames.stack():
            frame.f_trace = self._on_call(frame, "call", None) or frame.f_trace
        sys.settrace(self._on_call)

    def _stop_looking(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(self._earlier_tracer)
            for frame in frames.stack():
                frame.f_trace = None if frame.f_trace == self._on_line else frame.f_trace

    @frames.never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        return self._on_line if frame.f_code.co_name == "<module>" and self._paths(frame.f_globals) else None

    @frames.never_compiled
    def _on_line(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any]:
        self._try_to_wrap(frame.f_globals)
        return self._on_line

    def _paths(self, namespace: Mapping[str, Any]) -> list[list[str]]:
        """What may remain of the name within this module."""
        module, parts, paths = str(namespace.get("__name__")), self._parts, []
        names = [module]
        if module in _MAIN:
            paths.append(parts)
            names += ["__main__", Path(str(namespace.get("__file__"))).stem]
            names.append(getattr(namespace.get("__spec__"), "name", ""))
        for split in range(1, len(parts)):
            prefix, path = ".".join(parts[:split]), parts[split:]
            # A package such as transformers offers its submodules' classes only when it is asked for them.
            if prefix in names or (len(path) > 1 and module.startswith(f"{prefix}.")):
                paths.append(path)
        return paths

    def _try_to_wrap(self, namespace: dict[str, Any]) -> None:
        for first, *rest in self._paths(namespace):
            if not rest:
                if wrapper := self._wrapper_for(namespace.get(first)):
                    namespace[first] = wrapper
                continue
            owner = namespace.get(first)
            for part in rest[:-1]:
                owner = inspect.getattr_static(owner, part, None)
            if owner is not None:
                # An object's method is wrapped on its class, where it does not get into copies and pickles.
                self._wrap_attribute(
                    owner if issubclass(type(owner), type | ModuleType) else type(owner), rest[-1]
                )

    def _wrap_attribute(self, owner: Any, name: str) -> None:
        found = inspect.getattr_static(owner, name, None)
        kind = type(found) if isinstance(found, staticmethod | classmethod) else None
        if wrapper := self._wrapper_for(found.__func__ if kind else found):  # type: ignore[union-attr]
            with suppress(TypeError):  # A built-in class cannot be changed.
                setattr(owner, name, kind(wrapper) if kind else wrapper)

    def _wrapper_for(self, function: Any) -> Callable[..., Any] | None:
        if function is None or any(function is each for each in self._wrappers):
            return None
        is_object = issubclass(type(function), type | torch.nn.Module) or not callable(function)
        # A generator does its work after its call, between its caller's and perhaps on other threads.
        if is_object or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            self._recorder.session.announce("name-unfit")
            return None
        around_call = self._around_call

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            with frames.Uncompiled(around_call):
                return frames.call_in_stance(function, *args, **kwargs)

        @functools.wraps(function)
        async def awaited_step(*args: Any, **kwargs: Any) -> Any:
            with frames.Uncompiled(around_call):
                return await function(*args, **kwargs)

        wrapper = awaited_step if inspect.iscoroutinefunction(function) else step
        self._wrappers.append(frames.never_compiled(wrapper, nor_its_calls=False))
        self._recorder.session.announce("name-found")
        return wrapper

    @contextmanager
    def _around_call(self) -> Iterator[None]:
        self._stop_looking()
        is_part = self._labels.counts is not None  # A call within a step.
        if is_part or self._recorder.at_launches(self._around_call) or not self._recorder.listens():
            yield
            return
        self._recorder.begin()
        self._labels.counts = Counter()
        try:
            yield
        except BaseException:
            self._recorder.fail()
            raise
        finally:
            self._labels.counts = None
        self._recorder.end()
