"""Loading and launching a Triton kernel that Inductor generated."""

import copy
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor


class TritonKernel:
    """The first launch runs `source` as Python, compiles it and may tune it. Fake tensors launch nothing."""

    def __init__(self, name: str, source: str, tuned: dict[str, dict[str, int]]) -> None:
        """`tuned` has, by the name of a GPU, the configuration that tuning chose on it."""
        self.name, self.source, self._tuned = name, source, tuned
        self._autotuner: Any = None

    def __call__(self, *args: Any) -> None:
        if self._autotuner is None:
            if any(isinstance(each, FakeTensor) for each in args):
                return
            self._autotuner = self._load()
        self._autotuner.run(*args, stream=torch._C._cuda_getCurrentRawStream(torch.cuda.current_device()))

    def _load(self) -> Any:
        from torch._inductor.codecache import PyCodeCache
        from torch._inductor.runtime.hints import DeviceProperties

        config = self._tuned.get(torch.cuda.get_device_name())
        # Modules are cached by their text, and the recorded model may be using this one in the same process.
        autotuner = getattr(PyCodeCache.load(f"{self.source}\n# etreplay: {config}\n"), self.name)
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
