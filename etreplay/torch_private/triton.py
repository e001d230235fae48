"""Loading and launching a Triton kernel that Inductor generated."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor


class TritonKernel:
    """The first launch runs `source` as Python, compiles it and may tune it. Fake tensors launch nothing."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source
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

        autotuner = getattr(PyCodeCache.load(self.source), self.name)
        # The file describes the GPU that it was generated for, which need not be this one.
        device = torch.device("cuda", torch.cuda.current_device())

        autotuner.device_props = here = DeviceProperties.create(device)
        autotuner.triton_meta.update(device=here.index, device_type=here.type)
        autotuner.precompile()
        return autotuner
