"""Stepping out of the contexts in which a caller may have started a replay."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def outside_callers_modes() -> Iterator[None]:
    """Autocast, inference mode, and function modes, of which a default device is one."""
    with ExitStack() as undo:
        while torch._C._len_torch_function_stack():
            undo.enter_context(torch.overrides._pop_mode_temporarily())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undo.enter_context(torch.autocast(device_type, enabled=False))
        if torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(False))
        yield
