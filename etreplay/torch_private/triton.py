"""Loading and launching a Triton kernel that Inductor generated, or that the recorder copied."""

import copy
import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor


class TritonKernel:
    """The first launch runs `source` as Python, compiles it and may tune it. Fake tensors launch nothing."""

    def __init__(self, name: str, source: str, tuned: dict[str, dict[str, int]] | None) -> None:
        """`tuned` has, by the name of a GPU, the configuration that tuning chose on it. A copy has none."""
        self.__name__, self.source, self.tuned = name, source, tuned
        self._run: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> None:
        if self._run is None:
            if any(isinstance(each, FakeTensor) for each in args):
                return
            self._run = self._load_copy() if self.tuned is None else self._load(self.tuned).run
        if self.tuned is None:
            self._run(*args)
        else:
            self._run(*args, stream=torch._C._cuda_getCurrentRawStream(torch.cuda.current_device()))

    def _load_copy(self) -> Callable[..., Any]:
        """Triton reads a function's source through `linecache`, so no file can come between."""
        file = f"<etreplay kernel {hashlib.sha256(self.source.encode()).hexdigest()[:16]}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        namespace: dict[str, Any] = {"__name__": "etreplay_kernel"}
        exec(compile(self.source, file, "exec"), namespace)
        # A kernel that makes tensor descriptors asks for scratch memory.
        namespace["triton"].set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        return namespace["_launch"]

    def _load(self, tuned: dict[str, dict[str, int]]) -> Any:
        from torch._inductor.codecache import PyCodeCache
        from torch._inductor.runtime.hints import DeviceProperties

        config = tuned.get(torch.cuda.get_device_name())
        # Modules are cached by their text, and the recorded model may be using this one in the same process.
        autotuner = getattr(PyCodeCache.load(f"{self.source}\n# etreplay: {config}\n"), self.__name__)
        if autotuner.launchers:
            return autotuner
        # The file describes the GPU that it was generated for, which need not be this one.
        device = torch.device("cuda", torch.cuda.current_device())

        autotuner.device_props = here = DeviceProperties.create(device)
        autotuner.triton_meta.update(device=here.index, device_type=here.type)
        if config:
            _fix_config(autotuner, dict(config))
        autotuner.precompile()
        return autotuner


def _fix_config(autotuner: Any, settings: dict[str, int]) -> None:
    """Tuning again would pick by a race between close rivals, and often launch another grid."""
    config = copy.copy(autotuner.configs[0])
    config.num_warps, config.num_stages = settings.pop("num_warps"), settings.pop("num_stages")
    config.kwargs = config.kwargs | settings
    autotuner.configs = [config]
    autotuner.inductor_meta.update(dynamic_scale_rblock=False, coordinate_descent_tuning=False)
