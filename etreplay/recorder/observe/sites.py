"""Following the traced step through its modules and its source lines, as a debugger would.

Module hooks would do for the first, but they make torch.compile compile again and turn fast paths off.
"""

import gc
import os
import site
import sys
import sysconfig
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter_ns
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from etreplay.core import switches
from etreplay.core.recorded import NO_SITE, CallSite, Module
from etreplay.recorder.observe.annotate import SITE_MARK
from etreplay.torch_private import frames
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
    modules: tuple[int, ...] = ()  # Positions in `SiteTracker._called`, the outermost first.
    file: str | None = None
    line: int = 0
    compiled: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack = [_Site()]  # An entry for each frame that is followed.
        self.since_ns = 0


class SiteTracker:
    """Whenever a thread leaves a site, this puts a mark after the ops that it ran there."""

    def __init__(self) -> None:
        self._thread, self._is_on, self._is_over = _Thread(), False, False
        self._numbers: dict[tuple[_Site, Switches], int] = {}
        self._switches = _current_switches()
        self._called: list[tuple[weakref.ref, type]] = []  # Keeping them alive could keep tensors alive.
        self._positions: dict[int, int] = {}  # By `id`.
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

    def stop(self) -> None:
        """Stop following. Each other thread lets go at its next call."""
        self._is_on, self._is_over = False, True

    def sites(self) -> list[CallSite]:
        """The site that each mark's number stands for."""
        called = [kind if (module := ref()) is None else module for ref, kind in self._called]
        sites = [site for site, _ in self._numbers]
        modules = innermost_modules([[called[at] for at in site.modules] for site in sites])
        files = {file: _short_name(file) for file, is_users in self._is_users.items() if is_users}
        found = [
            CallSite(module, site.file and f"{files[site.file]}:{site.line}", site.compiled)
            for site, module in zip(sites, modules, strict=True)
        ]
        return [NO_SITE if each == NO_SITE else each for each in found]

    def files(self) -> list[str]:
        """The files of all Python code that the step called."""
        return list(self._is_users)

    def switches(self) -> list[Switches]:
        """The switches that each mark's number stands for."""
        return [own for _, own in self._numbers]

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if not self._is_on:
            if self._is_over:
                sys.settrace(None)
            return None
        code = frame.f_code
        is_users = self._is_users.get(code.co_filename)
        if is_users is None:
            is_users = self._is_users[code.co_filename] = _is_users_code(frame)
        if not (is_users or code.co_name in frames.NOTABLE_NAMES):
            return None
        site = self._thread.stack[-1]
        if is_users:
            site = site._replace(file=code.co_filename, line=frame.f_lineno or code.co_firstlineno)
        if (module := frames.module_called(frame)) is not None:
            position = self._position(module)
            if position not in site.modules[-1:]:  # A decorated `forward` looks like a second call.
                site = site._replace(modules=(*site.modules, position))
        if (compiled := frames.turns_compiling(frame)) is not None:
            site = site._replace(compiled=compiled)
        self._leave_site()
        self._thread.stack.append(site)
        frame.f_trace_lines = is_users
        return self._on_event

    @never_compiled
    def _on_event(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if not self._is_on:
            return None
        stack = self._thread.stack
        self._leave_site()
        if event == "return" and len(stack) > 1:
            stack.pop()
            if frames.sets_switch(frame):
                self._switches = _current_switches()
        elif event == "line" and frame.f_lineno:
            stack[-1] = _Site(stack[-1].modules, stack[-1].file, frame.f_lineno, stack[-1].compiled)
        return self._on_event

    def _leave_site(self) -> None:
        thread = self._thread
        if perf_counter_ns() - thread.since_ns > _SHORTEST_OP_NS:
            state = thread.stack[-1], self._switches
            mark(f"{SITE_MARK}{self._numbers.setdefault(state, len(self._numbers))}")
        thread.since_ns = perf_counter_ns()

    def _position(self, module: torch.nn.Module) -> int:
        position = self._positions.get(id(module))
        if position is None or self._called[position][0]() is not module:
            position = self._positions[id(module)] = len(self._called)
            self._called.append((weakref.ref(module), type(module)))
        return position


def _current_switches() -> Switches:
    """A trace shows which attention backend ran."""
    return tuple(each for each in switches.current().items() if "attention" not in each[0])


def _is_users_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith("<"):  # Generated code, unless it is a notebook's cell or `python -c`.
        return frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name != "__init__"
    is_installed = file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file or "dist-packages" in file
    return not (is_installed or frames.is_generated(frame))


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


def innermost_modules(stacks: list[list[nn.Module | type]]) -> list[Module | None]:
    """The innermost module of each stack of calls. A class stands for a module that is gone again."""
    alive = {id(each): each for stack in stacks for each in stack if not isinstance(each, type)}
    gone = dict.fromkeys(stack[0] for stack in stacks if stack and isinstance(stack[0], type))
    names = _name_modules(alive.values(), gone)
    loose: dict[tuple[Module, str], dict[int, int]] = defaultdict(dict)

    def innermost(stack: list[nn.Module | type]) -> Module | None:
        found = None
        for each in stack:
            if isinstance(each, type):  # Made on the spot, as in `nn.ReLU()(x)`, so it counts as its caller.
                found = found or names.get(each)
            elif name := names.get(id(each)):
                if found and name.parent is None and not list(each.children()):
                    # A layer that no model holds, as one in a plain list, has no path but its caller's.
                    alike = loose[found, name.type]
                    own = _numbered(name.type, alike.setdefault(id(each), len(alike) + 1))
                    name = Module(f"{found.path}.{own}", name.type, found)
                found = name
        return found

    return list(map(innermost, stacks))


def _name_modules(called: Collection[nn.Module], unheld: Collection[type]) -> dict[object, Module]:
    """By `id`, and by class for the outermost modules that are gone again, which `unheld` lists."""
    ids = set(map(id, called))
    trees = sorted(
        (list(root.named_modules()) for root in _roots(called)),
        key=lambda tree: (-sum(id(module) in ids for _, module in tree), len(tree)),
    )
    used = []
    for tree in trees:  # A module that two models share belongs to the one that the step used more.
        if own := ids.intersection(id(module) for _, module in tree):
            used.append(tree)
            ids -= own
    order = {id(module): position for position, module in enumerate(called)}
    used.sort(key=lambda tree: min(order.get(id(module), len(order)) for _, module in tree))

    several = sum(len(tree) > 1 for tree in used) > 1  # Their paths could clash.
    names: dict[object, Module] = {}
    classes: Counter[str] = Counter()

    def outermost(kind: type) -> Module:
        classes[kind.__name__] += 1
        return Module(_numbered(kind.__name__, classes[kind.__name__]), kind.__name__)

    for (_, root), *inner in used:
        by_path = {"": names.setdefault(id(root), outermost(type(root)))}
        prefix = f"{by_path[''].path}." if several else ""
        for path, module in inner:
            parent = by_path.get(path.rpartition(".")[0], by_path[""])
            by_path[path] = Module(prefix + path, type(module).__name__, parent)
            names.setdefault(id(module), by_path[path])
    return names | {kind: outermost(kind) for kind in unheld}


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number > 1 else name


def _roots(called: Collection[nn.Module]) -> list[nn.Module]:
    """The modules that no other holds. The outermost is often never called, as with `generate`."""
    objects = gc.get_objects()
    # By type, since `isinstance` would run the code of lazy proxies.
    types = {each for each in set(map(type, objects)) if issubclass(each, nn.Module)}
    modules = {id(each): each for each in (*called, *objects) if type(each) in types and _is_whole(each)}
    held = {id(child) for module in modules.values() for child in module.children()}
    return [module for key, module in modules.items() if key not in held]


def _is_whole(module: nn.Module) -> bool:
    """Whether the module's constructor has finished. It may have failed, or be running."""
    return "training" in vars(module)
