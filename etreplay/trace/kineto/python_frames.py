"""The call sites that a profile's Python frames show, if it was taken with `with_stack=True`.

A profile names a module by its class alone, and a frame by the line at which its function begins.
"""

import re
import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from math import inf, isfinite
from typing import NamedTuple

from etreplay.core.recorded import NO_SITE, CallSite, Module
from etreplay.trace import limits

_MODULE = re.compile(r"nn\.Module: (.+)_\d+")
_FUNCTION = re.compile(r"(.+?)\((\d{1,9})\): (.*)")
# Kineto cuts off the folder that a file was imported from, so only its name tells a library from user code.
_LIBRARIES = {
    *("torch", "torchvision", "torchaudio", "torchao", "torchrec", "torchmetrics", "functorch", "triton"),
    *("transformers", "diffusers", "peft", "accelerate", "trl", "timm", "datasets", "bitsandbytes", "einops"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "deepspeed", "megatron"),
    *("apex", "flash_attn", "xformers", "transformer_engine", "fbgemm_gpu", "vllm", "sglang", "ray", "numpy"),
    *("hydra", "click", "fire", "tqdm", "IPython", "ipykernel", "tornado", "_pytest", "pluggy", "etreplay"),
    *("aiter", "sgl_kernel", "flashinfer", "liger_kernel", "deep_gemm", "deep_ep"),
}
_INSTALLED = re.compile(r"(site|dist)-packages|/lib/python\d")
_GENERATED = re.compile(r"torchinductor_|^<(?!ipython|stdin)|^c\w{51}\.py")
_WRAPPER = re.compile(r"(^|_)(wrap|decorat)")  # Every function that it is put around would get its line.


class _Line(NamedTuple):
    text: str
    is_models: bool  # Otherwise it is in a checkout of a library, and counts only outside the model.


class Frame(NamedTuple):
    thread: tuple[int | str, int | str]  # The pid and tid.
    start_us: float
    duration_us: float
    name: str


@lru_cache(maxsize=8192)
def shows_a_site(name: str) -> bool:
    """Whether a frame is a module's, or may be the model's line. All others can be dropped."""
    return bool(_MODULE.fullmatch(name) or _source(name))


@lru_cache(maxsize=8192)
def _source(name: str) -> _Line | None:
    found = _FUNCTION.fullmatch(name)
    if found is None or _GENERATED.search(found[1]) or _WRAPPER.search(found[3]):
        return None
    line, (package, *rest) = f"{found[1]}:{found[2]}", re.split(r"[/\\]", found[1].removesuffix(".py"))
    if "models" in rest:  # As in transformers, vLLM, SGLang, timm and torchvision.
        return _Line(line, True)
    if package in _LIBRARIES or package in sys.stdlib_module_names or _INSTALLED.search(found[1]):
        return None
    return _Line(line, _LIBRARIES.isdisjoint(rest))


class FrameSites:
    """The site that each thread was at, at any time."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        timed = (frame for frame in frames if isfinite(frame.start_us + frame.duration_us))
        by_thread: dict[object, list[Frame]] = defaultdict(list)
        for frame in sorted(timed, key=lambda frame: (frame.start_us, -frame.duration_us)):
            by_thread[frame.thread].append(frame)
        self._callers: dict[
            str, str | None
        ] = {}  # By the name of a module's frame, that of its first caller.
        changes = {thread: self._changes(own) for thread, own in by_thread.items()}
        modules = _modules(self._callers)
        self._times = {thread: [at_us for at_us, _, _ in own] for thread, own in changes.items()}
        self._sites = {
            thread: [
                CallSite(modules.get(module), source.text if source else None) for _, module, source in own
            ]
            for thread, own in changes.items()
        }

    def __bool__(self) -> bool:
        return bool(self._times)

    def at(self, thread: object, time_us: float) -> CallSite:
        changes = bisect_right(self._times.get(thread, ()), time_us)
        return self._sites[thread][changes - 1] if changes else NO_SITE

    def _changes(self, frames: list[Frame]) -> list[tuple[float, str | None, _Line | None]]:
        """Each moment at which the module or the source changes, with both."""
        changes: list[tuple[float, str | None, _Line | None]] = []
        stack: list[tuple[float, str | None, _Line | None]] = [(inf, None, None)]  # With each frame's end.
        for frame in (*frames, None):
            while len(stack) > 1 and (frame is None or stack[-1][0] <= frame.start_us):
                changes.append((stack.pop()[0], *stack[-1][1:]))
            if frame:
                outer_end_us, module, source = stack[-1]
                if _MODULE.fullmatch(frame.name):
                    self._callers.setdefault(frame.name, module)
                    module = frame.name
                end_us = min(frame.start_us + max(frame.duration_us, 0.0), outer_end_us)
                if (own := _source(frame.name)) and (own.is_models or not (source and source.is_models)):
                    source = own
                stack.append((end_us, module, source))
                changes.append((frame.start_us, *stack[-1][1:]))
        return changes


def _modules(callers: dict[str, str | None]) -> dict[str | None, Module]:
    """Paths such as Block_3.MLP_0.Linear_1, in which each number counts within the caller."""
    several = len({caller for caller in callers.values() if caller and callers.get(caller) is None}) > 1
    modules: dict[str | None, Module] = {}
    siblings: Counter[tuple[str | None, str]] = Counter()
    for name, caller in callers.items():
        kind, parent = name.removeprefix("nn.Module: ").rpartition("_")[0], modules.get(caller)
        if parent and len(parent.lineage()) >= limits.MODULE_DEPTH:
            modules[name] = parent
            continue
        # Paths leave out a lone outermost module, so its children share their numbers with its siblings.
        prefix = f"{parent.path}." if parent and (parent.parent or several) else ""
        modules[name] = Module(f"{prefix}{kind}_{siblings[prefix, kind]}", kind, parent)
        siblings[prefix, kind] += 1
    return modules
