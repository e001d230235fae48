"""torch's modes: fake tensors, which have shapes but no contents, and stepping out of a caller's own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._library import simple_registry
from torch._subclasses import fake_tensor

# The op is sound, but its result depends on contents, or torch cannot work out its shape without running it.
NEEDS_REAL_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)


def needs_real_data(error: Exception) -> bool:
    """Whether an op failed because its kernel reads memory, which fake tensors lack."""
    reads_memory = any(
        text in str(error) for text in ("data pointer", "data is not allocated", "meta tensor")
    )
    return reads_memory or isinstance(error, NEEDS_REAL_DATA)


def lacks_cuda(error: Exception) -> bool:
    """Whether an op failed by asking for the driver, as some do even on fake tensors."""
    return "not linked with support for cuda" in str(error)


def fake_tensors() -> Any:
    """A context in which every new tensor is fake, on any device, whether or not this machine has it."""
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def has_dynamic_shape(overload: Any, call: Callable[[], object]) -> bool:
    """Whether the op's fake kernel says that the shape of a result depends on data."""
    # Only one in Python can say so. Without it, a real kernel might run on tensors that have no memory.
    if simple_registry.singleton.find(overload.name()).fake_impl.kernel is None:
        return False
    try:
        with fake_tensors():
            call()
    except Exception as error:  # The real call has passed, so it is no fault of the op.
        return isinstance(error, fake_tensor.DynamicOutputShapeException)
    return False


@contextmanager
def quiet_failures() -> Iterator[None]:
    """Fake tensors log a traceback for each op that fails; the replay reports those itself."""
    logger = logging.getLogger(fake_tensor.__name__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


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
