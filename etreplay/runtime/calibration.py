"""Small costs of this host's, which no gap between ops shows by itself."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch

from etreplay.runtime.profiling import profiling, timeline_of
from etreplay.torch_private.recording import set_observed

_CHAIN_LENGTH = 40
_MODEL_CALLS = 9


class Costs(NamedTuple):
    label_us: float  # The profiler's, for one label.
    autograd_us: float  # Of making one node of autograd's graph, which happens inside a forward op.


def sample_costs() -> Costs:
    """Call it under the profiler."""
    set_observed(False)
    try:
        plain_us, tracked_us = (_time_us(_chain, torch.tanh, tracked) for tracked in (False, True))
        # The backward pass of `clone` has two labels for each function, and no op.
        unobserved_end, observed_end = (_chain(torch.clone, True) for _ in range(2))
        gradient = torch.ones(())
        unobserved_us = _time_us(unobserved_end.backward, gradient)
    finally:
        set_observed(True)
    observed_us = _time_us(observed_end.backward, gradient)
    return Costs(
        (observed_us - unobserved_us) / (2 * (_CHAIN_LENGTH + 1)), (tracked_us - plain_us) / _CHAIN_LENGTH
    )


def typical_costs(samples: list[Costs]) -> Costs:
    return Costs(*(max(median(column), 0.0) for column in zip(*samples, strict=True)))


def python_call_us(on_gpu: bool) -> float:
    """What a profiler with `with_stack` spends on each call of a Python function."""
    layers = (layer for _ in range(_CHAIN_LENGTH) for layer in (torch.nn.Tanh(), torch.nn.LayerNorm(4)))
    model, batch, times_us = torch.nn.Sequential(*layers), torch.zeros(4), []
    for with_stack in (False, True):
        # If a process first profiles without the GPU, Kineto may never see one afterwards.
        with profiling(on_gpu, with_stack=with_stack) as profiler:
            times_us.append(median(_time_us(model, batch) for _ in range(_MODEL_CALLS)))
    calls = len(timeline_of(profiler).python_calls) / _MODEL_CALLS
    return max(times_us[1] - times_us[0], 0.0) / max(calls, 1)


def _chain(function: Callable[[torch.Tensor], torch.Tensor], tracked: bool) -> torch.Tensor:
    with torch.enable_grad():
        end = torch.zeros((), requires_grad=tracked)
        for _ in range(_CHAIN_LENGTH):
            end = function(end)
    return end


def _time_us(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter_ns()
    _kept = function(*args)  # Freeing it is no part of the time.
    return (time.perf_counter_ns() - start) / 1e3
