"""Following the traced step through its modules and its source lines, as a debugger would.

Module hooks would do for the first, but they make torch.compile compile again and turn fast paths off.
"""

import os
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from time import perf_counter_ns
from types import FrameType
from typing import Any, NamedTuple

import torch

from etreplay.core import switches
from etreplay.core.recorded import NO_SITE, CallSite
from etreplay.recorder.observe.annotate import SITE_MARK
from etreplay.recorder.observe.module_names import innermost_modules
from etreplay.torch_private import frames, origins
from etreplay.torch_private.frames import never_compiled
from etreplay.torch_private.recording import gpus_in_use, mark

# The observer takes several times as long over any op. So a site that is left sooner ran none.
_SHORTEST_OP_NS = 2000
_LIBRARY_FOLDERS = tuple(
    os.path.join(str(folder), "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
        *site.getsitepackages(),
        *(Path(file).parents[up] for file, up in ((torch.__file__, 0), (__file__, 2))),
    )
)

Switches = tuple[tuple[str, Any], ...]


class _Site(NamedTuple):
    modules: tuple[int, ...] = ()  # Positions in `called`, the outermost first.
    file: str | None = None
    line: int = 0
    compiled: bool = False
    scope: origins.Scope | None = None  # Of the compiled function that is running.

    def within(self, module: torch.nn.Module) -> "_Site":
        position = called.position(module)
        # A decorated `forward` looks like a second call.
        return self if position in self.modules[-1:] else self._replace(modules=(*self.modules, position))


class Called:
    """The sites that marks stand for. A trace takes in the marks of the graphs that it launches."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[_Site, Switches], int] = {}
        self._modules: list[tuple[weakref.ref, type]] = []  # Keeping them alive could keep tensors alive.
        self._positions: dict[int, int] = {}  # By `id`.

    def number(self, site: _Site, switches: Switches) -> int:
        return self._numbers.setdefault((site._replace(scope=None), switches), len(self._numbers))

    def position(self, module: torch.nn.Module) -> int:
        position = self._positions.get(id(module))
        if position is None or self._modules[position][0]() is not module:
            position = self._positions[id(module)] = len(self._modules)
            self._modules.append((weakref.ref(module), type(module)))
        return position

    def sites(self, numbers: Collection[int]) -> dict[int, CallSite]:
        """Modules are named by the models that these sites used."""
        modules = [kind if (module := ref()) is None else module for ref, kind in self._modules]
        sites = {number: site for (site, _), number in self._numbers.items() if number in numbers}
        innermost = innermost_modules([[modules[at] for at in site.modules] for site in sites.values()])
        files = {file: _short_name(file) for file in {site.file for site in sites.values()} if file}
        found = (
            CallSite(module, site.file and f"{files[site.file]}:{site.line}", site.compiled)
            for site, module in zip(sites.values(), innermost, strict=True)
        )
        return dict(zip(sites, (NO_SITE if each == NO_SITE else each for each in found), strict=True))

    def switches(self) -> list[Switches]:
        """By number."""
        return [own for _, own in self._numbers]


called = Called()
_forward_sites: weakref.WeakKeyDictionary[Any, _Site] = weakref.WeakKeyDictionary()  # Of compiled functions.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack = [_Site()]  # An entry for each frame that is followed.
        self.since_ns = 0


class SiteTracker:
    """Whenever a thread leaves a site, this puts a mark after the ops that it ran there."""

    def __init__(self, between_ops: Callable[[], None] = lambda: None) -> None:
        """`between_ops` is called as a site ends, and may stop this tracker."""
        self._between_ops = between_ops
        self._thread, self._is_on, self._is_over = _Thread(), False, False
        self._switches = _current_switches()
        self._is_users: dict[str, bool] = {}

    def follow_backward_threads(self) -> None:
        """A GPU's backward runs on a thread of its own, where a checkpoint calls its modules again."""
        for index in gpus_in_use():
            with torch.inference_mode(False), torch.enable_grad():
                leaf = torch.empty(0, device=f"cuda:{index}", requires_grad=True)
                leaf.register_hook(lambda _: sys.settrace(self._on_call))
                leaf.backward(leaf.detach())

    @contextmanager
    def following(self) -> Iterator[None]:
        """Enter it once the observer runs. Another debugger pauses meanwhile."""
        before, for_new_threads = sys.gettrace(), threading.gettrace()
        running = {frame: frame.f_trace for frame in frames.stack()}
        self._is_on = True
        _following.add(self)
        for frame in reversed(running):
            frame.f_trace = self._on_call(frame, "call", None)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            threading.settrace(for_new_threads)  # type: ignore[arg-type]
            self._leave_site()
            self.stop()
            for frame in frames.stack():
                frame.f_trace, frame.f_trace_lines = running.get(frame), True
            running.clear()  # This frame is among them, and that cycle would keep their tensors alive.

    def stop(self) -> None:
        """Stop following. Each other thread lets go at its next call."""
        self._is_on, self._is_over = False, True

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if not self._is_on:
            if self._is_over:
                sys.settrace(None)
            return None
        code = frame.f_code
        is_users = self._is_users.get(code.co_filename)
        if is_users is None or code.co_filename == "<string>":  # `python -c`, but also a named tuple's code.
            is_users = self._is_users[code.co_filename] = _is_users_code(frame)
        site = self._thread.stack[-1]
        is_rewritten = site.compiled and origins.calls_compiled_code(frame)
        has_origins = code.co_name.startswith(origins.FUNCTIONS) and frames.is_generated(frame)
        if not (is_users or is_rewritten or has_origins or code.co_name in frames.NOTABLE_NAMES):
            return None
        if is_rewritten:
            site = site._replace(scope=origins.Scope(frame))
        elif context := origins.autograd_context(frame):
            site = _forward_sites.setdefault(context, site)
        if is_users:
            site = site._replace(file=code.co_filename, line=frame.f_lineno or code.co_firstlineno)
        if (module := frames.module_called(frame)) is not None:
            site = site.within(module)
        if (compiled := frames.turns_compiling(frame)) is not None:
            site = site._replace(compiled=compiled)
        self._leave_site()
        self._thread.stack.append(site)
        frame.f_trace_lines = is_users or has_origins
        return self._on_event

    @never_compiled
    def _on_event(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if self._is_on:
            self._between_ops()
        if not self._is_on:
            return None
        stack = self._thread.stack
        self._leave_site()
        if event == "return" and len(stack) > 1:
            stack.pop()
            if frames.sets_switch(frame):
                self._switches = _current_switches()
        elif event == "line" and frames.is_generated(frame):
            stack[-1] = self._within_compiled(stack[max(len(stack) - 2, 0)], frame)
        elif event == "line" and frame.f_lineno:
            stack[-1] = _Site(stack[-1].modules, stack[-1].file, frame.f_lineno, *stack[-1][3:])
        return self._on_event

    def _leave_site(self) -> None:
        thread = self._thread
        if perf_counter_ns() - thread.since_ns > _SHORTEST_OP_NS:
            mark(f"{SITE_MARK}{called.number(thread.stack[-1], self._switches)}")
        thread.since_ns = perf_counter_ns()

    def _within_compiled(self, site: _Site, frame: FrameType) -> _Site:
        """The site for a line of Inductor's code, from that of the call."""
        origin = origins.origins_in(frame.f_code.co_filename).get(frame.f_lineno or 0, origins.Origin())
        for module in filter(None, map(site.scope.module_at, origin.modules)) if site.scope else ():
            site = site.within(module)
        for file, line in origin.frames:
            site = site._replace(file=file, line=line) if _is_users_file(file) else site
        return site._replace(compiled=True)


def _current_switches() -> Switches:
    """A trace shows which attention backend ran."""
    return tuple(each for each in switches.current().items() if "attention" not in each[0])


def _is_users_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith("<"):  # Generated code, unless it is a notebook's cell or `python -c`.
        return frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name != "__init__"
    return _is_users_file(file) and not frames.is_generated(frame)


@cache
def _is_users_file(file: str) -> bool:
    return not (
        file.startswith(("<", *_LIBRARY_FOLDERS)) or "site-packages" in file or "dist-packages" in file
    )


def _short_name(file: str) -> str:
    """A file's path from the folder that it was imported from, so that two checkouts agree."""
    path = Path(file).absolute()
    folders = [folder for entry in sys.path if path.is_relative_to(folder := Path(entry).absolute())]
    return path.relative_to(
        max(folders, key=lambda folder: len(folder.parts), default=path.parent)
    ).as_posix()


def _stop_in_forked_child() -> None:
    for tracker in _following:
        tracker.stop()


_following: weakref.WeakSet[SiteTracker] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
